"""Narrows the replicas that are scored for a request. A hard limit on where a request may go belongs here."""

import math
from collections.abc import Collection
from itertools import islice

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._request import Origin, Request
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext

MAX_CANDIDATES = 16  # so that an assignment costs the same in a fleet of any size
_MAX_HOMES = 4
_TOKENS_PER_HOME = 2048


def has_limits(request: Request) -> bool:
    """Whether `allowed` could rule out any replica. Most requests skip it."""
    return bool(request.avoid or request.weights or request.context_tokens or request.origin)


def can_take_over(origin: Origin, endpoint: Endpoint) -> bool:
    return endpoint.id != origin.replica_id and endpoint.can_continue(origin.needs)


def _meets_limits(request: Request, endpoint: Endpoint, context_tokens: int) -> bool:
    if request.origin:
        return can_take_over(request.origin, endpoint)
    return request.weights in (0, endpoint.info.weights) and endpoint.load.max_model_len >= context_tokens


def allowed(context: RoutingContext, endpoints: Collection[Endpoint]) -> Collection[Endpoint]:
    """Keeps the replicas that meet the request's limits and have not failed it. It never returns none."""
    request, ready = context.request, context.ready
    if not has_limits(request):
        return endpoints
    needed = min(request.context_tokens, context.served.context_range[1])
    for avoid, tokens in ((request.avoid, needed), ((), needed), ((), 0)):
        for choices in (endpoints, ready, context.served.ready):
            others = (each for each in choices if each.info.incarnation not in avoid)
            if found := list(
                islice((e for e in others if _meets_limits(request, e, tokens)), MAX_CANDIDATES)
            ):
                return found
    return endpoints or [next(iter(ready))]


def homes(context: RoutingContext) -> list[Endpoint]:
    """Finds, in a large pool, the replicas last given this prefix or adapter, and those that it waits on."""
    served, match = context.served, context.match
    ids = [context.news.id if context.news else "", context.entry.waits_for]
    count = (match.longest_tokens > match.common_tokens) + match.longest_tokens // _TOKENS_PER_HOME
    count = min(_MAX_HOMES, count) * (1 if context.ready is served.ready else 2)  # every other is a decoder
    ids += match.latest_holders(count, len(context.ready) / 2)  # or any few will include one
    if next(iter(served.ready)).adapters:
        ids.append(served.last_leased)
    return [
        each for key in dict.fromkeys(ids) if (each := served.endpoints.get(key)) and each in context.ready
    ]


def worth_scoring(context: RoutingContext, candidates: list[Candidate]) -> list[Candidate]:
    """A reserved replica is out. So is one with no slot, unless it has the most of the prompt cached."""
    if context.claims:
        reserved = [each for each in candidates if context.claims.get(each.endpoint.id) == math.inf]
        for each in reserved:
            each.fits = False
        candidates = [each for each in candidates if each not in reserved] or candidates[:1]
    if not context.choosy:
        return [each for each in candidates if each.fits] or candidates
    most_cached = max([each.cached_tokens for each in candidates if not each.full_s], default=-1)
    kept = [c for c in candidates if c.fits or c.ahead.headroom or c.cached_tokens > most_cached]
    return kept or candidates
