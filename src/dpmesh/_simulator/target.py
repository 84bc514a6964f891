"""The latency that a request must get, and the share of requests that must get it."""

import math
from dataclasses import dataclass

from dpmesh.replica._engines.sim.batcher import Hardware

SHORT_OUTPUT_TOKENS = 20  # a shorter output is allowed the time of one this long


@dataclass(frozen=True)
class Target:
    first_token_s: float = 1.0
    prefill_factor: float = 3.0  # times the request's cold prefill, added to first_token_s
    token_s: float = 0.05
    share: float = 0.9


def cold_prefill_s(hardware: Hardware, tokens: int) -> float:
    """On an idle replica with nothing cached."""
    cost, steps = hardware.step_time, math.ceil(tokens / hardware.max_num_batched_tokens)
    prefill_us = tokens * (cost.prefill_token_us + cost.prefill_attention_us * tokens / 2)
    return (steps * cost.base_us + prefill_us) / 1e6 / hardware.speed
