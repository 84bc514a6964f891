"""Measures dpmesh's bounded capacity against the best peer rule's, on one workload."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bench.routing.ceiling import ceiling_rps
from bench.routing.workloads import Workload
from dpmesh._simulator.peers import RULES
from dpmesh._simulator.replay import Result, Scenario, trial
from dpmesh._simulator.search import PRECISION, capacity
from dpmesh._simulator.traffic import Traffic


@dataclass(frozen=True)
class Contest:
    """Each side's replay at its own capacity, or None if it passed at no rate."""

    peer: str
    theirs: Result | None
    ours: Result | None

    @property
    def lead(self) -> float:
        return self.ours.rate_rps / self.theirs.rate_rps if self.ours and self.theirs else math.nan


def best_of(
    traffic: Traffic, scenarios: Mapping[str, Scenario], guess_rps: float, least_rps: float = 0
) -> tuple[str, Result | None]:
    """A scenario's capacity is searched for only if it passes above the best so far."""
    winner, best = "none passes", None
    for name, scenario in scenarios.items():
        if not best and least_rps and not trial(traffic, scenario, least_rps):
            continue
        if not best:
            found = capacity(traffic, scenario, guess_rps, PRECISION**4)
        elif found := trial(traffic, scenario, best.rate_rps * PRECISION):
            found = capacity(traffic, scenario, found.rate_rps * PRECISION, PRECISION) or found
        if found and not (best and best.rate_rps >= found.rate_rps):
            winner, best = name, found
    return winner, best


def contest(workload: Workload) -> Contest:
    traffic, setup = workload.traffic, workload.setup
    most_rps = ceiling_rps(traffic, setup, cached_share=0)
    rules = {rule: replace(setup, policy=rule) for rule in reversed(RULES)}
    peer, theirs = best_of(traffic, rules, 0.85 * most_rps)
    guess_rps = most_rps / 2
    if theirs:  # half way to the ceiling, on the peer's own grid of rates
        room = ceiling_rps(traffic, setup, theirs.cached_share) / theirs.rate_rps
        guess_rps = theirs.rate_rps * PRECISION ** int(math.log(room, PRECISION) / 2)
    return Contest(peer, theirs, capacity(traffic, setup, guess_rps, PRECISION**2))
