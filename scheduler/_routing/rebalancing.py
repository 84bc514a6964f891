"""Decides which running requests should move, since placement could not know how long they would be."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._request import LeasedRequest
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.v1.explain_pb2 import CHOICE_MOST_ROOM
from dpmesh.v1.fleet_pb2 import CONTINUATION_PLAIN, ROLE_PREFILL
from dpmesh.v1.lease_pb2 import MOVE_REASON_KV_CACHE, MOVE_REASON_SPREAD, Move, MoveReason

REASONS = (MOVE_REASON_KV_CACHE, MOVE_REASON_SPREAD)
REST_S = 10.0  # for which a request is left alone after a move, or after advice that came to nothing
_FORESIGHT_S = 1.5  # a replica is short of KV if it would run out this soon; looks are a second apart
_SAFE_FORESIGHTS = 2.0  # and a destination must have room for longer, so that nothing comes back
_SPREAD_RATIO = 1.3  # by which a replica's steps must stay longer than the destination's
_SPREAD_GAIN = 4.0  # times the cost
_DESTINATIONS = 16
_MOVES_PER_LOOK = 256
_CONSIDERED = 64  # of one replica's requests in one look


@dataclass(slots=True, eq=False)
class _Outlook:
    """One replica as it will be after the moves that are planned so far."""

    endpoint: Endpoint
    free_tokens: float  # less what its preempted sequences need
    sequences: int
    step_s: float
    prefill_tokens: int  # queued, with those of the moves

    def spare_tokens(self, foresights: float) -> float:
        steps = foresights * _FORESIGHT_S / self.step_s
        return self.free_tokens - self.sequences * steps * self.endpoint.load.tokens_per_step

    def add(self, sequences: int, tokens: int) -> None:
        self.free_tokens -= tokens
        self.sequences += sequences
        self.step_s = max(self.endpoint.load.speed.base_s, self.step_s + self.decode_s(sequences, tokens))

    def decode_s(self, sequences: int, tokens: int) -> float:
        return self.endpoint.load.speed.decode_s(sequences, tokens)


def advice(pool: Pool, now: float, *, has_queue: bool) -> list[Move]:
    """The moves that pay now. Each request that it names remembers its destination."""
    outlooks = [
        _outlook(pool, each) for each in pool.ready if each.load.speed.samples or not each.load.sequences
    ]
    if len(outlooks) < 2:
        return []
    moves: list[Move] = []
    if short := [each for each in outlooks if each.endpoint.load.kv_tokens and each.spare_tokens(1) < 0]:
        roomy = heapq.nlargest(_DESTINATIONS, outlooks, lambda each: each.spare_tokens(_SAFE_FORESIGHTS))
        for source in sorted(short, key=lambda each: each.spare_tokens(1)):
            if len(moves) < _MOVES_PER_LOOK:
                moves += _relieve(source, roomy, now)
    if not has_queue:  # whose requests would use the room at no cost
        quick = heapq.nsmallest(_DESTINATIONS, outlooks, lambda each: each.step_s)
        for source in heapq.nlargest(_DESTINATIONS, outlooks, lambda each: each.step_s):
            if len(moves) < _MOVES_PER_LOOK and source.step_s > _SPREAD_RATIO * quick[0].step_s:
                moves += _spread(source, quick, now)
    return moves


def destination(context: RoutingContext) -> Candidate | None:
    """The replica that `advice` had in mind for a request, if it still has the room."""
    origin = context.request.origin
    endpoint = context.served.endpoints.get(origin.leased.advised_to) if origin and origin.leased else None
    if not (endpoint and endpoint.ready) or endpoint.info.incarnation in context.request.avoid:
        return None
    if (candidate := context.assess(endpoint)).full_s:
        return None
    candidate.choice = CHOICE_MOST_ROOM
    return candidate


def _outlook(pool: Pool, endpoint: Endpoint) -> _Outlook:
    ahead, load = pool.predictor(endpoint), endpoint.load
    return _Outlook(endpoint, ahead.free_tokens, ahead.sequences, ahead.step_s, load.queued_tokens)


def _relieve(source: _Outlook, destinations: list[_Outlook], now: float) -> Iterator[Move]:
    """The newest requests go first: the engine would preempt those, and they are the least to recompute."""
    for leased, tokens in _movable(source, now):
        if source.spare_tokens(1) >= 0:
            return
        if able := _with_room(destinations, source, leased, tokens):
            target = max(able, key=lambda each: each.spare_tokens(_SAFE_FORESIGHTS))
            yield _plan(MOVE_REASON_KV_CACHE, leased, tokens, source, target, now)


def _spread(source: _Outlook, destinations: list[_Outlook], now: float) -> Iterator[Move]:
    for leased, tokens in _movable(source, now):
        is_long = now - leased.first_token_at >= REST_S  # whatever its like requests say
        if not (is_long and (able := _with_room(destinations, source, leased, tokens))):
            continue
        target, sequences = min(able, key=lambda each: each.step_s), leased.request.sequences
        relief_s, burden_s = source.decode_s(sequences, tokens), target.decode_s(sequences, tokens)
        if source.step_s - relief_s < _SPREAD_RATIO * (target.step_s + burden_s):
            continue
        # Both are in seconds that some sequence waits.
        own_s = sequences * (source.step_s - target.step_s - burden_s)
        others_s = (source.sequences - sequences) * relief_s - target.sequences * burden_s
        gain_s = _steps_left(source, leased) * (own_s + others_s)
        cost_s = target.endpoint.load.speed.prefill_s(0, tokens) * (sequences + target.sequences)
        if gain_s > _SPREAD_GAIN * cost_s:
            yield _plan(MOVE_REASON_SPREAD, leased, tokens, source, target, now)


def _movable(source: _Outlook, now: float) -> Iterator[tuple[LeasedRequest, int]]:
    """Its decoding requests, the newest first, each with the tokens that another replica would compute."""
    load, considered = source.endpoint.load, 0
    if source.endpoint.info.capacity.continuation < CONTINUATION_PLAIN:
        return
    for leased in reversed(load.decoding.values()):
        if (
            now - max(leased.advised_at, leased.first_token_at if leased.request.origin else -math.inf)
            >= REST_S
        ):
            yield leased, leased.tokens + leased.request.sequences * load.generated(leased)
            if (considered := considered + 1) == _CONSIDERED:
                return


def _with_room(
    choices: list[_Outlook], source: _Outlook, leased: LeasedRequest, tokens: int
) -> list[_Outlook]:
    request, needs = leased.request, source.endpoint.stream_needs
    return [
        each
        for each in choices
        if each.spare_tokens(_SAFE_FORESIGHTS) > tokens
        and (each.endpoint.info.role != ROLE_PREFILL or source.endpoint.info.role == ROLE_PREFILL)
        and each.sequences + request.sequences <= each.endpoint.load.max_sequences
        and each.prefill_tokens < each.endpoint.load.step_budget
        and request.model in each.endpoint.names
        and each.endpoint is not source.endpoint
        and each.endpoint.can_continue(needs)
    ]


def _steps_left(source: _Outlook, leased: LeasedRequest) -> float:
    """From the like requests that ran longer than it has. With none, it is taken to be halfway."""
    request, load = leased.request, source.endpoint.load
    done = load.generated(leased) + request.earlier_tokens // max(1, request.sequences)
    longer = request.like_outputs[bisect_right(request.like_outputs, done) :]
    length = longer[len(longer) // 2] if longer else 2 * done
    return max(0, min(length, request.max_output_tokens or length) - done) / load.tokens_per_step


def _plan(
    reason: MoveReason.ValueType,
    leased: LeasedRequest,
    tokens: int,
    source: _Outlook,
    target: _Outlook,
    now: float,
) -> Move:
    source.add(-leased.request.sequences, -tokens)
    target.add(leased.request.sequences, tokens)
    target.prefill_tokens += tokens
    leased.advised_at, leased.advised_to = now, target.endpoint.id
    return Move(reason=reason, lease_id=leased.request.id, replica_id=source.endpoint.id)
