"""Offers dpmesh three times its capacity for a minute, and counts what it still serves within the SLO."""

import math
from dataclasses import dataclass
from itertools import takewhile

from bench.routing.workloads import Workload
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._simulator.mesh import SimMesh
from dpmesh._simulator.replay import Result

FACTOR, MINUTE_S, QUICK_S = 3, 60, 0.1


@dataclass(frozen=True)
class Overload:
    goodput: float  # requests a second within the SLO, as a share of that at capacity
    refused: float  # a share of the minute's requests
    refused_quickly: float  # of those
    first_token_p99_s: float  # of the others


def overload(workload: Workload, at_capacity: Result) -> Overload:
    """The minute follows one at capacity, so that empty engines and a new error budget do not flatter it."""
    setup, rate_rps, clock = workload.setup, at_capacity.rate_rps, Clock()
    mesh = SimMesh(clock, [ClockedEngine(clock, each, setup.plans_ahead) for each in setup.fleet], setup.slo)
    arrivals = workload.traffic.paced(rate_rps, laps=1000)
    judged = []
    for number, arrival in enumerate(
        takewhile(lambda each: each.at_s < (1 + FACTOR) * MINUTE_S, arrivals), 1
    ):
        request = SimRequest.of(arrival, number)
        if arrival.at_s > MINUTE_S:
            request.arrived_at = MINUTE_S + (arrival.at_s - MINUTE_S) / FACTOR
            judged.append(request)
        clock.run_until(request.arrived_at)
        mesh.arrive(request)
    clock.run_until(NEVER)
    refusals_s = [each.refused_at - each.arrived_at for each in judged if each.refused]
    first_s = sorted(each.first_token_at - each.arrived_at for each in judged if not each.refused)
    return Overload(
        sum(map(setup.met, judged)) / MINUTE_S / (rate_rps * at_capacity.within_target),
        len(refusals_s) / len(judged),
        sum(each <= QUICK_S for each in refusals_s) / len(refusals_s) if refusals_s else math.nan,
        first_s[math.ceil(0.99 * len(first_s)) - 1],
    )
