"""Measures dpmesh's bounded capacity against the best peer rule's, on one workload."""

import math
from dataclasses import dataclass, replace

from bench.routing.ceiling import ceiling_rps
from bench.routing.workloads import Workload
from dpmesh._simulator.peers import RULES
from dpmesh._simulator.replay import Result, trial
from dpmesh._simulator.search import PRECISION, capacity


@dataclass(frozen=True)
class Contest:
    """Each side's replay at its own capacity, or None if it passed at no rate."""

    peer: str
    theirs: Result | None
    ours: Result | None

    @property
    def lead(self) -> float:
        return self.ours.rate_rps / self.theirs.rate_rps if self.ours and self.theirs else math.nan


def contest(workload: Workload) -> Contest:
    """A rule's capacity is searched for only if it passes above the best so far."""
    traffic, setup = workload.traffic, workload.setup
    peer, theirs, most_rps = "none passes", None, ceiling_rps(traffic, setup, cached_share=0)
    for rule in reversed(RULES):
        scenario = replace(setup, policy=rule)
        if not theirs:
            found = capacity(traffic, scenario, 0.85 * most_rps, PRECISION**4)
        elif found := trial(traffic, scenario, theirs.rate_rps * PRECISION):
            found = capacity(traffic, scenario, found.rate_rps * PRECISION, PRECISION) or found
        if found and not (theirs and theirs.rate_rps >= found.rate_rps):
            peer, theirs = rule, found
    guess_rps = most_rps / 2
    if theirs:  # half way to the ceiling, on the peer's own grid of rates
        room = ceiling_rps(traffic, setup, theirs.cached_share) / theirs.rate_rps
        guess_rps = theirs.rate_rps * PRECISION ** int(math.log(room, PRECISION) / 2)
    return Contest(peer, theirs, capacity(traffic, setup, guess_rps, PRECISION**2))
