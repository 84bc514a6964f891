"""Decides which requests leave their replica after the first token, and where they decode."""

from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.scheduler._routing.filters import MAX_CANDIDATES, can_take_over
from dpmesh.v1.explain_pb2 import CHOICE_SOONEST_END


def is_due(context: RoutingContext, best: Candidate) -> bool:
    """Whether a request that is being placed should be handed over."""
    request, finishers = context.request, context.served.finishers
    if best.endpoint in finishers or not request.can_hand_over or request.max_output_tokens == 1:
        return False
    needs = best.endpoint.stream_needs
    return any(each.can_continue(needs) for each in finishers)


def destination(context: RoutingContext) -> Candidate | None:
    """The replica with room where it would end soonest. Without one, it stays and asks again."""
    request, served, origin = context.request, context.served, context.request.origin
    if not origin or served.endpoints.get(origin.replica_id) in (finishers := served.finishers):
        return None
    choices = (
        finishers if len(finishers) <= MAX_CANDIDATES else served.next_open(MAX_CANDIDATES, finishers, ())
    )
    able = (
        context.assess(each)
        for each in choices
        if can_take_over(origin, each) and each.info.incarnation not in request.avoid
    )

    def remaining_s(each: Candidate) -> float:
        decode_s = request.usual_output_tokens * each.ahead.token_s
        return max(each.wait_s, each.fetch.fetch_s) + each.prefill_s + decode_s

    if best := min((each for each in able if not each.full_s), key=remaining_s, default=None):
        best.choice = CHOICE_SOONEST_END
    return best
