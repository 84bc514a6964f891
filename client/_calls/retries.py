"""Decides whether a request is tried again, how soon, and when it is blamed for killing engines."""

from dataclasses import dataclass
from enum import Enum, auto

MAX_LOSSES = 5  # replicas that vanished with the request, with no output gained in between
MAX_PARDONS = 15  # of those, for replicas that turned out to be alive
MAX_FAULTS = 2  # internal errors
PATIENCE_S = 60.0  # of pauses in a row, while replicas refuse it or cannot be reached
_STRIKES_TO_ISOLATE = 2
_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.5


class Setback(Enum):
    """The ways in which an attempt can fail and still be worth another."""

    NO_ROOM = auto()  # a sound replica was full, which is time in a queue like any other
    NOT_STARTED = auto()  # refused, or the replica could not be reached
    LOST = auto()
    FAULT = auto()
    DEATH_AMONG_OTHERS = auto()  # the engine crashed or froze
    DEATH_ALONE = auto()  # with no other request, or during this one's isolation


@dataclass(slots=True)
class Retries:
    """One request's count of setbacks. A request that keeps killing engines ends up `convicted`."""

    convicted: bool = False
    _strikes: int = 0
    _losses: int = 0
    _pardons: int = 0
    _faults: int = 0
    _paused_s: float = 0.0

    @property
    def isolate(self) -> bool:
        return self._strikes >= _STRIKES_TO_ISOLATE

    @property
    def is_suspect(self) -> bool:
        return self._strikes > 0

    def progressed(self) -> None:
        """Strikes stay: a request may kill each engine only after some output."""
        self._losses, self._pardons, self._paused_s = 0, 0, 0.0

    def pardon(self) -> None:
        """Takes back a loss that the request cannot have caused, since only the network failed."""
        if self._losses and self._pardons < MAX_PARDONS:
            self._losses, self._pardons = self._losses - 1, self._pardons + 1

    def pause_after(self, setback: Setback) -> float | None:
        """How long to wait before the next attempt, or None if there is to be none."""
        if setback is Setback.NO_ROOM:
            return _FIRST_PAUSE_S
        if setback is Setback.NOT_STARTED:
            pause_s = min(max(_FIRST_PAUSE_S, self._paused_s), _LONGEST_PAUSE_S)
            self._paused_s += pause_s
            return pause_s if self._paused_s < PATIENCE_S else None
        if setback is Setback.LOST:
            self._losses += 1
        elif setback is Setback.FAULT:
            self._faults += 1
        else:
            alone = setback is Setback.DEATH_ALONE
            if self.isolate:
                self.convicted = alone
                return None
            self._strikes += _STRIKES_TO_ISOLATE if alone else 1
        spent = self._losses >= MAX_LOSSES or self._faults >= MAX_FAULTS
        return None if spent else 0.0
