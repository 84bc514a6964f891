"""Which replica should take a request, and whether now. A policy only proposes; the core queues."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dpmesh.scheduler._member import Member
from dpmesh.scheduler._pool import ALIKE, Pool
from dpmesh.scheduler._quote import Quote, quote
from dpmesh.scheduler._target import FIRST_TOKEN_PREFILLS
from dpmesh.scheduler._ticket import Ticket

# Costs are in requests that miss the target. These are for each span of the target's first-token time.
_WAIT_COST = 0.6
_PREFILL_COST = 1.2  # more than waiting, since the time is taken from every later request too
_SHARING_COST = 6.0  # for prefill that would share its step, since both then wait for both
_HASTE = 8.0  # multiplies these for a prompt of one step, while the model has misses to spare
_STALL_COST = 0.02  # for each sequence that it holds up
# For moving a conversation from the replica that has it, which leaves a useless copy in that cache.
_MOVING_COST = 0.9
_CONVERSATION_SHARE = 0.25  # of the prompt after any common prefix; a smaller match counts in proportion
# These are for a replica's step time, as a share of the target's time for a token.
_DECODE_COST = 0.3  # times its square, without prefill
_PACE_COST = 1.0  # times the excess over _SAFE_PACE lately, with prefill
_SAFE_PACE = 0.8

# The harm that a request may do rather than wait.
_SLIGHT_HARM = 0.02
_URGENT_HARM = 0.25  # more, as its time runs out
_SPARE_SHARE = 0.3  # of the misses that the model has to spare


class Context(NamedTuple):
    pool: Pool
    now: float
    claims: Mapping[
        str, float
    ]  # by replica: prefill seconds of those ahead that wait for it; inf reserves it
    news: Member | None = None  # a replica that has just gained room
    choosy: bool = True  # it may wait for a better replica while a worse one has room


def least_loaded(ticket: Ticket, context: Context) -> Quote:
    pool, now = context.pool, context.now
    quotes = [quote(ticket, member, pool, now) for member in pool.candidates(ticket, context.news)]
    quotes = _worth_considering(quotes, context)
    _price(ticket, quotes, context)

    quotes.sort(key=lambda each: (each.cost, each.member.last_turn))
    best, lowest = quotes[0], math.inf
    for each in quotes:
        if each.cost >= lowest:
            break  # harm is slow to weigh, and never negative
        if (cost := each.cost + each.weigh_harm(now, lowest - each.cost)) < lowest:
            best, lowest = each, cost
    if best.fits and not best.outlook.sequences:
        best = _longest_idle(best, quotes)
    best.bearable_harm = _bearable_harm(ticket, pool, now)
    best.go = best.fits and best.harm <= best.bearable_harm
    if not best.go:
        wait_s = max(best.queued_s + best.full_s, now - ticket.arrived_at)
        for each in quotes:
            if each.fits and not each.outlook.sequences and each.prefill_s <= wait_s + best.prefill_s:
                each.go = True  # an idle replica would be sooner
                return each
    return best


def round_robin(ticket: Ticket, context: Context) -> Quote:
    pool = context.pool
    in_turn = sorted(pool.allowed(ticket, pool.ready), key=lambda member: member.last_turn)
    for member in in_turn:
        if (
            context.claims.get(member.id) != math.inf
            and (offer := quote(ticket, member, pool, context.now)).fits
        ):
            offer.go = True
            return offer
    offer = quote(ticket, in_turn[0], pool, context.now)
    offer.fits, offer.reserves = False, True
    return offer


def could_take(ticket: Ticket, member: Member, pool: Pool, now: float) -> bool:
    """A quick test of one replica, on the terms that the request was last held on."""
    if not pool.outlook(member).open:
        return False
    offer = quote(ticket, member, pool, now)
    return offer.fits and offer.weigh_harm(now, ticket.bearable_harm) <= ticket.bearable_harm


def _worth_considering(quotes: list[Quote], context: Context) -> list[Quote]:
    """A reserved replica is out. So is one with no slot, unless it has the most of the prompt cached."""
    if context.claims:
        reserved = [each for each in quotes if context.claims.get(each.member.id) == math.inf]
        for each in reserved:
            each.fits = False
        quotes = [each for each in quotes if each not in reserved] or quotes[:1]
    if not context.choosy:
        return [each for each in quotes if each.fits] or quotes
    most_cached = max([each.cached_tokens for each in quotes if not each.full_s], default=-1)
    return [
        each for each in quotes if each.fits or each.outlook.headroom or each.cached_tokens > most_cached
    ] or quotes


def _price(ticket: Ticket, quotes: list[Quote], context: Context) -> None:
    """Sets each cost, but for the harm to the replica's other requests."""
    pool = context.pool
    span_s, token_s = pool.target.first_token_s, pool.target.token_s
    left_s = ticket.arrived_at + span_s + FIRST_TOKEN_PREFILLS * pool.cold_prefill_s(ticket) - context.now
    if ticket.late or ticket.batch:
        left_s = math.inf
    brief = any(each.tokens - each.cached_tokens <= each.member.step_budget for each in quotes)
    haste = _HASTE if brief and pool.target.spare_misses else 1
    common = max([each.common_tokens for each in quotes])
    most_cached = max([each.cached_tokens for each in quotes])
    for each in quotes:
        member, ahead = each.member, each.outlook
        queued_s = each.queued_s + min(context.claims.get(member.id, 0), 1e6)
        steps = 1 + (each.tokens - each.cached_tokens) // member.step_budget
        each.in_time = queued_s + each.prefill_s + steps * ahead.step_s <= left_s
        # Computing a common prefix pays for itself later, so it does not count against a replica.
        own_s = (
            member.speed.prefill_s(common, each.tokens)
            if each.cached_tokens < common < each.tokens
            else each.prefill_s
        )
        delay_s = (
            _WAIT_COST * (queued_s + each.full_s) + (_PREFILL_COST + _STALL_COST * ahead.sequences) * own_s
        )
        delay_s += _SHARING_COST * min(ahead.next_step_s, each.queued_s) * min(1, own_s / (2 * token_s))
        decode = (ahead.step_s + member.speed.decode_s(ticket.sequences, each.tokens)) / token_s
        left_behind = (most_cached - max(common, each.cached_tokens)) / max(1, each.tokens - common)
        moving = _MOVING_COST * min(1, left_behind / _CONVERSATION_SHARE)
        each.cost = haste * (delay_s / span_s + moving + (not each.in_time)) + _DECODE_COST * decode * decode
        if ahead.sequences and member.pace_s > _SAFE_PACE * token_s:
            each.cost += _PACE_COST * min(1, member.pace_s / token_s - _SAFE_PACE)


def _longest_idle(best: Quote, quotes: list[Quote]) -> Quote:
    """Idle replicas that are about as good take turns, or noise in their speeds would send all to one."""
    needed = best.cached_tokens if best.cached_tokens > max(each.common_tokens for each in quotes) else 0
    alike = [
        each
        for each in quotes
        if each.fits
        and not each.outlook.sequences
        and each.cached_tokens >= needed
        and each.cost <= ALIKE * best.cost
    ]
    return min(alike, key=lambda each: each.member.last_turn)


def _bearable_harm(ticket: Ticket, pool: Pool, now: float) -> float:
    if ticket.overdue(now):
        return math.inf
    if ticket.late or ticket.batch:
        return _SLIGHT_HARM
    waited = (now - ticket.arrived_at) / (pool.target.first_token_s + pool.cold_prefill_s(ticket))
    return _SLIGHT_HARM + _URGENT_HARM * min(1.5, waited) ** 2 + _SPARE_SHARE * pool.target.spare_misses


Policy = Callable[[Ticket, Context], Quote]
POLICIES: dict[str, Policy] = {"least-loaded": least_loaded, "round-robin": round_robin}
