"""A whole mesh on the test's own event loop, over real sockets."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from opentelemetry import metrics, trace

from dpmesh._address import Address
from dpmesh._tasks import cancel_and_wait, first_of
from dpmesh.client._shim.server import Addresses, serve_shim
from dpmesh.replica import _server as replica_server
from dpmesh.replica._engine import EngineSpec
from dpmesh.scheduler._server import serve_scheduler
from dpmesh.scheduler._settings import Settings
from tests.support.caller import calling
from tests.support.waiting import until

ANY_PORT = Address("127.0.0.1", 0)
NO_TRACER = trace.NoOpTracer()
FAST = ("--sim-speed", "50")


class LocalReplica:
    """Like the replica's process, it ends when its engine dies."""

    def __init__(self, settings, open_engine):
        self.id = settings.replica_id
        self.up = asyncio.Event()
        self.task = asyncio.create_task(self._run(settings, open_engine))

    async def _run(self, settings, open_engine):
        async with replica_server.serve_replica(settings, NO_TRACER, open_engine) as running:
            self.ledger, self.engine = running.ledger, running.engine
            self.address = self.ledger.info.address
            self.up.set()
            await self.engine.wait_dead()

    async def kill(self):
        await cancel_and_wait(self.task)


class LocalMesh:
    def __init__(self, stack):
        self._stack = stack
        self.replicas = []

    async def start(self, *replica_flags, replicas=1, **settings):
        """Returns a Caller."""
        enter = self._stack.enter_async_context
        self.scheduler = await enter(serve_scheduler(ANY_PORT, Settings(**settings), NO_TRACER))
        meter = metrics.NoOpMeter("tests")
        self.shim = await enter(
            serve_shim(Addresses(ANY_PORT, ANY_PORT), self.scheduler, NO_TRACER, meter, 1)
        )
        self.caller = await enter(
            calling(str(self.scheduler), f"http://{self.shim.http}", str(self.shim.grpc))
        )
        for _ in range(replicas):
            await self.add_replica(*replica_flags)
        return self.caller

    async def add_replica(self, *flags, model="m", open_engine=None):
        spec = EngineSpec("sim", model, flags=[str(flag) for flag in flags])
        settings = replica_server.Settings(
            spec, self.scheduler, ANY_PORT, replica_id=f"r{len(self.replicas)}"
        )
        replica = LocalReplica(settings, open_engine)
        self.replicas.append(replica)
        self._stack.push_async_callback(replica.kill)

        async def ended():
            await asyncio.shield(replica.task)

        async def listed():
            return replica.id in [status.info.id for status in await self.caller.ready()]

        await first_of(replica.up.wait(), ended())
        await until(listed)
        return replica


@asynccontextmanager
async def local_mesh():
    before = asyncio.all_tasks()
    async with AsyncExitStack() as stack:
        yield LocalMesh(stack)
    await until(lambda: not asyncio.all_tasks() - before - {asyncio.current_task()}, limit_s=10)
