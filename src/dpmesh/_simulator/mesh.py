"""Joins the production scheduler's core to sim engines, by messages that take time."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import accumulate, count

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._lifecycle import READY
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._slo import Slo
from dpmesh.replica._serving.holdings import HoldingReports
from dpmesh.replica._serving.moves import CHECKPOINT_INTERVAL_S
from dpmesh.replica._serving.pace import IDLE_INTERVAL_S, LAG_S, NextHeartbeat
from dpmesh.scheduler._core import Core
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNSPECIFIED, ReplicaInfo, Role
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER, Demand, Move
from dpmesh.v1.scheduler_pb2 import Assignment, AssignRequest, HeartbeatRequest

HOP_S = 0.001  # each message between client, scheduler and replica
_MODEL = "model"
_UNDESCRIBED = Demand()  # the scheduler has the hashes of its own leases
REPLAY_TOKEN_S = 10e-6  # for a replica's front end to go over one token of a moved stream again


class SimMesh:
    """Plays the clients and the scheduler's service, around a real core."""

    def __init__(
        self,
        clock: Clock,
        engines: Sequence[ClockedEngine],
        slo: Slo | None = None,
        policy: str = SchedulerSettings.policy,
        *,
        rebalance: bool = True,
        prefillers: int = 0,
    ) -> None:
        self.clock = clock
        self.core = Core(SchedulerSettings(policy, no_rebalance=not rebalance))
        self.core.datastore.set_slos({_MODEL: asdict(slo)} if slo else {})
        self._requests: dict[int, SimRequest] = {}
        self._move_ids = count(1 << 40)
        self._alarm_at = NEVER
        self._replicas: dict[str, SimReplica] = {}
        self._ticking = False  # only while there is work, so that a quiet spell costs nothing
        for number, engine in enumerate(engines):
            self.join(
                engine,
                (ROLE_PREFILL if number < prefillers else ROLE_DECODE) if prefillers else ROLE_UNSPECIFIED,
            )

    @property
    def heartbeat_interval_s(self) -> float:
        return self.core.datastore.heartbeat_interval_s

    def join(self, engine: ClockedEngine, role: Role.ValueType = ROLE_UNSPECIFIED) -> None:
        name = str(len(self._replicas))
        self._replicas[name] = SimReplica(self, name, engine, role)

    def engine(self, replica_id: str) -> ClockedEngine:
        return self._replicas[replica_id].engine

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
        return AssignRequest(id=request.id, model=_MODEL, demand=demand, can_move=True)

    def _ask(self, request: SimRequest) -> None:
        self._deliver(self.core.request(self.request_for(request), self.clock.now))

    def move(self, move: Move) -> None:
        """The advice has reached the client, which asks for room while the request runs on."""
        source = self._replicas[move.replica_id]
        if not (request := source.running.get(move.lease_id)):
            return
        ask, done = self.request_for(request), source.generated(request)
        ask.MergeFrom(AssignRequest(id=next(self._move_ids), move=move, output_tokens=done))
        ask.demand.prompt_tokens += done
        ask.waited_s = self.clock.now - request.arrived_at
        (assignment,) = self.core.request(ask, self.clock.now)
        if assignment.HasField("lease"):
            source.cancel(request)
            request.lease, request.moves = assignment.lease, request.moves + 1
            target = self._replicas[assignment.lease.replica_id]
            self.clock.after(2 * HOP_S + REPLAY_TOKEN_S * done, target.admit, request)
        elif move.reason == MOVE_REASON_HAND_OVER:
            self.clock.after(CHECKPOINT_INTERVAL_S, self.move, move)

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
        for move in self.core.rebalance(self.clock.now):
            self.clock.after(3 * HOP_S, self.move, move)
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

    def __init__(
        self, mesh: SimMesh, replica_id: str, engine: ClockedEngine, role: Role.ValueType = ROLE_UNSPECIFIED
    ) -> None:
        self._mesh, self._clock, self._id, self.engine = mesh, mesh.clock, replica_id, engine
        self._hardware = engine.batcher.hardware
        capacity = self._hardware.capacity(self._hardware.kv_tokens)
        self._next = NextHeartbeat()
        self._next.draft.info.CopyFrom(
            ReplicaInfo(id=replica_id, models=[_MODEL], capacity=capacity, role=role)
        )
        self._holdings = HoldingReports()
        self._holdings.begin_stream()
        self._sequence = 0
        self._quiet_until = 0.0
        self._due = False
        self.running: dict[int, SimRequest] = {}  # by lease id
        self._earlier_tokens: dict[SimRequest, int] = {}  # of the requests that were moved here
        self._unannounced: set[SimRequest] = set()  # those that have yet to get a token here
        engine.on_step, engine.on_resume = self._stepped, self._resumed
        self._send()

    @property
    def busy(self) -> bool:
        return bool(self.running)

    def admit(self, request: SimRequest, demand: Demand = _UNDESCRIBED) -> None:
        request.holding_id = self._holdings.expect(request.lease_id, demand)
        plan = request.lease.fetch if request.lease and request.lease.HasField("fetch") else None
        self.engine.submit(request, plan, self._mesh.engine(plan.peer_id) if plan and plan.peer_id else None)
        self.running[request.lease_id] = request
        if request.generated:
            self._earlier_tokens[request] = request.generated
            self._unannounced.add(request)
        self._next.draft.acknowledged.append(request.lease_id)
        self._next.report_steps(1)

    def generated(self, request: SimRequest) -> int:
        return self.engine.batcher.generated(request)

    def cancel(self, request: SimRequest) -> None:
        self.engine.withdraw(request)
        self._end(request, request.generated)
        self._changed()

    def _end(self, request: SimRequest, generated: int) -> None:
        del self.running[request.lease_id]
        self._holdings.close(request.lease_id)
        self._next.draft.ended.append(request.lease_id)
        self._next.draft.output_tokens.append(generated - self._earlier_tokens.pop(request, 0))

    def _resumed(self, request: SimRequest) -> None:
        if request in self._unannounced:
            self._unannounced.remove(request)
            tokens = request.prompt_tokens + request.generated
            self._next.first_token(request.lease_id, tokens, request.found_tokens, request.fetched)
            self._changed()

    def keep_alive(self) -> None:
        if self._clock.now > self._quiet_until + IDLE_INTERVAL_S:
            self._changed()

    def _stepped(self, begun: Sequence[SimRequest], ended: Sequence[SimRequest]) -> None:
        for request in begun:
            self._next.first_token(
                request.id, request.prompt_tokens, request.cached_tokens or 0, request.fetched
            )
            if request.lease and request.lease.hand_over:
                move = Move(reason=MOVE_REASON_HAND_OVER, lease_id=request.id, replica_id=self._id)
                self._clock.after(3 * HOP_S, self._mesh.move, move)
        for request in ended:
            self._end(request, request.max_tokens)
        if self._next.step_is_news(self._clock.now) or begun or ended:
            self._changed()

    def _changed(self) -> None:
        if not self._due:
            self._due, early_s = True, self._quiet_until - self._clock.now
            self._clock.after(early_s if early_s > 0 else LAG_S, self._send)

    def _send(self) -> None:
        load = self.engine.batcher.load()
        self._holdings.write(self.engine.batcher.holdings.take_changes(), self._next.draft)
        heartbeat = self._next.finish(READY, load, self._hardware.max_num_seqs, self._clock.now)
        heartbeat.sequence = self._sequence = self._sequence + 1
        self._due, self._quiet_until = False, self._clock.now + self._mesh.heartbeat_interval_s
        self._clock.after(HOP_S, self._mesh.hear, self._id, heartbeat)
