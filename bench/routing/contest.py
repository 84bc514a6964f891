"""Measures dpmesh's policy against the peers' rules on one workload."""

import math
from dataclasses import dataclass, replace

from bench.routing.workloads import Workload
from dpmesh._simulator.peers import RULES
from dpmesh._simulator.replay import Result, Scenario, replay, trial
from dpmesh._simulator.search import PRECISION, capacity, compute_bound_rps

_NO_RATE = Result(0, 0.0, 0, False, 0.0, 0, *[math.nan] * 5)


@dataclass(frozen=True)
class Contest:
    workload: Workload
    peers: dict[str, Result]  # each at its capacity
    ours: Result

    @property
    def best_peer(self) -> str:
        """Between equal capacities, the one with more requests within target."""
        return max(
            self.peers, key=lambda rule: (round(self.peers[rule].rate_rps, 6), self.peers[rule].within_target)
        )

    @property
    def best(self) -> Result:
        return self.peers[self.best_peer]

    @property
    def lead(self) -> float:
        return self.ours.rate_rps / self.best.rate_rps if self.best.rate_rps else math.nan

    def ours_at_peers_rate(self) -> Result:
        return replay(self.workload.traffic, self.workload.setup, self.best.rate_rps)


def _capacity(
    workload: Workload, setup: Scenario, guess_rps: float, stride: float, precision: float = PRECISION
) -> Result:
    return capacity(workload.traffic, setup, guess_rps, stride, precision) or _NO_RATE


def every_rule(workload: Workload) -> Contest:
    """Each search starts from the last one's answer, on one grid of rates."""
    peers, rate_rps = {}, compute_bound_rps(workload.traffic, workload.setup)
    for rule in reversed(RULES):
        peers[rule] = _capacity(workload, replace(workload.setup, policy=rule), rate_rps, PRECISION**2)
        rate_rps = peers[rule].rate_rps
    best_rps = max(result.rate_rps for result in peers.values())
    return Contest(
        workload, peers, _capacity(workload, workload.setup, best_rps * PRECISION**8, PRECISION**4)
    )


def best_rule_only(usual: Contest, setup: Scenario) -> Contest:
    """On another fleet. A peer is searched only if it beats the best so far, and dpmesh to within 4%."""
    workload = replace(usual.workload, setup=setup)
    scale = compute_bound_rps(workload.traffic, setup) / compute_bound_rps(
        workload.traffic, usual.workload.setup
    )
    peers, best_rps = dict[str, Result](), 0.0
    for rule in sorted(usual.peers, key=lambda rule: -usual.peers[rule].rate_rps):
        peer = replace(setup, policy=rule)
        likely_rps = usual.best.rate_rps * scale
        peers[rule] = _NO_RATE
        if trial(workload.traffic, peer, best_rps * PRECISION or likely_rps / 8):
            peers[rule] = _capacity(workload, peer, best_rps * PRECISION or likely_rps, PRECISION**2)
            best_rps = max(best_rps, peers[rule].rate_rps)
    # With the trace looped, what waits must also be caught up with, so the lead is likely to be smaller.
    lead = usual.lead / (1.1 if setup.loop_s else 1)
    guess_rps = (
        best_rps * PRECISION ** (2 * round(math.log(lead, PRECISION**2))) or usual.ours.rate_rps * scale
    )
    return Contest(workload, peers, _capacity(workload, setup, guess_rps, PRECISION**2, PRECISION**2))
