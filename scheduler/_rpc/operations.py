"""Publishes the directory of ready replicas, and relays operators' orders to supervisors."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import grpc

from dpmesh._errors import MeshError, invalid
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.certificates import current_pem
from dpmesh._net.gate import Gate
from dpmesh._net.outbox import Outbox
from dpmesh._net.transport import Context
from dpmesh._requests import QUARANTINE_S, new_id
from dpmesh._tasks import background, first_of
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._fleet.datastore import SILENCE_LIMIT_S
from dpmesh.scheduler._queueing.refusal import expected_names
from dpmesh.scheduler._rpc.adapters import AdaptersService
from dpmesh.scheduler._rpc.controller import Controller
from dpmesh.scheduler._rpc.hearing import Hearing, once_rejoined
from dpmesh.scheduler._rpc.service import SchedulerService
from dpmesh.scheduler._rpc.weights import WeightsService
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.fleet_pb2 import ReplicaInfo

SETTLING_S = 3.0  # replicas and supervisors reconnect within half of this
EVICTION_S = 10.0
MAX_QUARANTINED = 10_000
_PUBLISH_INTERVAL_S = 0.1
_ANSWER_LIMIT_S = 5.0


@dataclass(eq=False)
class _SupervisorStream:
    """One Supervise call: the orders that wait to go out on it, and the replicas that it covers."""

    orders: Outbox[pb.SupervisorOrder] = field(default_factory=lambda: Outbox(pb.SupervisorOrder))
    replica_ids: frozenset[str] = frozenset()

    def send(self, plan: pb.ModelPlan) -> None:
        self.orders.alone().plan.CopyFrom(plan)


class OperationsService:
    """The `dpmesh.v1.Operations` service. It leaves scaling and rollouts to the controller."""

    def __init__(
        self,
        core: Core,
        store: SpecStore,
        gate: Gate,
        service: SchedulerService,
        adapters: AdaptersService,
        weights: WeightsService,
    ) -> None:
        self._spread_slo, self._weights = adapters.spread_slo, weights
        self._datastore = core.datastore
        self._gate = gate
        self._on_report = service.take_report
        self._settings = core.settings
        self._hearing = Hearing(core.datastore, SETTLING_S)
        self._controller = Controller(core, store, service.start_drain, self._hearing)
        self._quarantined: dict[int, float] = {}  # when each ends, soonest first
        self._silent: dict[str, float] = {}  # by address: seconds since it became unresponsive
        self._published: object = None
        self._directory = pb.Directory()
        self._changed = asyncio.Event()
        self._supervisors: set[_SupervisorStream] = set()
        self._answers: dict[int, asyncio.Future[pb.SupervisorAnswer]] = {}

    async def keep_publishing(self) -> None:
        await first_of(self._keep_listing(), self._controller.keep_reviewing())

    async def _keep_listing(self) -> None:
        while True:
            self._hearing.look()
            heard_since = time.monotonic() - SILENCE_LIMIT_S
            # Counted in turns of this loop, so that a pause of the scheduler evicts nobody.
            self._silent = {
                endpoint.info.address: self._silent.get(endpoint.info.address, 0) + _PUBLISH_INTERVAL_S
                for endpoint in self._datastore.endpoints.values()
                if endpoint.heard_at < heard_since
            }
            self._publish()
            await asyncio.sleep(_PUBLISH_INTERVAL_S)

    def _publish(self) -> None:
        now, quarantined = time.monotonic(), self._quarantined
        while quarantined and (len(quarantined) > MAX_QUARANTINED or next(iter(quarantined.values())) < now):
            del quarantined[next(iter(quarantined))]
        infos = [endpoint.info for endpoint in self._datastore.endpoints.values() if endpoint.ready]
        missing = [each.info for each in self._datastore.endpoints.values() if each.out_of_touch]
        missing += self._datastore.missing.serving()
        settling, expected = self._hearing.settling, expected_names(self._datastore)
        evicted = [address for address, silent_s in self._silent.items() if silent_s > EVICTION_S]
        if (seen := (infos, missing, expected, settling, list(quarantined), evicted)) != self._published:
            self._published = seen
            self._directory = pb.Directory(
                routes=map(_route, infos),
                missing=map(_route, missing),
                expected=expected,
                settling=settling,
                quarantined=quarantined,
                evicted=evicted,
                max_queue=self._settings.max_queue,
                max_queue_tokens=self._settings.max_queue_tokens,
            )
            self._changed.set()
            self._changed = asyncio.Event()

    async def WatchDirectory(self, request: pb.DirectoryRequest, context: Context) -> None:
        is_caller = bool(self._gate.key_of(context))
        self._publish()
        while True:
            changed, rekeyed = self._changed, self._gate.keys_changed
            directory = pb.Directory(keys=[] if is_caller else self._gate.keys.values())
            directory.MergeFrom(self._directory)
            await context.write(directory)
            await first_of(changed.wait(), rekeyed.wait())

    async def WatchOwnRoute(self, request: pb.OwnRouteRequest, context: Context) -> None:
        try:
            address = str(Address.parse(request.address))
        except ValueError as error:
            raise invalid(str(error)) from None
        verdicts = {grpc.ChannelConnectivity.READY: True, grpc.ChannelConnectivity.TRANSIENT_FAILURE: False}
        gate = self._gate
        while True:
            pem = current_pem(gate.credentials.tls)  # a channel keeps the certificates that it was made with
            async with transport.channel(address, gate.credentials, unused=True) as channel:
                while pem is current_pem(gate.credentials.tls):
                    state, rekeyed = channel.get_state(try_to_connect=True), gate.keys_changed
                    if state in verdicts:
                        await context.write(pb.Directory(reachable=verdicts[state], keys=gate.keys.values()))
                    await first_of(channel.wait_for_state_change(state), rekeyed.wait())

    async def Quarantine(self, request: pb.QuarantineRequest, context: Context) -> pb.QuarantineResponse:
        self._quarantined.setdefault(request.fingerprint, time.monotonic() + QUARANTINE_S)
        self._publish()
        return pb.QuarantineResponse()

    async def Supervise(self, messages: AsyncIterator[pb.SupervisorMessage], context: Context) -> None:
        supervisor = _SupervisorStream()

        async def read() -> None:
            try:
                async for message in messages:
                    if message.HasField("report"):
                        supervisor.replica_ids = frozenset(r.info.id for r in message.report.replicas)
                        self._controller.hear(message.report, supervisor.send)
                        self._on_report(message.report)
                        for model in message.report.models:
                            self._weights.look_at_rollout(model.plan.spec.name)
                    elif (answer := self._answers.get(message.answer.id)) and not answer.done():
                        answer.set_result(message.answer)
            finally:
                supervisor.orders.close()

        self._supervisors.add(supervisor)
        try:
            async with background(read()) as reading:
                async for order in supervisor.orders:
                    await context.write(order)
                await reading
        finally:
            self._supervisors.remove(supervisor)

    async def Restart(self, request: pb.RestartRequest, context: Context) -> pb.RestartResponse:
        await self._order(request.replica_id, pb.SupervisorOrder(restart=request))
        return pb.RestartResponse()

    async def ReadLog(self, request: pb.LogRequest, context: Context) -> pb.LogResponse:
        return (await self._order(request.replica_id, pb.SupervisorOrder(read_log=request))).log

    async def GetModel(self, request: pb.ModelRequest, context: Context) -> pb.ModelProgress:
        return await self._controller.progress(request.model)

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.ModelProgress:
        return await self._controller.scale(request)

    async def Rollout(self, request: pb.RolloutRequest, context: Context) -> pb.ModelProgress:
        progress = await self._controller.rollout(request)
        if not request.abort and (request.changes.weights or request.reset):
            self._weights.begin_rollout(request.model, progress.spec.revision.id)
        return progress

    async def SetSlo(self, request: pb.SetSloRequest, context: Context) -> pb.ModelProgress:
        spec, progress = await self._controller.set_slo(request)
        progress.unsaved = not await self._spread_slo(spec)
        return progress

    async def _order(self, replica_id: str, order: pb.SupervisorOrder) -> pb.SupervisorAnswer:
        def find() -> _SupervisorStream | None:
            return next((known for known in self._supervisors if replica_id in known.replica_ids), None)

        if (supervisor := await once_rejoined(self._datastore, find)) is None:
            message = f"no replica has the id {replica_id!r}; see `dpctl replicas list`"
            if replica_id in self._datastore.endpoints:
                message = f"replica {replica_id!r} has no supervisor in reach: only `dpctl up` provides one"
            raise MeshError(reasons.REPLICA_NOT_FOUND, message)
        order.id = new_id()
        self._answers[order.id] = asyncio.get_running_loop().create_future()
        supervisor.orders.alone().CopyFrom(order)
        try:
            return await asyncio.wait_for(self._answers[order.id], _ANSWER_LIMIT_S)
        except TimeoutError:
            message = f"the supervisor of replica {replica_id!r} does not answer"
            raise MeshError(reasons.REPLICA_LOST, message) from None
        finally:
            del self._answers[order.id]


def _route(info: ReplicaInfo) -> pb.Route:
    adapters = set(info.adapters)
    return pb.Route(
        replica_id=info.id,
        incarnation=info.incarnation,
        address=info.address,
        models=info.models,
        aliases=[name for name in info.models[1:] if name not in adapters],
        max_num_seqs=info.capacity.max_num_seqs,
        max_model_len=info.capacity.max_model_len,
    )
