"""Implements other routers' rules as baselines. Each binds at arrival, and sees the engines exactly."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from dpmesh._simulator.fleet import ClockedEngine, SimRequest
from dpmesh.replica._engines.sim.hardware import NO_ADDRESS
from dpmesh.v1.lease_pb2 import KvFetch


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
        self.engine = engine
        self._waiting: deque[tuple[SimRequest, int]] = deque()
        self._waiting_tokens = 0
        self._coming: Counter[object] = Counter()

    def view(self, request: SimRequest, pullable_tokens: int) -> View:
        batcher = self.engine.batcher
        if batcher.host and len(self._waiting) > 1:  # one that fetches its KV lets others pass
            self._waiting = deque(sorted(self._waiting, key=lambda each: each[0].cached_tokens is None))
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
        own = max(coming, batcher.kv.lookup(request.pieces)[0], self.engine.in_host_memory(request))
        cached = min(request.prompt_tokens - 1, max(own, pullable_tokens))
        used = batcher.hardware.kv_tokens - batcher.kv.free_tokens
        return View(
            len(batcher) + len(batcher.fetching),
            len(batcher.waiting) + len(batcher.fetching),
            used / batcher.hardware.kv_tokens,
            used + self._waiting_tokens,
            self._waiting_tokens + sum([seq.uncomputed for seq in batcher.prefilling]),
            request.prompt_tokens - cached,
            cached / request.prompt_tokens,
        )

    def submit(self, request: SimRequest, new_tokens: int, peer: ClockedEngine | None) -> None:
        self._waiting.append((request, new_tokens))
        self._waiting_tokens += new_tokens
        self._coming.update(key for key, _ in request.pieces)
        self.engine.submit(request, KvFetch(peer_address=NO_ADDRESS) if peer else None, peer)


class Peer:
    """A router that follows one of `RULES`. Engines that share KV pull from whichever has the most.

    If it `counts_pulls`, what a replica could pull counts as cached there.
    """

    def __init__(self, rule: str, engines: Sequence[ClockedEngine], *, counts_pulls: bool = False) -> None:
        self._rule, self._engines, self._counts_pulls = RULES[rule], engines, counts_pulls
        self._backends = deque(map(_Backend, engines))  # the next in turn is first

    def arrive(self, request: SimRequest) -> None:
        peer = max(self._engines, key=lambda engine: engine.in_host_memory(request))
        pullable = peer.in_host_memory(request)
        views = [backend.view(request, pullable * self._counts_pulls) for backend in self._backends]
        scores = self._rule(views)
        chosen = scores.index(min(scores))
        new_tokens = min(views[chosen].new_tokens, max(1, request.prompt_tokens - pullable))
        self._backends[chosen].submit(request, new_tokens, peer if pullable else None)
        self._backends.rotate(-chosen - 1)


class SplitPeer(Peer):
    """A fixed split. The rule chooses among the first engines, and the emptiest of the others decodes.

    As with other routers, the caller gets nothing until the decoder has the KV, so the wait counts as TTFT.
    """

    def __init__(
        self, rule: str, engines: Sequence[ClockedEngine], prefillers: int, *, counts_pulls: bool
    ) -> None:
        super().__init__(rule, engines[:prefillers], counts_pulls=counts_pulls)
        self._decoders = engines[prefillers:]
        self._unanswered: set[SimRequest] = set()
        for engine in self._decoders:
            engine.on_resume = self._answer
        for engine in self._engines:
            engine.on_step = partial(self._hand_over, engine)

    def _hand_over(
        self, source: ClockedEngine, begun: Sequence[SimRequest], ended: Sequence[SimRequest]
    ) -> None:
        for request in begun:
            if request not in ended:
                source.withdraw(request)
                request.moves += 1
                self._unanswered.add(request)
                plan = KvFetch(peer_address=NO_ADDRESS, peer_tokens=request.prompt_tokens)
                min(self._decoders, key=_held_tokens).submit(request, plan, source)

    def _answer(self, request: SimRequest) -> None:
        if request in self._unanswered:
            self._unanswered.remove(request)
            request.first_token_at, request.stalls.longest_s = request.stalls.token_at, 0.0


def _held_tokens(engine: ClockedEngine) -> int:
    return engine.batcher.load().queued_tokens - engine.batcher.kv.free_tokens
