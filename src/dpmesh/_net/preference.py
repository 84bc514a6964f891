"""Chooses among a scheduler and its standbys. It has no network and no clock."""

import math
from collections.abc import Sequence

LEAVE_AFTER_S = 0.3  # of not answering, in which a connection that was merely reset comes back
RETURN_AFTER_S = 10.0  # of answering without a break, so that one that flaps does not get the fleet


class Preference:
    """Prefers the earliest address that answers. Every part applies the same rule, so none is elected."""

    def __init__(self, count: int) -> None:
        self.chosen = 0
        self._answering_since = [math.inf] * count
        self._silent_since = math.inf  # of the chosen one

    def choose(self, answering: Sequence[bool], now: float) -> int:
        pairs = zip(self._answering_since, answering, strict=True)
        self._answering_since = [min(since, now) if answers else math.inf for since, answers in pairs]
        self._silent_since = math.inf if answering[self.chosen] else min(self._silent_since, now)
        needed_s = 0 if now - self._silent_since >= LEAVE_AFTER_S else RETURN_AFTER_S
        rivals = self._answering_since if not needed_s else self._answering_since[: self.chosen]
        best = next((index for index, since in enumerate(rivals) if now - since >= needed_s), self.chosen)
        if best != self.chosen:
            self.chosen, self._silent_since = best, math.inf
        return self.chosen
