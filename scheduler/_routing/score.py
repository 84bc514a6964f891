"""Works out what each candidate would cost, on a scale where one request that misses the SLO costs 1."""

import math

from dpmesh.scheduler._prefix.match import Match
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext

# These are for each delay as long as the TTFT objective.
_WAIT_COST = 0.6
_PREFILL_COST = 1.2  # more than waiting, since the time is taken from every later request too
_SHARING_COST = 6.0  # for prefill that would share its step, since both then wait for both
_STALL_COST = 0.02  # for each sequence that it holds up
_LATE_COST = 2.0  # for missing its own TTFT, which is surer than any harm
# For moving a conversation from the replica that has it, which leaves a useless copy in that cache,
# even if its KV is pulled along.
_MOVING_COST = 0.9
_CONVERSATION_SHARE = 0.25  # of the prompt after any common prefix; a smaller match counts in proportion
_ADAPTER_COST = 0.3  # for loading a LoRA adapter onto the GPU, which may push another out
# These are for a replica's step time, as a share of the TPOT objective.
_DECODE_COST = 0.3  # times its square, without prefill
_PACE_COST = 1.0  # times the excess over _SAFE_PACE lately, with prefill
_SAFE_PACE = 0.8
# While there is error budget, a prefill of one step weighs delay and affinity this much more than TPOT.
_TTFT_FIRST_WEIGHT = 8.0


def score(context: RoutingContext, candidates: list[Candidate]) -> None:
    """Sets each `cost` and `in_time`. The harm to other requests is slow to weigh, and is added later."""
    request, claims, common = context.request, context.claims, context.match.common_tokens
    slo, left_s = context.pool.slo, math.inf
    if not (context.entry.late or request.batch):
        left_s = request.arrived_at + context.served.ttft_limit_s(request) - context.now
    # Copies of a prompt weigh their decoding too, or a short prefill would outweigh a far larger batch.
    decoded_tokens = request.usual_output_tokens if context.match.is_copy else 0
    weight, most_cached = 1.0, 0
    for each in candidates:
        if each.cached_tokens > most_cached:
            most_cached = each.cached_tokens
        if weight == 1 and each.tokens - each.cached_tokens <= each.endpoint.load.step_budget:
            weight = _TTFT_FIRST_WEIGHT if context.pool.budget.left else 1
    for each in candidates:
        endpoint, load, ahead, cached = each.endpoint, each.endpoint.load, each.ahead, each.cached_tokens
        wait_s = each.wait_s + min(claims.get(endpoint.id, 0), 1e6) if claims else each.wait_s
        wait_s = max(wait_s, each.fetch.fetch_s)  # KV travels while the prefill ahead of it runs
        steps = 1 + (each.tokens - cached) // load.step_budget
        each.in_time = wait_s + each.prefill_s + steps * ahead.step_s <= left_s
        own_s = each.prefill_s
        if cached < common < each.tokens:  # computing a common prefix pays for itself later
            own_s = load.speed.prefill_s(common, each.tokens)
        delay_s = _WAIT_COST * (wait_s + each.full_s + decoded_tokens * ahead.token_s)
        delay_s += (_PREFILL_COST + _STALL_COST * ahead.sequences) * own_s
        if ahead.next_step_s:
            shared_s = min(ahead.next_step_s, each.wait_s)
            delay_s += _SHARING_COST * shared_s * min(1, own_s / (2 * slo.tpot_s))
        own = each.own_tokens
        affinity = moving_cost(context.match, most_cached, own) if own < most_cached else 0.0
        if endpoint.adapters and endpoint.adapters.must_load(request.model):
            affinity += _ADAPTER_COST
        step_limit_s = slo.tpot_s * load.tokens_per_step
        decode = (ahead.step_s + load.speed.decode_s(request.sequences, each.tokens)) / step_limit_s
        pace = _DECODE_COST * decode * decode
        if load.pace_s > _SAFE_PACE * step_limit_s and ahead.sequences:
            pace += _PACE_COST * min(1, load.pace_s / step_limit_s - _SAFE_PACE)
        each.cost = weight * (delay_s / slo.ttft_s + _LATE_COST * (not each.in_time) + affinity) + pace
        each.affinity_cost, each.pace_cost = weight * affinity, pace
    context.weight = weight


def moving_cost(match: Match, from_cached: int, to_cached: int) -> float:
    common = match.common_tokens
    left_behind = max(0, from_cached - max(common, to_cached)) / max(1, match.tokens - common)
    return _MOVING_COST * min(1, left_behind / _CONVERSATION_SHARE)
