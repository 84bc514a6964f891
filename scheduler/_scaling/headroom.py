"""Learns from requests' verdicts how much of a replica can be used while the SLO is still met."""

import math

from dpmesh.scheduler._scaling.reading import LoadReading, weight

# For an SLO that 90% must meet. Each further nine takes off a step.
_MOST_LOAD, _STEP_PER_NINE = 0.98, 0.05
LEAST_LOAD = 0.25  # below this, more replicas would not cure a miss
_BACK_OFF = 0.9  # of the load at which the SLO was missed
_BACK_OFF_S, _HOLD_S, _RECOVERY_S = 60.0, 1800.0, 1800.0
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
        self._load = self._peak = 0.0  # for each replica. A verdict comes well after the load that caused it

    def learn(self, reading: LoadReading, elapsed_s: float) -> None:
        recent, allowed = self._recent, reading.allowed_misses
        windows = recent, self._budget
        for window in windows:
            window.add(reading, elapsed_s)
        self.offered = reading.busy * (1 + min(1, recent.refused / (recent.served + 1)))
        self.is_shedding = recent.exceeds(recent.refused, _SHEDDING_SHARE)
        if not reading.ready:
            return
        self._calm_s += elapsed_s
        load = self.offered / reading.ready
        self._load += (load - self._load) * weight(elapsed_s, _RECENT_S)
        self._peak = max(self._load, self._peak + (self._load - self._peak) * weight(elapsed_s, _BUDGET_S))
        most = _MOST_LOAD - _STEP_PER_NINE * math.log10(0.1 / min(0.1, max(1e-5, allowed)))
        if self._peak > LEAST_LOAD and all(window.exceeds(window.missed, allowed) for window in windows):
            safe = max(LEAST_LOAD, _BACK_OFF * max(self._peak, load))
            self.limit += min(0, safe - self.limit) * weight(elapsed_s, _BACK_OFF_S)
            self._calm_s = 0.0
        elif self._calm_s > _HOLD_S:
            self.limit += (most - self.limit) * weight(elapsed_s, _RECOVERY_S)
        self.limit = min(most, self.limit)
