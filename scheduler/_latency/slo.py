"""A model's SLO, which scales with its hardware, and the error budget that is left under it."""

import math
from dataclasses import replace

from dpmesh._slo import Slo

_TTFT_STEPS = 160
_TPOT_STEPS = 8  # so pacing gives at most an eighth of a replica's time to the fixed cost of steps
_SHORTEST_S = 1e-6  # a limit of zero, which the simulator accepts, cannot be divided by

# The budget is counted in misses. These are multiples of the share of requests that the SLO lets miss.
_EARNED = 0.5  # by each request; the rest is a margin for the misses that no decision could have avoided
_FIRST_CREDIT = 300
_CREDIT_LIMIT = 2000  # in both directions, so a quiet night or a bad hour is soon forgotten
_LATE_START_MISSES = 2.0  # queueing shows real overload, so it empties the budget sooner
_FORECAST_WEIGHT = 0.3  # the forecast is cautious: about this share of feared misses come to pass


def scaled_slo(step_s: float, **stated: float) -> Slo:
    """Fills in what is not stated, for engines whose empty step takes `step_s`: at 6 ms, 0.96 s and 48 ms."""
    slo = Slo(**{"ttft_s": _TTFT_STEPS * step_s, "tpot_s": _TPOT_STEPS * step_s, **stated})
    return replace(slo, ttft_s=max(_SHORTEST_S, slo.ttft_s), tpot_s=max(_SHORTEST_S, slo.tpot_s))


class ErrorBudget:
    """Counts how many more requests may miss the SLO. While some is `left`, TTFT comes before TPOT."""

    def __init__(self, share: float) -> None:
        self._allowed = 1 - share
        self._limit = _CREDIT_LIMIT * self._allowed
        self.left = self._credit = _FIRST_CREDIT * self._allowed
        self._feared = 0.0  # misses that placements are expected to cause among requests still running

    def note_start(self, *, late: bool, harm: float) -> None:
        self._feared += harm
        self._add(_EARNED * self._allowed - _LATE_START_MISSES * late)

    def note_end(self, *, missed_tpot: bool, still_running: int) -> None:
        self._feared *= still_running / (still_running + 1)
        self._add(-missed_tpot)

    def _add(self, misses: float) -> None:
        credit = self._credit = self._credit + misses
        if abs(credit) > self._limit:
            credit = self._credit = math.copysign(self._limit, credit)
        left = credit - _FORECAST_WEIGHT * self._feared
        self.left = left if left > 0 else 0.0
