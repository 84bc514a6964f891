"""Learns how long one replica's steps take, from the counters in its heartbeats."""

import math
from collections.abc import Sequence
from operator import mul

# Seconds for a step, a prompt token, a pair of prompt tokens, a decoded token and a token of its context.
# Only the proportions matter, and only until the replica has run a few steps.
_FIRST_GUESS = (5e-3, 2.5e-5, 1e-9, 2e-5, 5e-8)
_TERMS = range(len(_FIRST_GUESS))
# Variances of the logarithms, for all terms together and for each alone.
_DOUBT_SHARED, _DOUBT_OWN = 9.0, 0.5
_DRIFT_SHARED, _DRIFT_OWN = 1e-4, 1e-6  # added with each sample, so that a throttled card is noticed
_NOISE = 0.003
_SURPRISE_LIMIT = 3.0  # deviations: one pause for compiling or paging must not undo what is known
_SAMPLE_STEPS = 32
_SAMPLE_TOKENS = 16_384
_SAMPLE_HEARTBEATS = 4  # so that a large fleet, whose heartbeats each cover many steps, learns no more often
_EAGER_SAMPLES = 32  # the first ones are not pooled


class Speed:
    """One replica's five step costs, kept positive by a Kalman filter on their logarithms."""

    def __init__(self, like: "Speed | None" = None) -> None:
        self._costs: Sequence[float] = like._costs if like else _FIRST_GUESS
        self.base_s, self._token_s, self._pair_s, self._decode_s, self._context_s = self._costs
        self.samples = 0
        self._doubt = [[_DOUBT_SHARED + _DOUBT_OWN * (i == j) for j in _TERMS] for i in _TERMS]
        self._work = [0.0] * len(_TERMS)
        self._busy_s, self._heartbeats = 0.0, 0

    def prefill_s(self, start: float, end: float) -> float:
        """Returns the time to compute these positions of a prompt, without the steps' own cost."""
        return (end - start) * (self._token_s + self._pair_s * (start + end) / 2)

    def decode_s(self, sequences: int, context_tokens: float) -> float:
        """What decoding these adds to each step."""
        return self._decode_s * sequences + self._context_s * context_tokens

    def observe(
        self, busy_s: float, steps: int, tokens: int, pairs: float, decoded: float, context: float
    ) -> None:
        work = self._work
        self._busy_s += busy_s
        self._heartbeats += 1
        work[0] += steps
        work[1] += tokens
        work[2] += pairs
        work[3] += decoded
        work[4] += context
        enough = work[0] >= _SAMPLE_STEPS or work[1] >= _SAMPLE_TOKENS
        if (enough and self._heartbeats >= _SAMPLE_HEARTBEATS) or self.samples < _EAGER_SAMPLES:
            self._learn()
            self._work, self._busy_s, self._heartbeats = [0.0] * len(_TERMS), 0.0, 0

    def _learn(self) -> None:
        parts = list(map(mul, self._costs, self._work))
        expected_s = sum(parts)
        shares = [part / expected_s for part in parts]
        pull = [sum(map(mul, row, shares)) for row in self._doubt]
        variance = sum(map(mul, pull, shares)) + _NOISE
        limit = _SURPRISE_LIMIT * math.sqrt(variance)
        surprise = math.log(self._busy_s / expected_s)
        drift = _DRIFT_SHARED if abs(surprise) < limit else _NOISE
        surprise = max(-limit, min(limit, surprise)) / variance
        self._costs = [cost * math.exp(p * surprise) for cost, p in zip(self._costs, pull, strict=True)]
        self.base_s, self._token_s, self._pair_s, self._decode_s, self._context_s = self._costs
        for i, row in enumerate(self._doubt):
            gain = pull[i] / variance
            row[:] = [doubt - gain * p + drift for doubt, p in zip(row, pull, strict=True)]
            row[i] += _DRIFT_OWN if row[i] < _DOUBT_SHARED else 0
        self.samples += 1
