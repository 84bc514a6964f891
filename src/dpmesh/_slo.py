"""Defines the latency objective (SLO) that the scheduler defends and the simulator grades by."""

from dataclasses import dataclass

GRACE_TOKENS = 20  # for TPOT, a shorter output is allowed the time of one this long


@dataclass(frozen=True)
class Slo:
    """The time to first token (TTFT) and time per output token (TPOT) that requests should stay within."""

    ttft_s: float = 1.0  # for a prompt of no length
    prefill_factor: float = 3.0  # TTFT may be longer by this many times the prompt's uncached prefill
    tpot_s: float = 0.05
    share: float = 0.9  # of the requests, which must meet both
