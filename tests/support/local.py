"""A whole mesh on the test's own event loop, over real sockets."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from opentelemetry import metrics, trace

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._net.address import Address
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._tasks import cancel_and_wait, first_of
from dpmesh.client._shim.server import Addresses, serve_shim
from dpmesh.replica import _server as replica_server
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.scheduler._rpc.server import serve_scheduler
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
            self.admission, self.engine = running.admission, running.engine
            self.address = self.admission.info.address
            self.up.set()
            return await running.wait_dead()

    async def kill(self):
        await cancel_and_wait(self.task)


class LocalMesh:
    def __init__(self, stack):
        self._stack = stack
        self.replicas = []

    async def start(self, *replica_flags, replicas=1, gate=None, shim=None, **settings):
        """Returns a Caller. `gate` is the scheduler's, and `shim` has options for serve_shim."""
        self._gate, self._settings = gate or Gate(), SchedulerSettings(**settings)
        self.credentials, self.scheduler = self._gate.credentials, ANY_PORT
        await self.start_scheduler()
        self.shim_part = self._stack.push_async_exit(AsyncExitStack())
        meter, options = metrics.NoOpMeter("tests"), {"drain_limit_s": 0.1, **(shim or {})}
        serving = serve_shim(
            Addresses(ANY_PORT, ANY_PORT), self.scheduler, Gate(self.credentials), NO_TRACER, meter, **options
        )
        self.shim = await self.shim_part.enter_async_context(serving)
        self.caller = await self._stack.enter_async_context(self.calling(self.credentials.token))
        for _ in range(replicas):
            await self.add_replica(*replica_flags)
        return self.caller

    def calling(self, token):
        tls = self.credentials.tls
        url = f"{'https' if tls else 'http'}://{self.shim.http}"
        return calling(str(self.scheduler), url, str(self.shim.grpc), Credentials(token, tls))

    async def start_scheduler(self):
        """On the same port, if there was one before."""
        self.scheduler_part = self._stack.push_async_exit(AsyncExitStack())
        serving = serve_scheduler(self.scheduler, self._settings, NO_TRACER, self._gate)
        self.scheduler = await self.scheduler_part.enter_async_context(serving)

    async def add_replica(self, *flags, model="m", open_engine=None, listen=ANY_PORT, ready=True, **options):
        spec = EngineSpec("sim", model, flags=[str(flag) for flag in flags])
        options = {"replica_id": f"r{len(self.replicas)}", "credentials": self.credentials, **options}
        settings = replica_server.ReplicaSettings(spec, self.scheduler, listen, **options)
        replica = LocalReplica(settings, open_engine)
        self.replicas.append(replica)
        self._stack.push_async_callback(replica.kill)

        async def ended():
            await asyncio.shield(replica.task)

        async def listed():
            return replica.id in [status.info.id for status in await self.caller.ready()]

        await first_of(replica.up.wait(), ended())
        if ready:
            await until(listed)
        return replica


@asynccontextmanager
async def local_mesh():
    before = asyncio.all_tasks()
    async with AsyncExitStack() as stack:
        yield LocalMesh(stack)
    await until(lambda: not asyncio.all_tasks() - before - {asyncio.current_task()})
