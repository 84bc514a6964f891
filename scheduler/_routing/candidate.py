"""A candidate is one replica considered for one request: what it would take there, and whether it fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.names import ServedName
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._request import QueueEntry
from dpmesh.scheduler._routing import fetching
from dpmesh.scheduler._routing.fetching import NO_FETCH, Fetch
from dpmesh.v1.explain_pb2 import CHOICE_LOWEST_SCORE, Choice

_SAMPLED_RANKS = 4


@dataclass(slots=True, eq=False)
class Candidate:
    """The predictions for a request on one replica, and then the policy's verdict on them."""

    endpoint: Endpoint
    ahead: LatencyPredictor  # the forecast of what lies ahead of it there
    tokens: int  # in the engine's count
    cached_tokens: int  # with those that it would fetch
    fetch: Fetch
    unheld_tokens: int  # new KV room
    prefill_s: float
    wait_s: float  # until the prefill ahead of it ends
    full_s: float  # a guess at the wait for a sequence slot, an adapter's slot or KV room; zero without one
    fits: bool  # it could start in the replica's next step

    cost: float = 0.0  # with the harm, this is its score, and the lowest wins
    affinity_cost: float = 0.0  # this and the next are parts of the cost, and the rest is for delay
    pace_cost: float = 0.0
    harm: float | None = None  # the TPOT violations that it would cause, once they are weighed
    bearable_harm: float = math.inf
    in_time: bool = True  # for its own TTFT
    go: bool = False
    choice: Choice.ValueType = CHOICE_LOWEST_SCORE  # why it won, if it did
    waits_by_choice: bool = False  # for the replica that has its prefix, though another has room
    reserves: bool = False  # no later request may have this replica first

    @property
    def own_tokens(self) -> int:
        """The cached tokens that it has itself."""
        return self.cached_tokens - self.fetch.peer_tokens

    @property
    def idle(self) -> bool:
        """Whether no request there, or on the ranks that step with it, would notice this one."""
        return not self.ahead.sequences and not any(rank.load.sequences for rank in self.endpoint.other_ranks)

    def weigh_harm(self, pool: Pool, now: float, enough: float) -> float:
        """Sets and returns `harm`. It stops counting once that is over `enough`."""
        tokens, stall_s, others = self.tokens - self.cached_tokens, self.prefill_s, 0.0
        if ranks := list(map(pool.predictor, self.endpoint.other_ranks)):
            # A group's step lasts as long as its slowest rank's. So a prefill stalls every rank, but for the
            # part that runs beside a longer one.
            beside_s = max(0.0, max(each.free_at for each in ranks) - now - self.wait_s)
            stall_s, sample = max(0.0, stall_s - beside_s), ranks[:_SAMPLED_RANKS]
            sampled = sum(each.harm(stall_s, tokens, now, enough) for each in sample)
            others = sampled * len(ranks) / len(sample)
        self.harm = self.ahead.harm(stall_s, tokens, now, enough) + others
        return self.harm


class RoutingContext:
    """One attempt to place one request, with all that a policy may look at."""

    def __init__(self, entry: QueueEntry, served: ServedName, now: float, claims: dict[str, float]) -> None:
        self.entry, self.request, self.match = entry, entry.request, served.match(entry.request)
        self.served, self.pool, self.now = served, served.pool, now
        self.ready = served.ready_for(entry.request)
        self._sources: dict[object, tuple[Endpoint | None, int]] = {}  # by `Endpoint.kv_kind`
        self.claims = claims  # by replica: seconds of prefill that wait for it ahead; infinity reserves it
        self.news: Endpoint | None = None  # a replica that has just gained room
        self.choosy = True  # it may wait for a better replica while a worse one has room
        self.weight = 1.0  # of delay and affinity, as `score` set it
        self.scored: Sequence[Candidate] = ()  # the policy leaves here what it compared, the best first

    def assess(self, endpoint: Endpoint) -> Candidate:
        request, load, now = self.request, endpoint.load, self.now
        ahead = endpoint.predictor or self.pool.predictor(endpoint)
        # An estimate may be far too high, and must not hold the queue until a replica is empty.
        unheld = tokens = min(self.match.tokens, load.max_model_len * request.sequences)
        cached, host, fetch, full_s, fits = 0, 0, NO_FETCH, 0.0, True
        most = min(tokens - 1, load.max_model_len)
        if self.match.longest_tokens and tokens and (hit := self.match.on(endpoint.id)):
            cached, host = min(hit.tokens, most), min(hit.host_tokens, most)
            unheld -= min(cached, hit.in_use_tokens)
        if host > cached or endpoint.kv_kind:
            peer, pulled = self._source(endpoint)
            if host > cached or pulled > cached:
                fetch = fetching.plan(self.pool, endpoint, cached, host, peer, min(pulled, most))
                cached += fetch.host_tokens + fetch.peer_tokens
        if ahead.sequences and request.sequences:
            if request.sequences > ahead.headroom or unheld > ahead.free_tokens or endpoint.adapters:
                full_s = _wait_for_room_s(self.entry, endpoint, ahead, unheld)
            fits = not (full_s or ahead.fed)
        prefill_s = load.speed.prefill_s(cached, tokens)
        wait_s = ahead.free_at - now if ahead.free_at > now else 0.0
        return Candidate(endpoint, ahead, tokens, cached, fetch, unheld, prefill_s, wait_s, full_s, fits)

    def _source(self, puller: Endpoint) -> tuple[Endpoint | None, int]:
        """The replica to pull from, and the leading tokens that it has. A moved stream brings its own."""
        if not puller.kv_kind:
            return None, 0
        if puller.kv_kind not in self._sources:
            endpoints, origin = self.served.endpoints, self.request.origin

            def gives(replica_id: str) -> bool:
                return fetching.can_give(endpoints.get(replica_id), puller, self.now)

            is_brought = origin and self.request.earlier_tokens and gives(origin.replica_id)
            key, tokens = (
                (origin.replica_id, self.match.tokens) if origin and is_brought else self.match.source(gives)
            )
            self._sources[puller.kv_kind] = endpoints.get(key), tokens
        return self._sources[puller.kv_kind]


def _wait_for_room_s(entry: QueueEntry, endpoint: Endpoint, ahead: LatencyPredictor, unheld: int) -> float:
    """Guesses from the share of the replica's requests that must end first."""
    request, load = entry.request, endpoint.load
    # An engine starts a wide request's sequences as slots come free, so it need not wait for them all.
    slots = 1 if entry.late else min(request.sequences, (load.max_sequences + 1) // 2)
    must_end = (slots - ahead.headroom) / ahead.sequences
    if kv_tokens := load.kv_tokens:
        must_end = max(must_end, (min(unheld, kv_tokens // 2) - ahead.free_tokens) / kv_tokens)
    if endpoint.adapters and not endpoint.adapters.has_slot_for(request.model):
        must_end = 1
    if must_end <= 0:
        return 0.0
    life_s = request.usual_output_tokens / load.tokens_per_step * max(ahead.step_s, load.pace_s)
    return max(must_end, 1 / ahead.sequences) * life_s
