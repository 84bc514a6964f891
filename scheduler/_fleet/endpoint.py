"""One replica as the scheduler sees it: who it is, what state it is in, and what it has been given."""

from collections.abc import Sequence

from dpmesh._lifecycle import AWAITED, LOADING, OUT_OF_TOUCH, READY, UNREACHABLE
from dpmesh.scheduler._fleet.slots import AdapterSlots
from dpmesh.scheduler._latency.load import Heard, ReplicaLoad
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._request import LeasedRequest, StreamNeeds
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.scheduler_pb2 import Assignment, HeartbeatRequest

UNREACHABLE_LIMIT_S = 30.0  # for which requests wait for a replica that cannot be dialled


class Endpoint:
    """One start of one replica. A replica that restarts gets a new endpoint."""

    def __init__(self, info: ReplicaInfo) -> None:
        self.state = LOADING
        self.sequence, self.heard_at = 0, 0.0  # of its last heartbeat
        self._state_at = 0.0  # when a heartbeat first gave its state
        self.last_turn = 0  # which assignment it got last; the oldest wins a tie
        self.other_ranks: Sequence[Endpoint] = ()  # of its expert-parallel group
        self.load = ReplicaLoad()
        self.predictor: LatencyPredictor | None = None  # its pool builds one when it is needed
        self.adapters: AdapterSlots | None = None
        self.failed_pulls, self.gives_from = 0, 0.0  # in a row, and when its KV may next be asked for
        self.describe(info)

    def describe(self, info: ReplicaInfo) -> None:
        self.info, self.id, self.model = info, info.id, info.models[0]
        self.names = dict.fromkeys(info.models)  # the model's own, its aliases and its adapters
        self.load.resize(info.capacity)
        if info.adapters or self.adapters:
            self.adapters = AdapterSlots(info.adapters, info.capacity.max_loras, self.adapters)
        # Replicas can pull each other's KV if this is the same, and not None.
        capacity = info.capacity
        self.kv_kind = (
            (capacity.kv_format, info.weights, info.weight_version) if capacity.kv_address else None
        )
        lease = Lease(replica_id=info.id, incarnation=info.incarnation, address=info.address)
        self.blank_assignment = Assignment(lease=lease)

    @property
    def ready(self) -> bool:
        return self.state == READY

    @property
    def awaited(self) -> bool:
        """Whether its model's requests may queue for it. A route that stays broken is a fault to report."""
        if self.state == UNREACHABLE:
            return self.heard_at - self._state_at < UNREACHABLE_LIMIT_S
        return self.state in AWAITED

    @property
    def out_of_touch(self) -> bool:
        """Whether it may be serving, for all that this scheduler can tell."""
        return self.state in OUT_OF_TOUCH and self.awaited and self.info.HasField("capacity")

    @property
    def stream_needs(self) -> StreamNeeds:
        return StreamNeeds(self.info.weights, self.info.capacity.continuation, self.load.max_model_len)

    def can_continue(self, needs: StreamNeeds) -> bool:
        is_able = self.info.weights == needs.weights and self.info.capacity.continuation >= needs.continuation
        return is_able and self.load.max_model_len >= needs.max_model_len

    def lease(self, leased: LeasedRequest, now: float) -> None:
        if self.predictor and self.predictor.sequences:
            self.load.coasted_s += max(0.0, now - self.predictor.free_at)
            self.predictor.add(leased)
        else:
            self.predictor = None
            if not self.load.sequences:
                self.load.begin_step(leased.tokens, now)
        self.load.lease(leased)
        if self.adapters:
            self.adapters.take(leased.request.model)

    def hear(self, heartbeat: HeartbeatRequest, now: float) -> Heard:
        heard = self.load.hear(heartbeat, now, learn=self.ready)
        if self.state != heartbeat.state:
            self._state_at = now
        self.state, self.sequence, self.heard_at = heartbeat.state, heartbeat.sequence, now
        self.predictor = None
        return heard
