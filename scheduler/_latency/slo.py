"""A model's SLO, which scales with its hardware, and the error budget that is left under it."""

from functools import lru_cache

from dpmesh._slo import GRACE_TOKENS, Slo

_TTFT_STEPS = 160
_TPOT_STEPS = 8  # so pacing gives at most an eighth of a replica's time to the fixed cost of steps

_ALLOWED_MISSES = 0.075  # for each request
_FIRST_CREDIT = 30.0
_CREDIT_LIMIT = 400.0  # in both directions, so a quiet night or a bad hour is soon forgotten
_LATE_START_MISSES = 3.0  # queueing shows real overload, so it empties the budget sooner
_FORECAST_WEIGHT = 0.3  # the forecast is cautious: about this share of feared misses come to pass


@lru_cache(maxsize=1024)
def scaled_slo(step_s: float, **stated: float) -> Slo:
    """Fills in what is not stated, for engines whose empty step takes `step_s`: at 6 ms, 0.96 s and 48 ms."""
    return Slo(**{"ttft_s": _TTFT_STEPS * step_s, "tpot_s": _TPOT_STEPS * step_s, **stated})


class ErrorBudget:
    """Counts how many more requests may miss the SLO. While some is `left`, TTFT comes before TPOT."""

    def __init__(self) -> None:
        self.left = self._credit = _FIRST_CREDIT
        self._feared = 0.0  # misses that placements are expected to cause among requests still running

    def note_start(self, *, late: bool, harm: float) -> None:
        self._feared += harm
        self._add(_ALLOWED_MISSES - _LATE_START_MISSES * late)

    def note_end(self, slo: Slo, decode_s: float, output_tokens: int, still_running: int) -> None:
        self._feared *= still_running / (still_running + 1)
        self._add(-(decode_s > 1.04 * slo.tpot_s * max(GRACE_TOKENS, output_tokens)))

    def _add(self, misses: float) -> None:
        self._credit = max(-_CREDIT_LIMIT, min(_CREDIT_LIMIT, self._credit + misses))
        self.left = max(0.0, self._credit - _FORECAST_WEIGHT * self._feared)
