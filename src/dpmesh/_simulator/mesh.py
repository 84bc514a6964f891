"""Joins the production scheduler's core to sim engines, by messages that take time."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import accumulate

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._lifecycle import READY
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._slo import Slo
from dpmesh.replica._serving.pace import IDLE_INTERVAL_S, LAG_S, NextHeartbeat
from dpmesh.scheduler._core import Core
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import Assignment, AssignRequest, HeartbeatRequest

HOP_S = 0.001  # each message between client, scheduler and replica
_MODEL = "model"


class SimMesh:
    """Plays the clients and the scheduler's service, around a real core."""

    def __init__(
        self,
        clock: Clock,
        engines: Sequence[ClockedEngine],
        slo: Slo | None = None,
        policy: str = SchedulerSettings.policy,
    ) -> None:
        self.clock = clock
        self.core = Core(SchedulerSettings(policy))
        self.core.datastore.set_slos({_MODEL: asdict(slo)} if slo else {})
        self._requests: dict[int, SimRequest] = {}
        self._alarm_at = NEVER
        self._replicas: dict[str, SimReplica] = {}
        self._ticking = False  # only while there is work, so that a quiet spell costs nothing
        for engine in engines:
            self.join(engine)

    @property
    def heartbeat_interval_s(self) -> float:
        return self.core.datastore.heartbeat_interval_s

    def join(self, engine: ClockedEngine) -> None:
        name = str(len(self._replicas))
        self._replicas[name] = SimReplica(self, name, engine)

    def arrive(self, request: SimRequest) -> None:
        self._requests[request.id] = request
        self.clock.after(HOP_S, self._ask, request)
        if not self._ticking:
            self._keep_alive()

    def hear(self, replica_id: str, heartbeat: HeartbeatRequest) -> None:
        self._deliver(self.core.heartbeat(replica_id, heartbeat, self.clock.now))

    def request_for(self, request: SimRequest) -> AssignRequest:
        """Describes the request to the scheduler, and tells it nothing of the output."""
        demand = Demand(
            prompt_tokens=request.prompt_tokens,
            prefix_hashes=[key for key, _ in request.pieces],
            prefix_ends=accumulate(tokens for _, tokens in request.pieces),
        )
        return AssignRequest(id=request.id, model=_MODEL, demand=demand)

    def _ask(self, request: SimRequest) -> None:
        self._deliver(self.core.request(self.request_for(request), self.clock.now))

    def _deliver(self, assignments: Iterable[Assignment]) -> None:
        for assignment in assignments:
            request = self._requests.pop(assignment.id)
            if assignment.HasField("lease"):
                request.lease = assignment.lease
                self.clock.after(2 * HOP_S, self._replicas[assignment.lease.replica_id].admit, request)
            else:
                request.refused_at = self.clock.now + HOP_S
        if (wake_at := self.core.wake_at) < self._alarm_at:
            self._alarm_at = wake_at
            self.clock.after(max(0, wake_at - self.clock.now), self._wake, wake_at)

    def _wake(self, set_for: float) -> None:
        if set_for == self._alarm_at:
            self._alarm_at = NEVER
            self._deliver(self.core.wake(max(set_for, self.clock.now)))

    def _each_second(self) -> None:
        self._deliver(self.core.tick(self.clock.now))
        self._ticking = False
        if self._requests or any(replica.busy for replica in self._replicas.values()):
            self._keep_alive()

    def _keep_alive(self) -> None:
        self._ticking = True
        for replica in self._replicas.values():
            replica.keep_alive()
        self.clock.after(IDLE_INTERVAL_S, self._each_second)


class SimReplica:
    """A replica that reports as a real one does: on a change, and no sooner than its interval allows."""

    def __init__(self, mesh: SimMesh, replica_id: str, engine: ClockedEngine) -> None:
        self._mesh, self._clock, self._id, self._engine = mesh, mesh.clock, replica_id, engine
        self._hardware = engine.batcher.hardware
        capacity = self._hardware.capacity(self._hardware.kv_tokens)
        self._next = NextHeartbeat()
        self._next.draft.info.CopyFrom(ReplicaInfo(id=replica_id, models=[_MODEL], capacity=capacity))
        self._sequence = 0
        self._quiet_until = 0.0
        self._due = False
        engine.on_step = self._stepped
        self._send()

    @property
    def busy(self) -> bool:
        return bool(self._engine.batcher)

    def admit(self, request: SimRequest) -> None:
        self._engine.submit(request)
        self._next.draft.acknowledged.append(request.id)
        self._next.report_steps(1)

    def keep_alive(self) -> None:
        if self._clock.now > self._quiet_until + IDLE_INTERVAL_S:
            self._changed()

    def _stepped(self, begun: Sequence[SimRequest], ended: Sequence[SimRequest]) -> None:
        for request in begun:
            self._next.draft.first_tokens.add(
                lease_id=request.id, prompt_tokens=request.prompt_tokens, cached_tokens=request.cached_tokens
            )
        for request in ended:
            self._next.draft.ended.append(request.id)
            self._next.draft.output_tokens.append(request.max_tokens)
        if self._next.step_is_news(self._clock.now) or begun or ended:
            self._changed()

    def _changed(self) -> None:
        if not self._due:
            self._due, early_s = True, self._quiet_until - self._clock.now
            self._clock.after(early_s if early_s > 0 else LAG_S, self._send)

    def _send(self) -> None:
        load = self._engine.batcher.load()
        heartbeat = self._next.finish(READY, load, self._hardware.max_num_seqs, self._clock.now)
        heartbeat.sequence = self._sequence = self._sequence + 1
        self._due, self._quiet_until = False, self._clock.now + self._mesh.heartbeat_interval_s
        self._clock.after(HOP_S, self._mesh.hear, self._id, heartbeat)
