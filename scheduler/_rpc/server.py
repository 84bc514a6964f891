"""Runs the scheduler: one core, and the six gRPC services around it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext

from opentelemetry import trace

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.gate import Gate
from dpmesh._tasks import vital
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._rpc.adapters import AdaptersService
from dpmesh.scheduler._rpc.followers import Followers
from dpmesh.scheduler._rpc.groups import GroupsService
from dpmesh.scheduler._rpc.monitor import MonitorService
from dpmesh.scheduler._rpc.operations import OperationsService
from dpmesh.scheduler._rpc.recording import recording
from dpmesh.scheduler._rpc.service import SchedulerService
from dpmesh.scheduler._rpc.weights import WeightsService
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1.adapters_pb2_grpc import add_AdaptersServicer_to_server
from dpmesh.v1.groups_pb2_grpc import add_GroupsServicer_to_server
from dpmesh.v1.monitor_pb2_grpc import add_MonitorServicer_to_server
from dpmesh.v1.operations_pb2_grpc import add_OperationsServicer_to_server
from dpmesh.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from dpmesh.v1.weights_pb2_grpc import add_WeightsServicer_to_server

_log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_scheduler(
    listen: Address,
    settings: SchedulerSettings,
    tracer: trace.Tracer,
    gate: Gate | None = None,
    warn: Callable[[str], None] = _log.warning,
) -> AsyncIterator[Address]:
    core, store, gate = Core(settings), SpecStore(), gate or Gate()
    service = SchedulerService(core, tracer, gate)
    followers = Followers(core.datastore)
    adapters = AdaptersService(core.datastore, store, followers)
    weights = WeightsService(core.datastore, store, followers)
    operations = OperationsService(core, store, gate, service, adapters, weights)
    monitor = MonitorService(core, store)
    services: dict[str, transport.Service] = {
        "dpmesh.v1.Scheduler": (add_SchedulerServicer_to_server, service),
        "dpmesh.v1.Operations": (add_OperationsServicer_to_server, operations),
        "dpmesh.v1.Monitor": (add_MonitorServicer_to_server, monitor),
        "dpmesh.v1.Groups": (add_GroupsServicer_to_server, GroupsService()),
        "dpmesh.v1.Adapters": (add_AdaptersServicer_to_server, adapters),
        "dpmesh.v1.Weights": (add_WeightsServicer_to_server, weights),
    }
    async with (
        recording(core, settings.record_trace, warn) if settings.record_trace else nullcontext(),
        aclosing(weights),
        transport.serve(listen, services, gate, grace_s=0.2) as server,
        vital(service.keep_time()),
        vital(operations.keep_publishing()),
        vital(monitor.keep_looking()),
    ):
        await server.set_serving(True)
        try:
            yield server.address
        finally:
            service.stop()
