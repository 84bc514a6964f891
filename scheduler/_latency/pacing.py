"""Holds each replica's mean step within the TPOT, while overload makes the forecast of harm unreliable.

Streams that are already lost count as no harm. Without pacing, a replica whose streams were all lost would
therefore take prompts freely, and lose every new stream too. Outputs of one length fall into that at once.
"""

from dpmesh._slo import GRACE_TOKENS
from dpmesh.v1.fleet_pb2 import Load

_PACE = 0.93  # of the TPOT
_ALLOWED_LAG_TOKENS = 4
_LASTS_TTFTS = 30  # after the last sign of overload
_COLLAPSE_SHARE, _COLLAPSE_REQUESTS = 0.5, 64  # so many of the latest requests have missed their TPOT


class Pacing:
    """Says whether one model's replicas are being paced."""

    def __init__(self) -> None:
        self.active = False
        self._until = self._slow_share = 0.0

    def begin(self, now: float, ttft_s: float) -> None:
        self.active, self._until = True, now + _LASTS_TTFTS * ttft_s

    def note_end(self, now: float, ttft_s: float, *, slow: bool) -> None:
        self._slow_share += (slow - self._slow_share) / _COLLAPSE_REQUESTS
        if self._slow_share > _COLLAPSE_SHARE:
            self.begin(now, ttft_s)

    def review(self, now: float) -> None:
        self.active = now < self._until


class Lag:
    """How far one replica's steps have lately fallen behind the pace: a leaky bucket of seconds."""

    def __init__(self) -> None:
        self._lag_s = self._busy_s = 0.0
        self._steps = 0

    def room_s(self, load: Load, step_limit_s: float) -> float:
        """Takes in the steps since the last call, and returns the prefill that may yet be added."""
        gained_s = (load.steps - self._steps) * _PACE * step_limit_s - (load.busy_s - self._busy_s)
        self._lag_s = min(max(0.0, self._lag_s - gained_s), GRACE_TOKENS * step_limit_s)
        self._steps, self._busy_s = load.steps, load.busy_s
        return _ALLOWED_LAG_TOKENS * step_limit_s - self._lag_s
