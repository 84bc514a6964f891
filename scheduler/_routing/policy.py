"""A policy picks a replica for a request, and says whether it may go now. The core does the queueing."""

import math
from collections.abc import Callable

from dpmesh._slo import GRACE_TOKENS
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.names import ServedName
from dpmesh.scheduler._fleet.pool import ALIKE
from dpmesh.scheduler._request import QueueEntry
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.scheduler._routing.filters import MAX_CANDIDATES, allowed, has_limits, homes, worth_scoring
from dpmesh.scheduler._routing.score import moving_cost, score
from dpmesh.v1.explain_pb2 import (
    CHOICE_IDLE_IS_SOONER,
    CHOICE_IN_TURN,
    CHOICE_LONGEST_IDLE,
    CHOICE_LOWEST_SCORE,
)

# The harm that a request may do rather than wait.
_SLIGHT_HARM = 0.02
_URGENT_HARM = 0.4  # more, as its time runs out
_LATE_HARM = 1.5  # or as a late one nears its bound, for each prefill as long as the TPOT grace
_SPARE_SHARE = 0.03  # of the error budget that the model has left

# In a large pool, a request is first offered two replicas, and one more for each so many tokens to prefill.
# A fleet can prefill only so many a second, so the choices that matter most are also the rarest.
_TOKENS_PER_CANDIDATE = 1024


def least_loaded(context: RoutingContext) -> Candidate:
    """Scores all of a small pool. In a large one it looks further only while the best so far is poor."""
    served, ready, match = context.served, context.ready, context.match
    if len(ready) <= MAX_CANDIDATES:
        return _pick(context, list(map(context.assess, allowed(context, ready))))
    endpoints = homes(context)
    if has_limits(context.request):
        endpoints += served.next_open(MAX_CANDIDATES, ready, endpoints)
        return _pick(context, list(map(context.assess, allowed(context, endpoints))))

    candidates = list(map(context.assess, endpoints))
    if candidates and match.longest_tokens > match.common_tokens:
        best = _pick(context, candidates)
        if best.go and best.cost + (best.harm or 0) <= moving_cost(match, best.cached_tokens, 0):
            return best  # no replica without the conversation could score lower
    for count in (2 + (match.tokens - match.common_tokens) // _TOKENS_PER_CANDIDATE, MAX_CANDIDATES):
        more = served.next_open(min(count, MAX_CANDIDATES - len(endpoints)), ready, endpoints)
        endpoints += more
        candidates += map(context.assess, more if endpoints else [next(iter(ready))])
        best = _pick(context, candidates)
        is_good = best.go and best.in_time and (best.harm or 0) <= _SLIGHT_HARM
        if is_good or best.waits_by_choice or not more:
            break
    return best


def _pick(context: RoutingContext, candidates: list[Candidate]) -> Candidate:
    """Takes the lowest sum of cost and harm. It may go if it fits there and the harm is bearable."""
    pool, now, common = context.pool, context.now, context.match.common_tokens
    if context.claims or not all(each.fits for each in candidates):
        candidates = worth_scoring(context, candidates)
    score(context, candidates)
    if len(candidates) > 1:
        candidates.sort(key=lambda each: (each.cost, each.endpoint.last_turn))
    best, lowest = candidates[0], math.inf
    for each in candidates:
        if each.cost >= lowest:
            break  # harm is slow to weigh, and never negative
        if (total := each.cost + each.weigh_harm(pool, now, lowest - each.cost)) < lowest:
            best, lowest = each, total
    if best.fits and not best.ahead.sequences and best.idle:
        best = _longest_idle(best, candidates, common)
    best.go = best.fits
    if best.harm or not best.fits:
        best.bearable_harm = _bearable_harm(context, best)
        best.go = best.fits and (best.harm or 0) <= best.bearable_harm
    if not best.go:
        held_s = max(best.wait_s + best.full_s, now - context.request.arrived_at)
        for each in candidates:
            if each.fits and each.idle and each.prefill_s <= held_s + best.prefill_s:
                best, each.go, each.choice = each, True, CHOICE_IDLE_IS_SOONER
                break
        has_more = best.cached_tokens > common
        best.waits_by_choice = not best.fits and has_more and any(each.fits for each in candidates)
    context.scored = candidates
    return best


def _longest_idle(best: Candidate, candidates: list[Candidate], common_tokens: int) -> Candidate:
    """Idle replicas that are about as good take turns, or noise in their speeds would send all to one."""
    needed = best.own_tokens if best.own_tokens > common_tokens else 0
    idle = (each for each in candidates if each.fits and each.idle and each.own_tokens >= needed)
    alike = (each for each in idle if each.cost <= ALIKE * best.cost)
    longest = min(alike, key=lambda each: each.endpoint.last_turn)
    longest.choice = CHOICE_LOWEST_SCORE if longest is best else CHOICE_LONGEST_IDLE
    return longest


def _bearable_harm(context: RoutingContext, best: Candidate) -> float:
    entry, request, pool = context.entry, context.request, context.pool
    if entry.overdue(context.now):
        return math.inf
    if request.batch:
        return _SLIGHT_HARM
    waited_s = context.now - request.arrived_at
    if entry.late:
        size = best.prefill_s / (GRACE_TOKENS * pool.slo.tpot_s)
        return _SLIGHT_HARM + _LATE_HARM * size * (waited_s / (entry.due_at - request.arrived_at)) ** 2
    may_wait_s = context.served.ttft_limit_s(request) - best.prefill_s - best.wait_s
    urgency = waited_s / may_wait_s if waited_s < may_wait_s else 1
    return _SLIGHT_HARM + _URGENT_HARM * urgency**2 + _SPARE_SHARE * pool.budget.left


def round_robin(context: RoutingContext) -> Candidate:
    in_turn = allowed(context, sorted(context.ready, key=lambda endpoint: endpoint.last_turn))
    for endpoint in in_turn:
        if context.claims.get(endpoint.id) != math.inf and (candidate := context.assess(endpoint)).fits:
            candidate.go, candidate.choice = True, CHOICE_IN_TURN
            return candidate
    candidate = context.assess(next(iter(in_turn)))
    candidate.fits, candidate.reserves = False, True
    return candidate


def could_take(entry: QueueEntry, endpoint: Endpoint, served: ServedName, now: float) -> bool:
    """A quick test of one replica, on the terms that the request was last held on."""
    if entry.waits_by_choice and endpoint.id != entry.waits_for and endpoint.load.sequences:
        return False
    if not served.pool.predictor(endpoint).open:
        return False
    if endpoint not in (context := RoutingContext(entry, served, now, {})).ready:
        return False
    candidate, bearable = context.assess(endpoint), entry.bearable_harm
    return candidate.fits and candidate.weigh_harm(served.pool, now, bearable) <= bearable


Policy = Callable[[RoutingContext], Candidate]
POLICIES: dict[str, Policy] = {"least-loaded": least_loaded, "round-robin": round_robin}
