"""Measures latency and throughput, for one replica behind the mesh and for plain vLLM on the same device."""

import time
from statistics import median
from typing import NamedTuple

from dpmesh._verify.check import Check
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of, unseen_prompt
from dpmesh.v1.fleet_pb2 import Capacity

_ROUNDS = 3  # the best counts, since other work on the host can only slow a round
_IDLE_REQUESTS = 9
_CALLERS = 16
_PROMPT_WORDS, _OUTPUT_TOKENS = 32, 32
_LEAST_ROUND_S = 2.0
_ENOUGH_S = 20.0  # after which a slow engine gets no more rounds
# A sound mesh is far inside these. They are wide because the two sides are measured minutes apart.
_MOST_TTFT_RATIO, _FREE_TTFT_S, _LEAST_THROUGHPUT_RATIO = 1.25, 0.01, 0.8


class Performance(NamedTuple):
    """How quickly one server answers when it is idle, and how much when it is busy."""

    ttft_s: float
    tokens_per_s: float


async def measure(server: Completions, capacity: Capacity) -> Performance:
    async def keep_asking(until: float) -> int:
        tokens = 0
        while time.monotonic() < until:
            tokens += len(
                (await server.stream(GreedyAnswer(unseen_prompt(_PROMPT_WORDS), _OUTPUT_TOKENS))).tokens
            )
        return tokens

    ttfts_s, rates, enough_at = [], [], time.monotonic() + _ENOUGH_S
    for _ in range(_ROUNDS):
        idle = [
            await server.stream(GreedyAnswer(unseen_prompt(_PROMPT_WORDS), 1)) for _ in range(_IDLE_REQUESTS)
        ]
        ttfts_s.append(median(answer.ttft_s for answer in idle))
        began, callers = time.monotonic(), min(_CALLERS, capacity.max_num_seqs)
        tokens = sum(await all_of(keep_asking(began + _LEAST_ROUND_S) for _ in range(callers)))
        rates.append(tokens / (time.monotonic() - began))
        if time.monotonic() > enough_at:
            break
    return Performance(min(ttfts_s), max(rates))


def judge(mesh: Performance, plain: Performance) -> Check:
    ratio = mesh.tokens_per_s / plain.tokens_per_s
    detail = (
        f"TTFT is {1000 * mesh.ttft_s:.1f} ms, against plain vLLM's {1000 * plain.ttft_s:.1f}; "
        f"throughput is {ratio:.2f}x plain vLLM's {plain.tokens_per_s:.0f} tokens a second"
    )
    figures = {
        f"{side}_{name}": round(value, 5)
        for side, speed in (("mesh", mesh), ("plain", plain))
        for name, value in speed._asdict().items()
    }
    if mesh.ttft_s > _MOST_TTFT_RATIO * plain.ttft_s + _FREE_TTFT_S or ratio < _LEAST_THROUGHPUT_RATIO:
        return Check("overhead", "fail", f"{detail}; the host may be busy, or short of cores", figures)
    return Check("overhead", "pass", detail, figures)
