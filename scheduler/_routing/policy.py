"""Which replica should take a request, and whether now. A policy only proposes; the core queues."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import ALIKE, MAX_CANDIDATES, Pool
from dpmesh.scheduler._latency.slo import FIRST_TOKEN_PREFILLS
from dpmesh.scheduler._request import Ticket
from dpmesh.scheduler._routing.candidate import Candidate, quote

# Costs are in requests that miss the target. These are for each span of the target's first-token time.
_WAIT_COST = 0.6
_PREFILL_COST = 1.2  # more than waiting, since the time is taken from every later request too
_SHARING_COST = 6.0  # for prefill that would share its step, since both then wait for both
_HASTE = 8.0  # multiplies these for a prompt of one step, while the model has misses to spare
_STALL_COST = 0.02  # for each sequence that it holds up
# For moving a conversation from the replica that has it, which leaves a useless copy in that cache.
_MOVING_COST = 0.9
_CONVERSATION_SHARE = 0.25  # of the prompt after any common prefix; a smaller match counts in proportion
_ADAPTER_COST = 0.3  # for loading a LoRA adapter onto the GPU, which may push another out
# These are for a replica's step time, as a share of the target's time for a token.
_DECODE_COST = 0.3  # times its square, without prefill
_PACE_COST = 1.0  # times the excess over _SAFE_PACE lately, with prefill
_SAFE_PACE = 0.8

# The harm that a request may do rather than wait.
_SLIGHT_HARM = 0.02
_URGENT_HARM = 0.25  # more, as its time runs out
_SPARE_SHARE = 0.3  # of the misses that the model has to spare

# In a large pool, a request is first offered two replicas, and one more for each so many tokens to prefill.
# A fleet can prefill only so many a second, so the choices that matter most are also the rarest.
_TOKENS_PER_CANDIDATE = 1024


@dataclass(slots=True)
class RoutingContext:
    pool: Pool
    now: float
    # By replica: the prefill seconds of those ahead that wait for it. Infinity reserves it.
    claims: Mapping[str, float]
    news: Endpoint | None = None  # a replica that has just gained room
    choosy: bool = True  # it may wait for a better replica while a worse one has room
    priced: Sequence[Candidate] = ()  # the policy leaves here what it compared, the cheapest first


def least_loaded(ticket: Ticket, context: RoutingContext) -> Candidate:
    """Prices all of a small pool. In a large one it looks further only while the best so far is poor."""
    pool = context.pool
    ticket.survey(pool.history.token_scale)
    if len(pool.ready) <= MAX_CANDIDATES or ticket.avoid or ticket.weights:
        endpoints = pool.ready
        if len(endpoints) > MAX_CANDIDATES:
            endpoints = pool.homes(ticket, context.news)
            endpoints += pool.next_open(MAX_CANDIDATES, endpoints)
        return _cheapest(ticket, _quotes(ticket, pool.allowed(ticket, endpoints), context), context)

    endpoints = pool.homes(ticket, context.news)
    quotes = _quotes(ticket, endpoints, context)
    if quotes and ticket.home and ticket.home.end > ticket.common_tokens:
        best = _cheapest(ticket, quotes, context)
        if best.go and best.cost + (best.harm or 0) <= _moving_cost(ticket, best.cached_tokens, 0):
            return best  # no replica without the conversation could be cheaper
    for count in (2 + (ticket.tokens - ticket.common_tokens) // _TOKENS_PER_CANDIDATE, MAX_CANDIDATES):
        more = pool.next_open(min(count, MAX_CANDIDATES - len(endpoints)), endpoints)
        endpoints += more
        quotes += _quotes(ticket, more if endpoints else pool.ready[:1], context)
        best = _cheapest(ticket, quotes, context)
        if (
            best.waits_by_choice
            or not more
            or (best.go and best.in_time and (best.harm or 0) <= _SLIGHT_HARM)
        ):
            break
    return best


def _quotes(ticket: Ticket, endpoints: Iterable[Endpoint], context: RoutingContext) -> list[Candidate]:
    return [quote(ticket, endpoint, context.pool, context.now) for endpoint in endpoints]


def _cheapest(ticket: Ticket, quotes: list[Candidate], context: RoutingContext) -> Candidate:
    pool, now = context.pool, context.now
    if context.claims or not all(each.fits for each in quotes):
        quotes = _worth_considering(quotes, context)
    _price(ticket, quotes, context)

    if len(quotes) > 1:
        quotes.sort(key=lambda each: (each.cost, each.endpoint.last_turn))
    best, lowest = quotes[0], math.inf
    for each in quotes:
        if each.cost >= lowest:
            break  # harm is slow to weigh, and never negative
        if (cost := each.cost + each.weigh_harm(pool, now, lowest - each.cost)) < lowest:
            best, lowest = each, cost
    if best.fits and not best.outlook.sequences and best.idle:
        best = _longest_idle(ticket, best, quotes)
    best.go = best.fits
    if best.harm or not best.fits:
        best.bearable_harm = _bearable_harm(ticket, pool, now)
        best.go = best.fits and (best.harm or 0) <= best.bearable_harm
    if not best.go:
        wait_s = max(best.queued_s + best.full_s, now - ticket.arrived_at)
        for each in quotes:
            if each.fits and each.idle and each.prefill_s <= wait_s + best.prefill_s:
                best, each.go = each, True  # an idle replica would be sooner
                break
        has_more = best.cached_tokens > ticket.common_tokens
        best.waits_by_choice = not best.fits and has_more and any(each.fits for each in quotes)
    context.priced = quotes
    return best


def round_robin(ticket: Ticket, context: RoutingContext) -> Candidate:
    pool = context.pool
    ticket.survey(pool.history.token_scale)
    in_turn = pool.allowed(ticket, sorted(pool.ready, key=lambda endpoint: endpoint.last_turn))
    for endpoint in in_turn:
        if (
            context.claims.get(endpoint.id) != math.inf
            and (offer := quote(ticket, endpoint, pool, context.now)).fits
        ):
            offer.go = True
            return offer
    offer = quote(ticket, in_turn[0], pool, context.now)
    offer.fits, offer.reserves = False, True
    return offer


def could_take(ticket: Ticket, endpoint: Endpoint, pool: Pool, now: float) -> bool:
    """A quick test of one replica, on the terms that the request was last held on."""
    if ticket.waits_by_choice and endpoint.id != ticket.waits_for and endpoint.sequences:
        return False
    if not pool.outlook(endpoint).open:
        return False
    ticket.survey(pool.history.token_scale)
    offer = quote(ticket, endpoint, pool, now)
    return offer.fits and offer.weigh_harm(pool, now, ticket.bearable_harm) <= ticket.bearable_harm


def _worth_considering(quotes: list[Candidate], context: RoutingContext) -> list[Candidate]:
    """A reserved replica is out. So is one with no slot, unless it has the most of the prompt cached."""
    if context.claims:
        reserved = [each for each in quotes if context.claims.get(each.endpoint.id) == math.inf]
        for each in reserved:
            each.fits = False
        quotes = [each for each in quotes if each not in reserved] or quotes[:1]
    if not context.choosy:
        return [each for each in quotes if each.fits] or quotes
    most_cached = max([each.cached_tokens for each in quotes if not each.full_s], default=-1)
    return [
        each for each in quotes if each.fits or each.outlook.headroom or each.cached_tokens > most_cached
    ] or quotes


def _price(ticket: Ticket, quotes: list[Candidate], context: RoutingContext) -> None:
    """Sets each cost, but for the harm to the replica's other requests."""
    pool, claims, common = context.pool, context.claims, ticket.common_tokens
    span_s, token_s = pool.target.first_token_s, pool.target.token_s
    left_s = math.inf
    if not (ticket.late or ticket.batch):
        left_s = ticket.arrived_at + span_s + FIRST_TOKEN_PREFILLS * pool.cold_prefill_s(ticket) - context.now
    haste, most_cached = 1.0, 0
    for each in quotes:
        if each.cached_tokens > most_cached:
            most_cached = each.cached_tokens
        if haste == 1 and each.tokens - each.cached_tokens <= each.endpoint.step_budget:
            haste = _HASTE if pool.target.spare_misses else 1
    for each in quotes:
        endpoint, ahead, cached = each.endpoint, each.outlook, each.cached_tokens
        queued_s = each.queued_s + min(claims.get(endpoint.id, 0), 1e6) if claims else each.queued_s
        steps = 1 + (each.tokens - cached) // endpoint.step_budget
        each.in_time = queued_s + each.prefill_s + steps * ahead.step_s <= left_s
        own_s = each.prefill_s
        if cached < common < each.tokens:  # computing a common prefix pays for itself later
            own_s = endpoint.speed.prefill_s(common, each.tokens)
        delay_s = (
            _WAIT_COST * (queued_s + each.full_s) + (_PREFILL_COST + _STALL_COST * ahead.sequences) * own_s
        )
        if ahead.next_step_s:
            delay_s += _SHARING_COST * min(ahead.next_step_s, each.queued_s) * min(1, own_s / (2 * token_s))
        misses = delay_s / span_s + (not each.in_time)
        if cached < most_cached:
            misses += _moving_cost(ticket, most_cached, cached)
        if endpoint.adapters and endpoint.adapters.must_load(ticket.model):
            misses += _ADAPTER_COST
        decode = (ahead.step_s + endpoint.speed.decode_s(ticket.sequences, each.tokens)) / token_s
        each.cost = haste * misses + _DECODE_COST * decode * decode
        if endpoint.pace_s > _SAFE_PACE * token_s and ahead.sequences:
            each.cost += _PACE_COST * min(1, endpoint.pace_s / token_s - _SAFE_PACE)


