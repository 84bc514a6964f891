"""Decides which requests leave their replica after the first token, and where they decode."""

from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.scheduler._routing.filters import MAX_CANDIDATES, can_take_over
from dpmesh.v1.explain_pb2 import CHOICE_MOST_ROOM


def is_due(context: RoutingContext, best: Candidate) -> bool:
    """Whether a request that is being placed should be handed over."""
    request, finishers = context.request, context.served.finishers
    return best.endpoint not in finishers and bool(request.sequences) and request.max_output_tokens != 1


def destination(context: RoutingContext) -> Candidate | None:
    """The replica with room where it would decode soonest. Without one, it stays and asks again."""
    request, served, origin = context.request, context.served, context.request.origin
    assert origin
    choices = list(served.finishers) if len(served.finishers) <= MAX_CANDIDATES else None
    choices = choices or served.next_open(MAX_CANDIDATES, served.finishers, ())
    able = [context.assess(each) for each in choices if can_take_over(origin, request.weights, each)]
    roomy = [each for each in able if not each.full_s]
    if not roomy or served.endpoints.get(origin.replica_id) in served.finishers:
        if origin.leased:
            origin.leased.hands_over = False
        return None
    tokens = request.usual_output_tokens
    best = min(
        roomy,
        key=lambda each: max(each.wait_s, each.fetch.fetch_s) + each.prefill_s + tokens * each.ahead.token_s,
    )
    best.choice = CHOICE_MOST_ROOM
    return best
