"""Finds the highest rate that a fleet carries within the SLO, or the fewest replicas for a rate."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from dpmesh._simulator.replay import Result, Scenario, trial
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import TAIL_SHARE

PRECISION = 1.02  # the capacity passed, and a rate at most this many times higher failed
_SHORTEST_REPLAY_S = 0.01
_LOWEST_SHARE_OF_GUESS = 0.01


def compute_bound_rps(traffic: Traffic, scenario: Scenario) -> float:
    """Estimates what the fleet could do with no cache hits and no SLO."""
    first = scenario.fleet[0]
    cost = first.step_time

    def decode_s(context: float) -> float:
        batch = min(first.max_num_seqs, first.kv_tokens / context)
        return (cost.base_us / batch + cost.decode_us + cost.decode_context_us * context) / 1e6 / first.speed

    each_s = fmean(
        first.cold_prefill_s(request.prompt_tokens)
        + request.output_tokens * decode_s(request.prompt_tokens + request.output_tokens / 2)
        for request in traffic.requests
    )
    return sum(hardware.speed for hardware in scenario.fleet) / first.speed / each_s


def highest_rps(traffic: Traffic) -> float:
    """Beyond this the whole trace is one burst, and the rate means nothing."""
    return len(traffic.requests) / _SHORTEST_REPLAY_S


def capacity(
    traffic: Traffic,
    scenario: Scenario,
    guess_rps: float = 0,
    stride: float = 1.2,
    failed_rps: float = math.inf,
) -> Result | None:
    """The replay at the highest rate found to pass, if any. Strides grow until it is bracketed."""
    rate_rps = min(guess_rps or compute_bound_rps(traffic, scenario), highest_rps(traffic))
    lowest_rps = rate_rps * _LOWEST_SHARE_OF_GUESS
    passed: Result | None = None
    while True:
        if result := trial(traffic, scenario, rate_rps):
            passed = result
        else:
            failed_rps = rate_rps
        if passed is None:
            if rate_rps <= lowest_rps:
                break
            rate_rps = max(rate_rps / stride, lowest_rps)
        elif (
            failed_rps <= passed.rate_rps * PRECISION * (1 + 1e-9)
            or rate_rps >= highest_rps(traffic) < failed_rps
        ):
            break
        elif failed_rps == math.inf:
            rate_rps = min(rate_rps * stride, highest_rps(traffic))
        else:
            rate_rps = math.sqrt(passed.rate_rps * failed_rps)
        stride *= stride
    return passed


def bounded_capacity(traffic: Traffic, scenario: Scenario, at_capacity: Result) -> Result | None:
    """The same with the tail held to its bound, which can only lower the rate."""
    if at_capacity.within_bound >= TAIL_SHARE:
        return at_capacity
    failed_rps, bounded = at_capacity.rate_rps, replace(scenario, bounded=True)
    return capacity(traffic, bounded, failed_rps / PRECISION**2, PRECISION**2, failed_rps)


def fewest_replicas(passes: Callable[[int], bool], guess: int, most: int) -> int | None:
    """Finds the smallest count that passes, or None if even `most` are too few."""
    failed, passed = 0, most + 1
    count = max(1, min(guess, most))
    while passed - failed > 1:
        if passes(count):
            passed = count
        else:
            failed = count
        count = (failed + passed) // 2 if passed <= most else min(most, 2 * failed)
    return passed if passed <= most else None
