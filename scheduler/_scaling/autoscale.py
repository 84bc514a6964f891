"""Decides how many replicas a model needs: more after seconds of pressure, and fewer after a long calm."""

import math
from dataclasses import dataclass

from dpmesh.v1.spec_pb2 import Scaling

GROW_ABOVE = 0.8  # mean utilization
SHRINK_TO = 0.6  # the most that the remaining replicas may be left with; the gap keeps a steady load still
DELAY_LIMIT_S = 1.0
GROW_AFTER_S = 3.0
_SMOOTHING_S = 5.0
_LOWEST_FULL = 0.05


@dataclass(frozen=True)
class LoadReading:
    """One model's load at one moment, counted in whole replicas or expert-parallel groups."""

    ready: int = 0
    busy: float = 0.0  # the sum of their utilizations, each from 0 to 1
    queued: float = 0.0  # how many replicas the waiting requests would fill
    delay_s: float = 0.0  # the longest wait at the front of the queue
    active: bool = False  # a request is open, or has ended since the last reading
    loading: bool = False  # a replica is on its way
    drained: int = 0  # by an operator
    broken: int = 0  # failed, or in a crash loop


class Autoscaler:
    """Turns one model's load readings into a count of replicas, within its bounds."""

    def __init__(self) -> None:
        self._busy = 0.0
        self._full = 1.0  # the utilization at which requests began to wait, which can be well short of 1
        self._needed_at: dict[int, float] = {}  # when each count was last needed
        self._pressed_since = math.inf
        self._last: tuple[float, int, int] | None = None  # the time, the count and the ready replicas

    def decide(self, count: int, reading: LoadReading, scaling: Scaling, now: float) -> int:
        """`count` is how many are wanted now, whether or not they are ready."""
        then, known, ready = self._last or (now, -1, -1)
        self._busy += (reading.busy - self._busy) * (1 - math.exp((then - now) / _SMOOTHING_S))
        late = reading.delay_s > DELAY_LIMIT_S
        if reading.ready and not late:
            self._full = max(self._full, min(self._busy, reading.busy) / reading.ready)

        needed = max(1, math.ceil(self._busy / (SHRINK_TO * self._full))) if reading.active else 0
        fresh = count != known or reading.loading or late
        self._needed_at[count if fresh else min(needed, count)] = now
        self._needed_at = {
            each: at for each, at in self._needed_at.items() if now - at <= scaling.scale_down_after_s
        }
        wanted = min(count, max(self._needed_at))

        # Growth is measured from the ready replicas, so that it does not run away while others load.
        more = math.ceil(min(self._busy, reading.busy) / GROW_ABOVE)
        if late:
            more = max(more, reading.ready + min(reading.ready, max(1, math.ceil(reading.queued))))
        more += reading.drained + reading.broken
        pressed = more > count and 0 < reading.ready == ready
        self._pressed_since = min(self._pressed_since, now) if pressed else math.inf
        if now - self._pressed_since >= GROW_AFTER_S:
            wanted = more
            if late:
                self._full = max(_LOWEST_FULL, reading.busy / reading.ready)

        # Requests are refused while all are broken, so no load shows. One more is tried, in another place.
        if 0 < count == reading.broken <= max(1, scaling.min_replicas) and wanted:
            wanted = count + 1

        wanted = min(max(wanted, int(reading.active), scaling.min_replicas), scaling.max_replicas)
        if wanted > count:
            self._needed_at[wanted] = now
        self._last = now, wanted, reading.ready
        return wanted
