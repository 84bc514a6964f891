"""Works out each replica's rates and the fleet's recent history, from the counters in heartbeats."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dpmesh.v1 import monitor_pb2 as pb
from dpmesh.v1.fleet_pb2 import ReplicaStatus

MAX_SAMPLES = 300
WINDOW_LOOKS = 5
_CACHE_MEMORY = 0.97  # for each look that finds prompts


class _Interval(NamedTuple):
    """What the fleet did between two looks."""

    seconds: float
    served: int
    decoded: int
    prefilled: int
    cached: int


@dataclass(slots=True)
class _Track:
    """One replica's counters at the last look, and its recent output and cache hits."""

    incarnation: int
    counters: tuple[int, int, int, int]  # as in _Interval
    decoded: deque[int] = field(default_factory=lambda: deque(maxlen=WINDOW_LOOKS))
    prompt_tokens: float = 0.0
    cached_tokens: float = 0.0


class Activity:
    """The rates that `dpctl top` and the dashboard show, each averaged over the last few looks."""

    def __init__(self, now: float) -> None:
        self.samples = deque[pb.FleetSample](maxlen=MAX_SAMPLES)
        self._looked_at = now
        self._tracks: dict[str, _Track] = {}
        self._intervals = deque[_Interval](maxlen=WINDOW_LOOKS)
        self._first_tokens_s = deque[Sequence[float]](maxlen=WINDOW_LOOKS)
        self._window_s = 1.0

    def look(
        self, replicas: Sequence[ReplicaStatus], first_tokens_s: Sequence[float], now: float
    ) -> pb.FleetSample:
        """Returns the new sample, for the caller to add its time and the queue's length."""
        earlier, self._tracks = self._tracks, {}
        rises, running = [(0, 0, 0, 0)], 0
        for replica in replicas:
            info, load = replica.info, replica.load
            running += load.running
            counters = (load.served, load.decoded_tokens, load.prefilled_tokens, load.cached_tokens)
            track = earlier.get(info.id)
            if not track or track.incarnation != info.incarnation:
                track = _Track(info.incarnation, counters)  # its counters may be days old
            self._tracks[info.id] = track
            served, decoded, prefilled, cached = (
                max(0, new - old) for new, old in zip(counters, track.counters, strict=True)
            )
            rises.append((served, decoded, prefilled, cached))
            track.counters = counters
            track.decoded.append(decoded)
            if prefilled or cached:
                track.prompt_tokens = _CACHE_MEMORY * track.prompt_tokens + prefilled + cached
                track.cached_tokens = _CACHE_MEMORY * track.cached_tokens + cached
        self._intervals.append(_Interval(now - self._looked_at, *map(sum, zip(*rises, strict=True))))
        self._first_tokens_s.append(first_tokens_s)
        self._looked_at = now
        self.samples.append(self._sample(running))
        return self.samples[-1]

    def _sample(self, running: int) -> pb.FleetSample:
        window = _Interval(*map(sum, zip(*self._intervals, strict=True)))
        seconds = self._window_s = max(window.seconds, 1e-3)
        sample = pb.FleetSample(
            requests_per_s=window.served / seconds,
            output_tokens_per_s=window.decoded / seconds,
            prefilled_tokens_per_s=window.prefilled / seconds,
            cached_tokens_per_s=window.cached / seconds,
            running=running,
        )
        if waits := sorted(wait for look in self._first_tokens_s for wait in look):
            sample.first_token_p50_s = waits[len(waits) // 2]
            sample.first_token_p95_s = waits[len(waits) * 95 // 100]
        return sample

    def of(self, replica: ReplicaStatus) -> pb.ReplicaActivity:
        activity = pb.ReplicaActivity(status=replica)
        if (track := self._tracks.get(replica.info.id)) and track.incarnation == replica.info.incarnation:
            activity.output_tokens_per_s = sum(track.decoded) / self._window_s
            if track.prompt_tokens:
                activity.cache_hit_percent = 100 * track.cached_tokens / track.prompt_tokens
        return activity
