"""Learns from requests' verdicts how much of a replica can be used while the SLO is still met."""

import math

from dpmesh.scheduler._scaling.reading import LoadReading, weight

# For an SLO that 90% must meet. Each further nine takes off a step.
_MOST_LOAD, _STEP_PER_NINE = 0.98, 0.05
LEAST_LOAD = 0.25  # below this, more replicas would not cure a miss
_SETTLING_S = 120.0  # for the verdicts of a shortage to come in, which say nothing of the limit
_BACK_OFF_S, _HOLD_S, _RECOVERY_S = 200.0, 1800.0, 1800.0
_RECENT_S, _BUDGET_S = 30.0, 300.0
_CHANCE_MISSES = 2.0  # that prove nothing
_SHEDDING_SHARE = 0.1


class _Verdicts:
    """Counts requests, of which the older weigh less."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self.served = self.refused = self.missed = 0.0

    def add(self, reading: LoadReading, elapsed_s: float) -> None:
        kept = 1 - weight(elapsed_s, self._memory_s)
        self.served = kept * self.served + reading.served
        self.refused = kept * self.refused + reading.refused
        self.missed = kept * self.missed + reading.missed

    def exceeds(self, count: float, share: float) -> bool:
        return count > share * (self.served + self.refused) + _CHANCE_MISSES


class Headroom:
    """Keeps the `limit` on each replica's load, since bursts make a pool miss its SLO before it is full."""

    def __init__(self) -> None:
        self.limit = _MOST_LOAD  # for each replica
        self.offered = 0.0  # the load with what was refused, in replicas
        self.is_shedding = False
        self._calm_s = math.inf  # since the SLO was last missed
        self._recent, self._budget = _Verdicts(_RECENT_S), _Verdicts(_BUDGET_S)
        self._enough_s = 0.0  # since the pool last had too few replicas for the limit

    def learn(self, reading: LoadReading, usual_load: float, elapsed_s: float) -> None:
        recent, allowed = self._recent, reading.allowed_misses
        windows = recent, self._budget
        for window in windows:
            window.add(reading, elapsed_s)
        self.offered = reading.busy * (1 + min(1, recent.refused / (recent.served + 1)))
        self.is_shedding = recent.exceeds(recent.refused, _SHEDDING_SHARE)
        is_short = reading.loading or usual_load >= self.limit * reading.ready
        self._enough_s = 0 if is_short else self._enough_s + elapsed_s
        self._calm_s += elapsed_s
        most = _MOST_LOAD - _STEP_PER_NINE * math.log10(0.1 / min(0.1, max(1e-5, allowed)))
        if all(window.exceeds(window.missed, allowed) for window in windows):
            self._calm_s = 0.0
            if self._enough_s > _SETTLING_S and usual_load > LEAST_LOAD * reading.ready:
                self.limit *= 1 - weight(elapsed_s, _BACK_OFF_S)
        elif self._calm_s > _HOLD_S:
            self.limit += (most - self.limit) * weight(elapsed_s, _RECOVERY_S)
        self.limit = min(most, max(LEAST_LOAD, self.limit))
