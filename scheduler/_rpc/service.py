"""Turns gRPC calls into the core's events, and its assignments into replies."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from opentelemetry import trace

from dpmesh import _errors, _telemetry
from dpmesh._errors import MeshError, invalid
from dpmesh._lifecycle import IN_DRAIN, UNRESPONSIVE
from dpmesh._net.gate import Gate, text_metadata, too_many_requests
from dpmesh._net.outbox import Outbox, PacedOutbox
from dpmesh._net.transport import Context
from dpmesh._requests import new_id
from dpmesh._tasks import background, wait_up_to
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._monitoring.status import model_statuses, replica_statuses
from dpmesh.scheduler._rpc.hearing import once_rejoined
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import scheduler_pb2 as pb
from dpmesh.v1.explain_pb2 import ExplainRequest, Explanation
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2 import ApiKey, SupervisorReport

_log = logging.getLogger(__name__)
_ASSIGN = "dpmesh.v1.Scheduler/Assign"
_WATCH_INTERVAL_S, _LONGEST_WATCH_INTERVAL_S = 0.1, 1.0
_WATCH_SHARE = 0.02  # of the time, for each watcher; listing 1,024 replicas takes about 10 ms
_UNREAD_LIMIT_BYTES = 64 << 20  # a million assignments
# Of the event loop. Without heartbeats in between, a long frame would find every replica full.
_REQUESTS_PER_TURN = 64
_DRAIN_CONFIRM_LIMIT_S = 5.0


@dataclass(eq=False)
class _Caller:
    """One Assign or AssignStream call, with the requests that it is waiting on, and their spans if any."""

    key: ApiKey | None
    outbox: PacedOutbox[pb.AssignmentFrame] = field(default_factory=lambda: PacedOutbox(pb.AssignmentFrame))
    waiting: dict[int, trace.Span | None] = field(default_factory=dict)


@dataclass(eq=False)
class _ReplicaStream:
    """One Heartbeat call, with the numbers of the last order sent and the last one obeyed."""

    commands: Outbox[pb.ReplicaCommand] = field(default_factory=lambda: Outbox(pb.ReplicaCommand))
    ordered: int = 0
    obeyed: int = 0

    def order(self, command: pb.ReplicaCommand) -> int:
        command.number = self.ordered = self.ordered + 1
        self.commands.frame().MergeFrom(command)
        return self.ordered


class SchedulerService:
    """The `dpmesh.v1.Scheduler` service, through which every lease and heartbeat passes."""

    def __init__(self, core: Core, tracer: trace.Tracer, gate: Gate) -> None:
        self._gate = gate
        self._core = core
        self._tracer = None if type(tracer) is trace.NoOpTracer else tracer
        self._queued = Counter[bytes]()  # requests, by the digest of their key
        self._callers: dict[int, _Caller] = {}  # by the id of each request in the queue
        self._streams: dict[str, _ReplicaStream] = {}  # by replica id
        self._stopping = asyncio.Event()
        self._alarm_at = 0.0
        self._alarm_moved = asyncio.Event()

    async def keep_time(self) -> None:
        tick_at = time.monotonic() + 1
        while True:
            self._alarm_at = min(tick_at, self._core.wake_at)
            self._alarm_moved.clear()
            await wait_up_to(self._alarm_moved, self._alarm_at - time.monotonic())
            if (now := time.monotonic()) >= tick_at:
                tick_at = now + 1
                self._deliver(self._core.tick(now))
                self._wake_dozing()
                for move in self._core.rebalance(now):
                    if stream := self._streams.get(move.replica_id):
                        stream.commands.frame().moves.append(move)
            else:
                self._deliver(self._core.wake(now))

    def stop(self) -> None:
        """Makes each watch send the last state and end."""
        self._stopping.set()

    async def Assign(self, request: pb.AssignRequest, context: Context) -> Lease:
        caller = _Caller(self._gate.key_of(context))
        request.id = new_id()
        try:
            self._ask(caller, request, text_metadata(context.invocation_metadata()))
            (assignment,) = (await anext(caller.outbox)).assignments
        except asyncio.CancelledError:
            self._release(request.id)
            raise
        if assignment.HasField("error"):
            raise _errors.from_proto(assignment.error)
        return assignment.lease

    async def AssignStream(self, frames: AsyncIterator[pb.AssignFrame], context: Context) -> None:
        caller = _Caller(self._gate.key_of(context))

        async def read() -> None:
            try:
                async for frame in frames:
                    caller.outbox.heard(frame.frames_read)
                    if caller.outbox.unsent_bytes > _UNREAD_LIMIT_BYTES:
                        return
                    for number, request in enumerate(frame.requests[:], 1):
                        self._ask(caller, request, None)
                        if number % _REQUESTS_PER_TURN == 0:
                            await asyncio.sleep(0)
                    for request_id in frame.releases:
                        self._release(request_id)
            finally:
                caller.outbox.close()
                # Newest first, or each departure would let the next of them take a lease.
                for request_id in reversed(list(caller.waiting)):
                    self._release(request_id)

        async with background(read()):
            async for frame in caller.outbox:
                await context.write(frame)

    def _ask(self, caller: _Caller, request: pb.AssignRequest, parent: Mapping[str, str] | None) -> None:
        if (request_id := request.id) in self._callers:
            self._release(request_id)
        if caller.key:
            if self._queued[caller.key.digest] >= caller.key.max_requests:
                refusal = _errors.to_proto(too_many_requests(caller.key))
                caller.outbox.frame().assignments.add(id=request_id, error=refusal)
                return
            self._queued[caller.key.digest] += 1
            request.tenant = caller.key.tenant
            if caller.key.batch_only:
                request.priority = pb.PRIORITY_BATCH
        self._callers[request_id] = caller
        caller.waiting[request_id] = None
        if self._tracer:
            parent = parent or request.trace_context
            caller.waiting[request_id] = _telemetry.start_rpc_span(self._tracer, _ASSIGN, parent)
        self._deliver(self._core.request(request, time.monotonic()))
        if request_id in self._callers:
            if self._core.wake_at < self._alarm_at:
                self._alarm_moved.set()
            if not self._core.datastore.served(request.model or self._core.datastore.only_model()).ready:
                self._wake_dozing()

    def _wake_dozing(self) -> None:
        for replica_id in self._core.to_wake():
            if stream := self._streams.get(replica_id):
                stream.commands.frame().wake = True

    def _release(self, request_id: int) -> None:
        if request_id in self._callers and (span := self._forget(request_id)[1]):
            _telemetry.record_cancel(span).end()
        self._deliver(self._core.release(request_id, time.monotonic()))

    def _forget(self, request_id: int) -> tuple[_Caller, trace.Span | None]:
        caller = self._callers.pop(request_id)
        if caller.key:
            self._queued[caller.key.digest] -= 1
        return caller, caller.waiting.pop(request_id)

    def _deliver(self, assignments: Iterable[pb.Assignment]) -> None:
        for assignment in assignments:
            caller, span = self._forget(assignment.id)
            caller.outbox.frame().assignments.append(assignment)
            if span:
                _end_span(span, assignment)

    async def Heartbeat(self, heartbeats: AsyncIterator[pb.HeartbeatRequest], context: Context) -> None:
        stream = _ReplicaStream()
        async with background(self._hear(heartbeats, stream)) as hearing:
            async for command in stream.commands:
                await context.write(command)
            await hearing

    async def _hear(self, heartbeats: AsyncIterator[pb.HeartbeatRequest], stream: _ReplicaStream) -> None:
        replica_id, interval_s = "", None
        try:
            async for heartbeat in heartbeats:
                if heartbeat.HasField("info") or not replica_id:
                    _check_info(heartbeat.info, replica_id)
                if not replica_id:
                    replica_id = heartbeat.info.id
                    self._streams[replica_id] = stream
                    _log.info("replica %r joined from %r", replica_id, heartbeat.info.address)
                elif self._streams.get(replica_id) is not stream:
                    return  # a newer stream has taken this id
                self._deliver(self._core.heartbeat(replica_id, heartbeat, time.monotonic()))
                stream.obeyed = heartbeat.obeyed
                if interval_s != (wanted_s := self._core.datastore.heartbeat_interval_s):
                    interval_s = stream.commands.frame().heartbeat_interval_s = wanted_s
        finally:
            stream.commands.close()
            if self._streams.get(replica_id) is stream:
                del self._streams[replica_id]
                self._deliver(self._core.replica_left(replica_id, time.monotonic()))
                _log.info("replica %r left", replica_id)

    def take_report(self, report: SupervisorReport) -> None:
        for replica in report.replicas:
            _check_info(replica.info)
        self._deliver(self._core.supervisor_report(report, time.monotonic()))

    def start_drain(self, replica_id: str) -> None:
        if stream := self._streams.get(replica_id):
            stream.order(pb.ReplicaCommand(drain=True))

    async def ListReplicas(
        self, request: pb.ListReplicasRequest, context: Context
    ) -> pb.ListReplicasResponse:
        return self._replicas(request.model)

    async def WatchReplicas(self, request: pb.ListReplicasRequest, context: Context) -> None:
        await self._watch(lambda: self._replicas(request.model), context)

    async def GetStatus(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return self._status()

    async def WatchStatus(self, request: pb.StatusRequest, context: Context) -> None:
        await self._watch(self._status, context)

    def _status(self) -> pb.StatusResponse:
        return pb.StatusResponse(models=model_statuses(self._core.datastore, self._core.queues))

    def _replicas(self, model: str) -> pb.ListReplicasResponse:
        statuses = replica_statuses(self._core.datastore)
        return pb.ListReplicasResponse(replicas=[s for s in statuses if not model or model in s.info.models])

    async def _watch(self, look: Callable[[], object], context: Context) -> None:
        sent = None
        while True:
            began = time.monotonic()
            changed = (seen := look()) != sent
            pause_s = max(_WATCH_INTERVAL_S, (time.monotonic() - began) / _WATCH_SHARE)
            if changed:
                await context.write(sent := seen)
            elif self._stopping.is_set():
                return
            await wait_up_to(self._stopping, min(pause_s, _LONGEST_WATCH_INTERVAL_S))

    async def Explain(self, request: ExplainRequest, context: Context) -> Explanation:
        return self._core.log.explain(request.request_id, time.monotonic())

    async def Drain(self, request: pb.DrainRequest, context: Context) -> fleet.ReplicaStatus:
        replica_id = request.replica_id
        if request.now and request.undo:
            raise invalid("a drain cannot be both hurried and undone")

        def look() -> list[fleet.ReplicaStatus]:
            return [each for each in replica_statuses(self._core.datastore) if each.info.id == replica_id]

        stream = await once_rejoined(self._core.datastore, lambda: self._streams.get(replica_id))
        if not look():
            message = f"no replica has the id {replica_id!r}; see `dpctl replicas list`"
            raise MeshError(reasons.REPLICA_NOT_FOUND, message)
        if stream:
            number = stream.order(command := pb.ReplicaCommand(drain=not request.undo, now=request.now))
            for rank in self._core.datastore.endpoints[replica_id].other_ranks if request.now else ():
                if peer := self._streams.get(rank.id):
                    peer.order(command)
            confirm_by = time.monotonic() + _DRAIN_CONFIRM_LIMIT_S
            while time.monotonic() < confirm_by and (found := look()):
                if (found[0].state in IN_DRAIN) != request.undo and found[0].state != UNRESPONSIVE:
                    return found[0]
                if stream.obeyed >= number:
                    break  # it heard, and something overrides the order
                await asyncio.sleep(_WATCH_INTERVAL_S / 5)
        message = f"replica {replica_id!r} did not confirm: it is not running, not answering or shutting down"
        raise MeshError(reasons.REPLICA_LOST, message)


def _end_span(span: trace.Span, assignment: pb.Assignment) -> None:
    if assignment.HasField("error"):
        _telemetry.record_error(span, _errors.from_proto(assignment.error))
    else:
        span.set_attribute("dpmesh.replica.id", assignment.lease.replica_id)
    span.end()


def _check_info(info: fleet.ReplicaInfo, expected_id: str = "") -> None:
    if not info.id or not info.models or expected_id not in ("", info.id):
        raise invalid("a replica's info needs a model, and an id that never changes")
