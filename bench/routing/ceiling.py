"""The most traffic that a fleet's compute could carry, however well it was routed."""

from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import GRACE_TOKENS


def ceiling_rps(traffic: Traffic, scenario: Scenario, cached_share: float = 1.0) -> float:
    """Supposes even arrivals, no TTFT limit, and every possible cache hit, up to `cached_share` of tokens."""
    first = scenario.fleet[0]
    cost, hits = first.step_time, _possible_hits(traffic)
    kept = min(1, cached_share * sum(each.prompt_tokens for each in traffic.requests) / max(1, sum(hits)))
    works_us, paced_us, steps = [], [], 0.0
    for each, hit in zip(traffic.requests, hits, strict=True):
        decodes, cached = each.output_tokens - 1, round(kept * hit)
        context = each.prompt_tokens + decodes / 2
        decode_us = decodes * (cost.decode_us + cost.decode_context_us * context)
        works_us.append(cost.prefill_us(cached, each.prompt_tokens - cached) + decode_us)
        steps += decodes * max(1 / first.max_num_seqs, (context - hit) / first.kv_tokens)
        if each.output_tokens > GRACE_TOKENS:
            paced_us.append(works_us[-1])

    # A step must come at least once in each TPOT, except for short outputs and the dearest that may miss.
    may_miss = int((1 - scenario.slo.share) * len(works_us))
    stepping_share = cost.base_us / first.speed / 1e6 / scenario.slo.tpot_s
    for_tpot_us = sum(sorted(paced_us, reverse=True)[may_miss:]) * stepping_share / (1 - stepping_share)
    total_s = (sum(works_us) + max(steps * cost.base_us, for_tpot_us)) / 1e6
    return len(works_us) * sum(hardware.speed for hardware in scenario.fleet) / total_s


def _possible_hits(traffic: Traffic) -> list[int]:
    """Each request's tokens that one cache without bound would hold."""
    seen, hits = set(), []
    for each in traffic.requests:
        hits.append(min(each.prompt_tokens - 1, sum(tokens for key, tokens in each.pieces if key in seen)))
        seen.update(key for key, _ in each.pieces)
    return hits
