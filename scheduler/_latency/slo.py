"""The latency that the policy defends for one model, and how well that has gone lately.

It is counted in empty steps of the model's faster replicas, so it suits any hardware. Where an empty step
takes 6 ms, it is 1 s plus three cold prefills to the first token, and then 48 ms a token.
"""

from dpmesh.scheduler._latency.speed import Speed

FIRST_TOKEN_STEPS = 160
FIRST_TOKEN_PREFILLS = 3
TOKEN_STEPS = 8  # so pacing gives at most an eighth of a replica's time to the fixed cost of steps
GRACE_TOKENS = 20  # a shorter output is allowed the time of one this long

_ALLOWED_MISSES = 0.075  # for each request
_FIRST_CREDIT = 30.0
_CREDIT_LIMIT = 400.0  # in both directions, so a quiet night or a bad hour is soon forgotten
_LATE_START_MISSES = 3.0  # queueing shows real overload, so it empties the budget sooner
_FORECAST_WEIGHT = 0.3  # the forecast is cautious: about this share of feared misses come to pass


class Target:
    def __init__(self, speed: Speed) -> None:
        self.speed = speed
        self._credit = _FIRST_CREDIT
        self._feared = 0.0  # misses that placements are expected to cause among requests still running

    @property
    def first_token_s(self) -> float:
        """For a prompt of no length."""
        return FIRST_TOKEN_STEPS * self.speed.base_s

    @property
    def token_s(self) -> float:
        return TOKEN_STEPS * self.speed.base_s

    @property
    def spare_misses(self) -> float:
        """While there are any, a prompt first token counts for more than a few slow outputs."""
        return max(0.0, self._credit - _FORECAST_WEIGHT * self._feared)

    def note_start(self, *, late: bool, harm: float) -> None:
        self._add(_ALLOWED_MISSES - _LATE_START_MISSES * late)
        self._feared += harm

    def note_end(self, decode_s: float, output_tokens: int, still_running: int) -> None:
        if decode_s > 1.04 * self.token_s * max(GRACE_TOKENS, output_tokens):
            self._add(-1)
        self._feared *= still_running / (still_running + 1)

    def _add(self, misses: float) -> None:
        self._credit = max(-_CREDIT_LIMIT, min(_CREDIT_LIMIT, self._credit + misses))
