"""Decides when a replica under --sleep-after goes to sleep by itself."""

import time

from dpmesh.replica._control.turn import GpuTurn
from dpmesh.replica._serving.admission import Admission

LOOK_INTERVAL_S = 0.1
LONGEST_TURN_S = 30.0  # for which a busy replica keeps a GPU that another model waits for
_BRIEF_IDLE_S = 0.5  # longer than a request takes to arrive, once a replica has woken for it


class Dozing:
    """Watches for idleness. A replica that `is_due` stays so until `wake`."""

    def __init__(self, admission: Admission, after_s: float | None, turn: GpuTurn) -> None:
        self.turn = turn
        self.is_on = after_s is not None
        self._admission, self._after_s = admission, after_s
        self._is_due = False
        self._woke_at = self._busy_at = time.monotonic()
        self._served = 0

    def wake(self) -> None:
        self._is_due = False
        self._woke_at = self._busy_at = time.monotonic()

    def is_due(self) -> bool:
        if self._after_s is not None and not self._is_due:
            now, served = time.monotonic(), self._admission.served
            if served != self._served or not self._admission.empty.is_set():
                self._served, self._busy_at = served, now
            has_had_turn = now - self._busy_at >= _BRIEF_IDLE_S or now - self._woke_at >= LONGEST_TURN_S
            self._is_due = now - self._busy_at >= self._after_s or (has_had_turn and self.turn.is_wanted)
        return self._is_due
