"""Finds the next request to place. It reads only the front of each queue, however long that is."""

import math
from collections.abc import Iterable

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._queueing.queue import FRONT, ModelQueue
from dpmesh.scheduler._request import Ticket
from dpmesh.scheduler._routing.candidate import Candidate
from dpmesh.scheduler._routing.policy import Policy, RoutingContext, could_take

_RANK_PREFILLS = 3  # a request ranks as if it had arrived this many cold prefills later
_YIELD_SPANS = 30  # of the target's first-token time: how long a late request lets others go first
_YIELD_LIMIT_S = 120.0
_REVIEW_SHARE = 0.1  # of its wait so far: how soon a waiting request is priced again without news


def rank(ticket: Ticket, pool: Pool) -> float:
    if ticket.batch:
        return ticket.arrived_at
    later_s = _RANK_PREFILLS * pool.cold_prefill_s(ticket)
    if ticket.late:
        later_s += _YIELD_SPANS * pool.target.first_token_s
    return ticket.arrived_at + min(later_s, _YIELD_LIMIT_S)


def next_placement(
    queues: Iterable[tuple[ModelQueue, Pool]],
    policy: Policy,
    now: float,
    news: Endpoint | None,
    *,
    thorough: bool,
) -> tuple[Ticket, Candidate, RoutingContext] | None:
    """Unless `thorough`, a request is priced again only if its review is due or `news` could take it."""
    claims: dict[str, float] = {}
    for queue, pool in sorted(queues, key=lambda pair: _urgency(pair[0])):
        queue.review_at = math.inf
        front, position = queue.front(), 0
        while position < len(front):
            ticket = front[position]
            if thorough or now >= ticket.review_at or (news and could_take(ticket, news, pool, now)):
                # The last of a flow's front does not wait for its cache, or room elsewhere would go unused.
                choosy = position < FRONT - 1
                offer = policy(ticket, context := RoutingContext(pool, now, claims, news, choosy))
                if not offer.in_time:
                    _mark_late(ticket, queue, pool)
                    front = [
                        *front[:position],
                        *(each for each in queue.front() if each not in front[:position]),
                    ]
                    continue
                if offer.go:
                    return ticket, offer, context
                hold(ticket, offer, pool, now)
            queue.review_at = min(queue.review_at, ticket.review_at)
            claim_s = math.inf if ticket.overdue(now) else ticket.claim_s
            claims[ticket.waits_for] = claims.get(ticket.waits_for, 0) + claim_s
            position += 1
    return None


def _urgency(queue: ModelQueue) -> tuple[bool, float]:
    """Between the names of one model, such as its adapters."""
    first = queue.front()[0]
    return first.batch and not first.late, first.due_at


def _mark_late(ticket: Ticket, queue: ModelQueue, pool: Pool) -> None:
    """Lets those that can still be in time go first, unless it is a retry or there are misses to spare."""
    queue.remove(ticket)
    ticket.late, ticket.review_at = True, 0.0
    if not (ticket.retry or pool.target.spare_misses):
        ticket.due_at = rank(ticket, pool)
    queue.push(ticket)


def hold(ticket: Ticket, offer: Candidate, pool: Pool, now: float) -> None:
    """Notes what a request that cannot go waits for, and when to price it again."""
    ticket.waits_for, ticket.bearable_harm = offer.endpoint.id, offer.bearable_harm
    ticket.waits_by_choice = offer.waits_by_choice
    ticket.claim_s = math.inf if offer.reserves else 0.0 if offer.fits else offer.prefill_s
    waited_s = min(now - ticket.arrived_at + offer.prefill_s, 3 * pool.target.first_token_s)
    ticket.review_at = now + 2 * pool.target.speed.base_s + _REVIEW_SHARE * waited_s
    if ticket.batch and not offer.fits:  # or smaller rows would pass it for ever
        ticket.held_at = min(ticket.held_at, now)
        ticket.late |= now - ticket.held_at > min(_YIELD_SPANS * pool.target.first_token_s, _YIELD_LIMIT_S)
