"""Remembers the replicas that vanished without being stopped. Otherwise what is left would look healthy."""

from collections.abc import Mapping, Sequence

from dpmesh._lifecycle import EXITED, IN_DRAIN, WARMING
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.v1.fleet_pb2 import ReplicaInfo, ReplicaStatus

REMEMBERED_FOR_S = 600.0
MAX_LOSSES = 4096


class Losses:
    """A loss ends when the replica returns, when a new one of its model joins, or in time."""

    def __init__(self) -> None:
        # An endpoint that has left still holds its last heartbeat, which no look may have seen.
        self._known: dict[str, tuple[ReplicaStatus, Endpoint | None]] = {}
        self._lost: dict[str, tuple[float, ReplicaInfo]] = {}  # each with its time, the oldest first

    @property
    def lost(self) -> list[ReplicaInfo]:
        return [info for _, info in self._lost.values()]

    def look(self, replicas: Sequence[ReplicaStatus], endpoints: Mapping[str, Endpoint], now: float) -> None:
        earlier, self._known, joined = self._known, {}, []
        for replica in replicas:
            key = replica.info.id
            before, endpoint = earlier.pop(key, (None, None))
            self._known[key] = replica, endpoints.get(key, endpoint)
            if not before and not self._lost.pop(key, None):
                joined.append(replica.info.models[0])
        for key, (replica, endpoint) in earlier.items():
            expected = replica.state in IN_DRAIN or (replica.supervised and replica.state in EXITED)
            if endpoint and endpoint.state not in IN_DRAIN | WARMING and not expected:
                self._lost[key] = now, endpoint.info
        for model in joined:
            self._lost.pop(next((k for k, (_, i) in self._lost.items() if i.models[0] == model), ""), None)
        kept = [(key, loss) for key, loss in self._lost.items() if now - loss[0] < REMEMBERED_FOR_S]
        self._lost = dict(kept[-MAX_LOSSES:])
