"""Finds changes in the fleet by comparing one look at it with the next."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import islice
from operator import attrgetter

from dpmesh._lifecycle import EXITED
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import monitor_pb2 as pb

MAX_EVENTS = 200
MAX_NAMED_REPLICAS = 8
MAX_CAUSE_CHARS = 600
QUEUE_LOOKS = 3  # in a row, so that a queue that comes and goes does not flood the history
_MERGE_S = 5.0
_MERGE_DEPTH = 8
_what = attrgetter("kind", "model", "state", "cause", "lost")


class EventLog:
    """The latest changes in the fleet. Replicas that change alike and together share one event."""

    def __init__(self, time_s: float) -> None:
        started = pb.FleetEvent(time_s=time_s, kind=pb.FLEET_EVENT_KIND_SCHEDULER_STARTED)
        self.recent = deque([started], MAX_EVENTS)
        self._replicas: dict[str, fleet.ReplicaStatus] = {}
        self._told: dict[str, str] = {}  # the cause that an event gave for each replica's latest exit
        self._queued: set[str] = set()  # the models whose last event was a queue's forming
        self._contrary_looks: dict[str, int] = {}

    def look(
        self,
        replicas: Sequence[fleet.ReplicaStatus],
        queued: Collection[str],
        time_s: float,
        lost: Collection[str] = (),
    ) -> None:
        """`queued` names the models for which requests wait, and `lost` the replicas that have vanished."""
        earlier, self._replicas = self._replicas, {replica.info.id: replica for replica in replicas}
        for replica_id, replica in self._replicas.items():
            before = earlier.pop(replica_id, None)
            # A replica can rejoin before its supervisor does, and its old restarts are no news.
            if before and before.supervised and replica.restarts > before.restarts:
                told = self._told.pop(replica_id, None) == replica.last_error
                self._add(pb.FLEET_EVENT_KIND_RESTARTED, replica, time_s, with_cause=not told)
            if not before or replica.state != before.state:
                if exited := replica.state in EXITED:
                    self._told[replica_id] = replica.last_error
                self._add(pb.FLEET_EVENT_KIND_STATE_CHANGED, replica, time_s, with_cause=exited)
        for replica_id, replica in earlier.items():
            self._told.pop(replica_id, None)
            self._add(pb.FLEET_EVENT_KIND_LEFT, replica, time_s, lost=replica_id in lost)
        self._look_at_queues(queued, time_s)

    def _add(
        self,
        kind: pb.FleetEventKind.ValueType,
        replica: fleet.ReplicaStatus,
        time_s: float,
        *,
        with_cause: bool = False,
        lost: bool = False,
    ) -> None:
        new = pb.FleetEvent(time_s=time_s, kind=kind, model=replica.info.models[0], lost=lost)
        if kind == pb.FLEET_EVENT_KIND_STATE_CHANGED:
            new.state = replica.state
        if with_cause:
            new.cause = replica.last_error.partition("\n")[0][:MAX_CAUSE_CHARS]
            new.ordered = replica.restart_ordered
        if not (event := self._alike(new, replica.info.id)):
            self.recent.append(event := new)
        event.replicas += 1
        if len(event.replica_ids) < MAX_NAMED_REPLICAS:
            event.replica_ids.append(replica.info.id)

    def _alike(self, new: pb.FleetEvent, replica_id: str) -> pb.FleetEvent | None:
        """An event to share, which is never older than the replica's own last one."""
        for event in islice(reversed(self.recent), _MERGE_DEPTH):
            if new.time_s - event.time_s > _MERGE_S or replica_id in event.replica_ids:
                break
            if _what(event) == _what(new):
                return event
        return None

    def _look_at_queues(self, queued: Collection[str], time_s: float) -> None:
        contrary = sorted(self._queued.symmetric_difference(queued))
        self._contrary_looks = {model: self._contrary_looks.get(model, 0) + 1 for model in contrary}
        for model in contrary:
            if self._contrary_looks[model] >= QUEUE_LOOKS:
                del self._contrary_looks[model]
                self._queued ^= {model}
                kind = (
                    pb.FLEET_EVENT_KIND_QUEUE_FORMED if model in queued else pb.FLEET_EVENT_KIND_QUEUE_CLEARED
                )
                self.recent.append(pb.FleetEvent(time_s=time_s, kind=kind, model=model))
