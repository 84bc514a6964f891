"""Implements other routers' rules as baselines. Each binds at arrival, and sees the engines exactly."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpmesh._simulator.fleet import ClockedEngine, SimRequest


class View(NamedTuple):
    """One replica, as it stands for one request."""

    requests: int
    waiting: int
    kv_use: float
    held_tokens: int  # by its running and waiting requests
    queued_tokens: int  # without their cache hits
    new_tokens: int  # of this prompt, not cached there
    match: float  # the share of this prompt that is


def _cache_aware(views: Sequence[View]) -> list[float]:
    requests: list[float] = [view.requests for view in views]
    uneven = max(requests) - min(requests) > 64 and max(requests) > 1.5 * min(requests)
    best = max(view.match for view in views)
    if uneven or best <= 0.3:
        return requests
    return [view.requests if view.match == best else float("inf") for view in views]


def _llm_d(views: Sequence[View]) -> list[float]:
    most, least = max(view.waiting for view in views), min(view.waiting for view in views)
    return [
        -(2 * (most - view.waiting) / (most - least or 1) + 2 * (1 - view.kv_use) + 3 * view.match)
        for view in views
    ]


def _each(score: Callable[[View], float]) -> Callable[[Sequence[View]], list[float]]:
    return lambda views: list(map(score, views))


# The lowest score wins, and ties rotate.
RULES = {
    "in-turn": _each(lambda v: 0),
    "vllm-dp": _each(lambda v: v.requests + 6 * v.waiting * max(0, v.kv_use - 0.5)),
    "smg-least-load": _each(lambda v: v.queued_tokens / 2000 + 0.15 * v.kv_use / max(1e-3, 1 - v.kv_use)),
    "cache-aware": _cache_aware,
    "llm-d": _llm_d,
    "dynamo": _each(lambda v: v.queued_tokens + v.new_tokens + v.held_tokens),
    "lmetric": _each(lambda v: (v.queued_tokens + v.new_tokens) * (v.requests + 1)),
}


class _Backend:
    """An engine, and the prefixes of the requests that wait in it, which count as cached."""

    def __init__(self, engine: ClockedEngine) -> None:
        self._engine = engine
        self._waiting: deque[tuple[SimRequest, int]] = deque()
        self._waiting_tokens = 0
        self._coming: Counter[object] = Counter()

    def view(self, request: SimRequest) -> View:
        batcher = self._engine.batcher
        while self._waiting and self._waiting[0][0].cached_tokens is not None:
            admitted, tokens = self._waiting.popleft()
            self._waiting_tokens -= tokens
            self._coming.subtract(key for key, _ in admitted.pieces)
        if not self._waiting:
            self._coming.clear()
        coming = 0
        for key, tokens in request.pieces:
            if not self._coming.get(key):
                break
            coming += tokens
        cached = min(request.prompt_tokens - 1, max(coming, batcher.kv.lookup(request.pieces)[0]))
        used = batcher.hardware.kv_tokens - batcher.kv.free_tokens
        return View(
            len(batcher),
            len(batcher.waiting),
            used / batcher.hardware.kv_tokens,
            used + self._waiting_tokens,
            self._waiting_tokens + sum([seq.uncomputed for seq in batcher.prefilling]),
            request.prompt_tokens - cached,
            cached / request.prompt_tokens,
        )

    def submit(self, request: SimRequest, new_tokens: int) -> None:
        self._waiting.append((request, new_tokens))
        self._waiting_tokens += new_tokens
        self._coming.update(key for key, _ in request.pieces)
        self._engine.submit(request)


class Peer:
    """A router that follows one of `RULES`."""

    def __init__(self, rule: str, engines: Sequence[ClockedEngine]) -> None:
        self._rule = RULES[rule]
        self._backends = deque(map(_Backend, engines))  # the next in turn is first

    def arrive(self, request: SimRequest) -> None:
        views = [backend.view(request) for backend in self._backends]
        scores = self._rule(views)
        chosen = scores.index(min(scores))
        self._backends[chosen].submit(request, views[chosen].new_tokens)
        self._backends.rotate(-chosen - 1)
