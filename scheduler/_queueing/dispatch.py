"""Finds the next request to place. It reads only the front of each queue, however long that is."""

import math
from collections.abc import Iterable

from dpmesh._slo import TAIL_FACTOR
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.names import ServedName
from dpmesh.scheduler._queueing.queue import FRONT, ModelQueue
from dpmesh.scheduler._request import QueueEntry
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.scheduler._routing.policy import Policy, could_take

_RANK_PREFILLS = 4  # a request ranks as if it had arrived this many cold prefills later
_YIELD_SHARE = 0.85  # of the bound on its TTFT, for which a late request lets others go first
_BATCH_YIELD_SPANS = 30  # times the TTFT objective, for which a batch request that does not fit is passed
_YIELD_LIMIT_S = 120.0
_REVIEW_SHARE = 0.1  # of its wait so far: how soon a waiting request is scored again without news


def rank(entry: QueueEntry, served: ServedName) -> None:
    """Sets the entry's place in its flow. Call it only while the entry is outside the queue."""
    request, cold_s = entry.request, served.cold_prefill_s(entry.request)
    later_s = _RANK_PREFILLS * cold_s
    if entry.late:  # it then needs time for its own prefill, and for one like it that is under way
        later_s = max(0.0, _YIELD_SHARE * TAIL_FACTOR * served.pool.slo.ttft_limit_s(cold_s) - 2 * cold_s)
    entry.due_at = request.arrived_at + (0 if request.batch else min(later_s, _YIELD_LIMIT_S))


def next_placement(
    queues: Iterable[tuple[ModelQueue, ServedName]],
    policy: Policy,
    now: float,
    news: Endpoint | None,
    *,
    thorough: bool,
) -> tuple[RoutingContext, Candidate] | None:
    """Unless `thorough`, a request is scored again only if its review is due or `news` could take it."""
    claims: dict[str, float] = {}
    for queue, served in sorted(queues, key=lambda pair: _urgency(pair[0])):
        queue.review_at = math.inf
        front, position = queue.front(), 0
        while position < len(front):
            entry = front[position]
            if thorough or now >= entry.review_at or (news and could_take(entry, news, served, now)):
                context = RoutingContext(entry, served, now, claims)
                # The last of a flow's front does not wait for its cache, or room elsewhere would go unused.
                context.news, context.choosy = news, position < FRONT - 1
                if not (best := policy(context)).in_time:
                    _mark_late(entry, queue, served)
                    passed = front[:position]
                    front = passed + [each for each in queue.front() if each not in passed]
                    continue
                if best.go:
                    return context, best
                hold(context, best)
            queue.review_at = min(queue.review_at, entry.review_at)
            claim_s = math.inf if entry.overdue(now) else entry.claim_s
            claims[entry.waits_for] = claims.get(entry.waits_for, 0) + claim_s
            position += 1
    return None


def _urgency(queue: ModelQueue) -> tuple[bool, float, int]:
    """Orders the queues of one model's names, such as its adapters, by their first requests."""
    first = queue.front()[0]
    return first.request.batch and not first.late, first.due_at, first.serial


def _mark_late(entry: QueueEntry, queue: ModelQueue, served: ServedName) -> None:
    """Lets those that can still be in time go first, unless it is a retry or there is error budget left."""
    queue.remove(entry)
    entry.late, entry.review_at = True, 0.0
    if not (entry.request.retry or served.pool.budget.left):
        rank(entry, served)
    queue.push(entry)


def hold(context: RoutingContext, best: Candidate) -> None:
    """Notes what a request that cannot go waits for, and when to score it again."""
    entry, now, ttft_s = context.entry, context.now, context.pool.slo.ttft_s
    entry.waits_for, entry.bearable_harm = best.endpoint.id, best.bearable_harm
    entry.waits_by_choice = best.waits_by_choice
    entry.claim_s = math.inf if best.reserves else 0.0 if best.fits else best.prefill_s
    waited_s = min(now - entry.request.arrived_at + best.prefill_s, 3 * ttft_s)
    entry.review_at = now + 2 * context.pool.speed.base_s + _REVIEW_SHARE * waited_s
    if entry.request.batch and not best.fits:  # or smaller rows would pass it for ever
        entry.held_at = min(entry.held_at, now)
        entry.late |= now - entry.held_at > min(_BATCH_YIELD_SPANS * ttft_s, _YIELD_LIMIT_S)
