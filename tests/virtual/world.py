"""The production schedulers, supervisors, replicas and clients, each as a process on the virtual network."""

import asyncio
import os
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from functools import cache
from itertools import count
from pathlib import Path

from opentelemetry import trace

from dpmesh._config.engine import EngineSpec
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._net.address import Address, parse_schedulers
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._process.log import Log
from dpmesh._supervisor.reconciler import Reconciler
from dpmesh._supervisor.report import Reporter
from dpmesh._tasks import background, cancel_and_wait
from dpmesh.client._client import Client
from dpmesh.replica._engines.fingerprint import fingerprint, identity
from dpmesh.replica._engines.sim import text
from dpmesh.replica._server import ReplicaSettings, serve_replica
from dpmesh.scheduler._rpc.server import serve_scheduler
from dpmesh.v1.spec_pb2 import Scaling
from tests.virtual.loop import CURRENT, Process, virtual_time
from tests.virtual.network import Network

NO_TRACER = trace.NoOpTracer()


@cache
def unbroken(prompt, tokens, model="m"):
    """What the sim engine answers, worked out with no mesh."""
    sampler = text.Sampler(text.tokenize(prompt), fingerprint(identity(model, None), None), None)
    return [sampler.next().id for _ in range(tokens)]


class World:
    def __init__(self, network, schedulers, settings):
        self.network, self.settings = network, settings
        self.schedulers = [f"scheduler{number}" for number in range(schedulers)]
        self.addresses = ",".join(f"{host}:7070" for host in self.schedulers)
        self.processes = {}  # the latest on each host
        self.replicas, self.clients, self.supervisors = {}, {}, {}  # by host
        self._started, self._mains = [], {}
        for host in self.schedulers:
            self.start(host, lambda host=host: self._scheduler(host))

    def start(self, host, main=None):
        """Without `main`, it starts again what ran there before."""
        main = self._mains[host] = main or self._mains[host]
        self._started.append(process := Process(host, main()))
        self.processes[host] = process
        return process

    def kill(self, host):
        self.network.kill(self.processes[host])

    async def _scheduler(self, host):
        async with serve_scheduler(Address(host, 7070), self.settings, NO_TRACER):
            await asyncio.Future()

    def add_replica(self, *flags, model="m", host=None, up=None, open_engine=None, kv_share=0, **settings):
        host = host or f"replica{len(self._mains)}"

        async def main():
            spec = EngineSpec("sim", model, flags=["--seed=0", *map(str, flags)], kv_share_gib=kv_share)
            where = parse_schedulers(self.addresses), Address(host, 0), None, host
            async with serve_replica(
                ReplicaSettings(spec, *where, **settings), NO_TRACER, open_engine
            ) as running:
                self.replicas[host] = running
                if up:
                    up.set()
                try:
                    await running.wait_dead()
                except asyncio.CancelledError:
                    await running.drain(0 if CURRENT.get().dead else 30)

        self.start(host, main)
        return host

    def add_client(self, addresses=None):
        """Use it through `run_on`."""
        host = f"client{len(self.clients)}"
        client = self.clients[host] = Client._with(addresses or self.addresses, Credentials())

        async def main():
            async with client:
                await asyncio.Future()

        self.start(host, main)
        return host

    def run_on(self, host, function):
        """A task in that client's process. `function` is given the client."""
        return self.processes[host].spawn(function(self.clients[host]))

    def add_supervisor(self, replicas, *flags):
        host = f"supervisor{len(self.supervisors)}"
        supervisor = self.supervisors[host] = _Supervisor(self, host, replicas, flags)
        self.start(host, supervisor.run)
        return host

    async def close(self):
        for process in self._started:
            self.network.kill(process)
        results = await asyncio.gather(*(each.task for each in self._started), return_exceptions=True)
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]


class _Supervisor:
    """A real reconciler and reporter. It is their launcher and listener. Each replica has its own host."""

    def __init__(self, world, host, replicas, flags):
        self.world, self._names = world, (f"{host}-{number}" for number in count())
        self.spec, self.replicas = EngineSpec("sim", "m", "m", list(map(str, flags))), replicas
        self.scaling = Scaling(min_replicas=replicas, max_replicas=replicas, scale_down_after_s=300)
        self.revised, self.has_room = self.spec, asyncio.Event()
        self.has_room.set()

    async def run(self):
        async with aclosing(SchedulerConnection(self.world.addresses, Credentials())) as scheduler:
            self.model = Reconciler(self, self._names, self, 25)
            self._reporter = Reporter(scheduler, [self.model])
            try:
                async with background(self.model.run()):
                    await self._reporter.run()
            finally:
                await cancel_and_wait(*self.model.stop())

    def unit_changed(self, *_):
        self._reporter.changed.set()

    model_changed = unit_changed

    async def revise(self, spec):
        self.revised = spec

    async def spare(self):
        return 8

    def job(self, name, _index):
        return _Job(self.world, name, self.revised.flags, self.has_room)


class _Job:
    """It is also the process that its slot watches."""

    def __init__(self, world, name, flags, has_room):
        self._has_room = has_room
        self._world, self._flags, self.host, self.label = world, flags, name, ""
        self.log, self.fell_silent = Log(Path(os.devnull, name)), False
        self.logs = {name: self.log}

    @asynccontextmanager
    async def start(self, _waiting_for):
        await self._has_room.wait()
        self._up = asyncio.Event()
        self._world.add_replica(*self._flags, host=self.host, up=self._up)
        self._process = self._world.processes[self.host]
        self._process.task.add_done_callback(lambda _: self._up.set())
        try:
            yield self
        finally:
            await cancel_and_wait(self._process.task)

    async def announcement(self):
        await self._up.wait()
        return "up"

    async def wait(self, _silence_limit_s=None):
        await asyncio.wait([self._process.task])
        return -9

    async def release(self):
        self._world.replicas.pop(self.host, None)


def simulate(scenario, *, seed=0, schedulers=1, **settings):
    """Runs `scenario(world)`. It fails on an error that nothing caught, or a task that nothing owns."""

    async def main():
        async with AsyncExitStack() as stack:
            network = stack.enter_context(Network(seed).installed())
            world = World(network, schedulers, SchedulerSettings(**settings))
            stack.push_async_callback(asyncio.sleep, 10)
            stack.push_async_callback(world.close)
            result = await scenario(world)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    with virtual_time(seed) as loop:
        result = loop.run_until_complete(main())
        assert not loop.errors, loop.errors[0]
        return result


@contextmanager
def fault(world, kind, diallers, listeners, amount=1):
    """`kind` is "dropping", "refusing" or "slow", and lasts for the block."""
    pairs = dict.fromkeys(((one, other) for one in diallers for other in listeners), amount)
    counts = getattr(world.network, kind)
    counts.update(pairs)
    world.network.review()
    try:
        yield
    finally:
        counts.subtract(pairs)
        world.network.review()


@contextmanager
def paused(world, host):
    process = world.processes[host]
    process.paused = not process.dead
    world.network.review()
    try:
        yield
    finally:
        process.resume()
        world.network.review()


@contextmanager
def killed(world, host):
    """It is started again after the block, unless it has a supervisor to do that."""
    process = world.processes[host]
    world.kill(host)
    yield
    if world.processes[host] is process and not host.startswith("supervisor"):
        world.start(host)


@contextmanager
def cut_off(world, hosts, others=None, kind="dropping"):
    """Breaks the connections between the two groups, whichever side dials."""
    others = [host for host in others or world.processes if host not in hosts]
    with fault(world, kind, hosts, others), fault(world, kind, others, hosts):
        yield