def _moving_cost(ticket: Ticket, from_cached: int, to_cached: int) -> float:
    common = ticket.common_tokens
    left_behind = max(0, from_cached - max(common, to_cached)) / max(1, ticket.tokens - common)
    return _MOVING_COST * min(1, left_behind / _CONVERSATION_SHARE)


def _longest_idle(ticket: Ticket, best: Candidate, quotes: list[Candidate]) -> Candidate:
    """Idle replicas that are about as good take turns, or noise in their speeds would send all to one."""
    needed = best.cached_tokens if best.cached_tokens > ticket.common_tokens else 0
    alike = [
        each
        for each in quotes
        if each.fits and each.idle and each.cached_tokens >= needed and each.cost <= ALIKE * best.cost
    ]
    return min(alike, key=lambda each: each.endpoint.last_turn)


def _bearable_harm(ticket: Ticket, pool: Pool, now: float) -> float:
    if ticket.overdue(now):
        return math.inf
    if ticket.late or ticket.batch:
        return _SLIGHT_HARM
    waited = (now - ticket.arrived_at) / (pool.target.first_token_s + pool.cold_prefill_s(ticket))
    return _SLIGHT_HARM + _URGENT_HARM * min(1.5, waited) ** 2 + _SPARE_SHARE * pool.target.spare_misses


Policy = Callable[[Ticket, RoutingContext], Candidate]
POLICIES: dict[str, Policy] = {"least-loaded": least_loaded, "round-robin": round_robin}
