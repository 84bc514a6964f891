"""Counts how one model's requests fare against its SLO."""

from collections import Counter, deque
from collections.abc import Mapping

from dpmesh._slo import Verdict
from dpmesh.v1.fleet_pb2 import SloStatus

WINDOW_S = 300.0
_BUCKET_S = 5.0


class Attainment:
    """Keeps the count of each verdict, and the share of recent requests that met the SLO."""

    def __init__(self) -> None:
        self._totals = Counter[Verdict](dict.fromkeys(Verdict, 0))
        self._buckets = deque[tuple[float, Counter[Verdict]]]()  # each with when it began; oldest first
        self._recent = Counter[Verdict]()
        self._stated: Mapping[str, float] = {}

    def note(self, verdicts: Mapping[Verdict, int], stated: Mapping[str, float], now: float) -> None:
        """Takes in new verdicts. When the `stated` SLO changes, those so far say nothing of the new one."""
        if verdicts:
            if not self._buckets or now - self._buckets[-1][0] > _BUCKET_S:
                self._buckets.append((now, Counter()))
            for counts in (self._totals, self._recent, self._buckets[-1][1]):
                counts.update(verdicts)
        while self._buckets and (stated != self._stated or now - self._buckets[0][0] > WINDOW_S):
            self._recent -= self._buckets.popleft()[1]
        self._stated = stated

    def fill(self, status: SloStatus) -> None:
        status.verdicts.update({verdict.value: count for verdict, count in self._totals.items()})
        if recent := self._recent.total():
            status.recent_requests, status.attainment = recent, self._recent[Verdict.MET] / recent
