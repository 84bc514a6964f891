"""Measures the longest wait between two tokens of each simulated stream, at no cost for each token."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Stalls:
    """One stream's longest stall so far."""

    longest_s: float = 0.0
    token_at: float = 0.0  # of the token that began its run of steps, or between runs of its latest one


class LongSteps:
    """An engine's steps that no later one has outlasted, from which the longest since any time follows."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self._durations_s: list[float] = []

    def add(self, duration_s: float, now: float) -> None:
        durations_s = self._durations_s
        while durations_s and durations_s[-1] <= duration_s:
            durations_s.pop()
            self._ends.pop()
        durations_s.append(duration_s)
        self._ends.append(now)

    def end_run(self, stalls: Stalls) -> None:
        """The stream has had a token from each step since its run began, and gets no more for now."""
        if (first := bisect_right(self._ends, stalls.token_at)) < len(self._ends):
            stalls.longest_s = max(stalls.longest_s, self._durations_s[first])
            stalls.token_at = self._ends[-1]
