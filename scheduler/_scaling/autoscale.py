"""Decides how many replicas a model needs to meet its SLO: more ahead of a rise, and fewer after a calm."""

import math

from dpmesh.scheduler._scaling.headroom import Headroom
from dpmesh.scheduler._scaling.reading import LoadReading, weight
from dpmesh.v1.spec_pb2 import Scaling

GROW_AFTER_S = 3.0
_SHRINK_TO = 0.97  # of the limit; the gap keeps a steady load still
_LOWEST_FULL = 0.05
_SHORTEST_SMOOTHING_S, _LONGEST_START_S = 5.0, 150.0
# In starts of a replica, since a burst that is over before one could serve is no reason to launch it.
_SMOOTHING, _PATIENCE = 0.8, 1 / 6
_HORIZON = 1.5  # the load of a request goes on rising after it arrives
_TREND_SMOOTHINGS = 4


class _Forecast:
    """Follows a load's level, and more slowly its trend (Holt's method)."""

    def __init__(self) -> None:
        self.level = 0.0
        self.mean = 0.0  # with no trend, so it never falls below a load that has stopped falling
        self.trend = 0.0  # each second
        self._smoothing_s = 0.0

    def add(self, load: float, elapsed_s: float, smoothing_s: float) -> None:
        if smoothing_s > 2 * self._smoothing_s:  # the trend of a few seconds says nothing of minutes
            self.level, self.trend = self.mean, 0.0
        self._smoothing_s = smoothing_s
        self.mean += (load - self.mean) * weight(elapsed_s, smoothing_s)
        expected = self.level + self.trend * elapsed_s
        surprise = (load - expected) * weight(elapsed_s, smoothing_s)
        self.level = max(0, expected + surprise)
        self.trend += surprise / max(elapsed_s, _TREND_SMOOTHINGS * smoothing_s)


class Autoscaler:
    """Turns one model's load readings into a count of replicas, within its bounds."""

    def __init__(self) -> None:
        self._load, self._headroom = _Forecast(), Headroom()
        self._full = (
            1.0  # the load for each replica at which requests began to wait, which can be far below 1
        )
        self._start_s = 0.0  # how long the last new replica took
        self._asked_at: float | None = None  # for the one that is being timed
        self._late_since = self._pressed_since = math.inf
        self._needed_at: dict[int, float] = {}  # when each count was last needed
        self._last: tuple[float, int, int] | None = None  # the time, the count and the ready replicas

    def decide(self, count: int, reading: LoadReading, scaling: Scaling, now: float) -> int:
        """`count` is how many are wanted now, whether or not they are ready."""
        then, known, ready = self._last or (now, -1, -1)
        load, headroom, useless = self._load, self._headroom, reading.drained + reading.broken
        if reading.ready > ready and self._asked_at is not None:
            self._start_s = min(_LONGEST_START_S, now - self._asked_at)
        if reading.ready > ready or count - useless <= reading.ready:
            self._asked_at = None
        smoothing_s = max(_SHORTEST_SMOOTHING_S, _SMOOTHING * self._start_s)
        headroom.learn(reading, load.mean, now - then)
        load.add(headroom.offered, now - then, smoothing_s)
        self._late_since = min(self._late_since, now) if reading.late and reading.ready == ready else math.inf
        late = now - self._late_since >= _PATIENCE * self._start_s
        if reading.ready and not reading.late:
            self._full = max(self._full, min(load.level, reading.busy) / reading.ready)

        # After a step, the trend lasts for longer than the load stays ahead of its mean.
        trend = min(load.trend, (headroom.offered - load.mean) / smoothing_s)
        forecast = min(load.level, headroom.offered) + max(0, trend) * _HORIZON * self._start_s
        more = math.ceil(forecast / headroom.limit)
        if headroom.is_shedding:
            more = max(more, math.ceil(headroom.offered / headroom.limit))
        if late:
            more = max(more, reading.ready + max(1, math.ceil(reading.queued)))
        # Growth is measured from the ready replicas, so that it does not run away while others load.
        more = min(more, 2 * reading.ready) + useless

        # A replica that is needed now is kept for the whole delay, unless the load is on its way down.
        fall = min(0, load.trend) * min(scaling.scale_down_after_s, 3 * self._start_s)
        limit = _SHRINK_TO * min(headroom.limit, self._full)
        needed = max(1, math.ceil((load.level + fall) / limit)) if reading.active else 0
        fresh = count != known or reading.loading or late
        self._needed_at[count if fresh else min(needed, count)] = now
        self._needed_at = {
            each: at for each, at in self._needed_at.items() if now - at <= scaling.scale_down_after_s
        }
        least = math.ceil(max(load.mean, headroom.offered, forecast) / limit) if reading.active else 0
        wanted = min(count, max(least, *self._needed_at))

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
        if self._asked_at is None and reading.ready < wanted - useless and (wanted > count or count != known):
            self._asked_at = now
        self._last = now, wanted, reading.ready
        return wanted
