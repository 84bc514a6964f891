"""Runs one replica: listen, join the scheduler, load the model, serve, drain."""

import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from opentelemetry import trace

from dpmesh import _transport
from dpmesh._address import Address, local_host_towards
from dpmesh._requests import new_id
from dpmesh._tasks import background, first_of, wait_up_to
from dpmesh.replica._engine import Engine, EngineSpec, engine_module, new_replica_id
from dpmesh.replica._heartbeat import Heartbeat
from dpmesh.replica._ledger import Ledger
from dpmesh.replica._service import ReplicaService
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from dpmesh.v1.replica_pb2_grpc import add_ReplicaServicer_to_server

OpenEngine = Callable[[EngineSpec, Callable[[], None]], AbstractAsyncContextManager[Engine]]


@dataclass(frozen=True)
class Settings:
    spec: EngineSpec
    scheduler: Address
    listen: Address
    advertise: Address | None = None
    replica_id: str = field(default_factory=new_replica_id)


@dataclass(frozen=True)
class Replica:
    ledger: Ledger
    engine: Engine

    async def drain(self, limit_s: float) -> None:
        self.ledger.stop()
        await first_of(wait_up_to(self.ledger.empty, limit_s), self.engine.wait_dead())


@asynccontextmanager
async def serve_replica(
    settings: Settings, tracer: trace.Tracer, open_engine: OpenEngine | None = None
) -> AsyncIterator[Replica]:
    """Enters once the model is loaded. Leaving cuts the requests that are still open."""
    spec = settings.spec
    open_engine = open_engine or engine_module(spec.engine).open_engine
    info = ReplicaInfo(
        id=settings.replica_id,
        incarnation=new_id(),
        host=socket.gethostname(),
        pid=os.getpid(),
        models=[spec.name or spec.model],
        engine=spec.engine,
    )
    ledger = Ledger(info)
    service = ReplicaService(ledger, tracer)
    services: dict[str, _transport.Service] = {
        "dpmesh.v1.Inference": (add_InferenceServicer_to_server, service),
        "dpmesh.v1.Replica": (add_ReplicaServicer_to_server, service),
    }
    # The engine opens last, and still closes last: callers should move on before its slow shutdown.
    async with (
        AsyncExitStack() as engine_stack,
        _transport.serve(settings.listen, services, grace_s=1) as server,
    ):
        info.address = str(_advertised(server.address, settings))
        try:
            async with background(Heartbeat(ledger, str(settings.scheduler), server.set_serving).run()):
                engine = await engine_stack.enter_async_context(open_engine(spec, ledger.changed.set))
                ledger.loaded(engine)
                yield Replica(ledger, engine)
        finally:
            service.stop()


def _advertised(bound: Address, settings: Settings) -> Address:
    if settings.advertise:
        return settings.advertise._replace(port=settings.advertise.port or bound.port)
    if bound.is_wildcard:
        return bound._replace(host=local_host_towards(settings.scheduler))
    return bound
