"""The real reconciler and scheduler's rules, with made-up processes, and messages delivered at random."""

import asyncio
import random
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path

from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._process.log import Log
from dpmesh._supervisor.reconciler import Reconciler
from dpmesh._supervisor.report import _model_report
from dpmesh._tasks import background, cancel_and_wait
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.scheduler._scaling.desired import DesiredModel
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.spec_pb2 import ModelSpec, Revision, Scaling
from tests.scheduler.fleet import Fleet

LOADING, READY = fleet.REPLICA_STATE_LOADING, fleet.REPLICA_STATE_READY
DRAINING, DRAINED = fleet.REPLICA_STATE_DRAINING, fleet.REPLICA_STATE_DRAINED


class Job:
    """It is its own process too."""

    host = label = ""
    fell_silent = False

    def __init__(self, owner, name):
        self.owner, self.name, self.weights = owner, name, owner.weights
        self.log = Log(Path(f"/nonexistent/{name}"))
        self.logs = {name: self.log}
        self.state, self.loaded = None, asyncio.Event()

    @asynccontextmanager
    async def start(self, waiting_for):
        owner = self.owner
        while self not in owner.placed and len(owner.placed) >= owner.gpus:
            waiting_for("a GPU")
            owner.freed.clear()
            await owner.freed.wait()
        owner.placed.add(self)
        self.loaded.clear()
        owner.world.set_state(self, LOADING)
        try:
            yield self
        finally:
            if self.state in (READY, DRAINING):
                owner.world.cut.append(self.name)
            owner.world.set_state(self, None)

    async def announcement(self):
        await self.loaded.wait()
        if self.weights in self.owner.unloadable:
            return None
        self.owner.world.set_state(self, READY)
        return "up"

    async def wait(self, silence_limit_s=None):
        return 1 if self.state == LOADING else await asyncio.Future()

    async def release(self):
        self.owner.placed.discard(self)
        self.owner.freed.set()


class Host:
    """A launcher, and the two directions of its supervisor's stream."""

    def __init__(self, world, replicas, gpus):
        self.world, self.gpus, self.weights = world, gpus, "old"
        self.spec = EngineSpec("sim", "old", "m")
        self.replicas, self.scaling = ModelConfig(self.spec, replicas).counts(1)
        self.placed, self.freed, self.unloadable = set(), asyncio.Event(), set()
        self.plans, self.reports = deque(), deque()
        self.model = Reconciler(self, world.names, self, 60)

    async def revise(self, spec):
        if spec.flags:
            raise UsageError("no such flag")
        self.weights = spec.model

    def job(self, name, index):
        return Job(self, name)

    def unit_changed(self, model, unit):
        pass

    def model_changed(self, model, news):
        pass


class World:
    def __init__(self, seed, stack):
        self.random, self.names, self.hosts = random.Random(seed), map("r{}".format, count()), []
        self.jobs, self.cut = {}, []
        self.fleet, self.hanging = Fleet(), set()
        self.wanted = DesiredModel("m", SpecStore(), self.fleet.core.datastore, self.fleet.core.queues)
        self._stack, self._unheard = stack, set()

    async def add_host(self, replicas, gpus):
        self.hosts.append(host := Host(self, replicas, gpus))
        self._stack.push_async_callback(lambda: cancel_and_wait(*host.model.stop()))
        await self._stack.enter_async_context(background(host.model.run()))
        await _settle()
        return host

    def set_state(self, job, state):
        job.state = state
        if state:
            self.jobs[job.name] = job
            self.fleet.join(job.name, state=state)
        else:
            del self.jobs[job.name]
            self.fleet.leave(job.name)

    def serving(self):
        return sorted(job.weights for job in self.jobs.values() if job.state == READY)

    def restart_scheduler(self):
        self.wanted, self._unheard = (
            DesiredModel("m", SpecStore(), self.fleet.core.datastore, self.fleet.core.queues),
            set(self.hosts),
        )
        for host in self.hosts:
            host.plans.clear()
            host.reports.clear()

    def _next_spec(self):
        store, version = self.wanted._store, self.wanted.spec.version + 100
        store.offer(store.draft(ModelSpec, "m", 1000 * version))
        return self.wanted.spec

    def scale(self, replicas):
        fixed = Scaling(min_replicas=replicas, max_replicas=replicas, scale_down_after_s=1)
        self._next_spec().scaling.CopyFrom(fixed)

    def roll_out(self, weights, flags=(), ready_timeout_s=1e6):
        spec = self._next_spec()
        spec.previous.CopyFrom(spec.revision)
        spec.revision.CopyFrom(
            Revision(id=spec.version, weights=weights, flags=flags, ready_timeout_s=ready_timeout_s)
        )

    async def step(self):
        """One thing happens, at random, and the scheduler looks."""
        host, kind = self.random.choice(self.hosts), self.random.randrange(5)
        if kind == 0:
            host.reports.append(_model_report(host.model, host.gpus - len(host.placed)))
        elif kind == 1:
            while host.reports:
                self.wanted.hear(self.hosts.index(host), host.reports.popleft(), reconnected=False)
                self._unheard.discard(host)
        elif kind == 2 and host.plans:
            host.model.follow(host.plans.popleft())
        elif kind > 2 and self.jobs:
            job = self.jobs[self.random.choice(sorted(self.jobs))]
            if job.state == DRAINING:
                self.set_state(job, DRAINED)
            elif job.weights not in self.hanging:
                job.loaded.set()
        await _settle()
        self.fleet.now += 0.1
        for index, plan in self.wanted.review(self.fleet.now, settling=bool(self._unheard)).items():
            self.hosts[index].plans.append(plan)
        for name in self.wanted.to_drain:
            self.set_state(self.jobs[name], DRAINING)

    async def until(self, condition, each=lambda: None):
        for _ in range(5000):
            await self.step()
            each()
            assert not self.cut, "a replica was stopped before it had drained"
            if condition():
                return
        raise AssertionError(f"it is stuck at {self.wanted.progress}")

    def has_settled_on(self, serving):
        progress = self.wanted.progress
        quiet = progress.supervisors == len(self.hosts) and not progress.rolling and self.wanted.is_held
        exact = len(progress.units) == progress.wanted_replicas and len(self.jobs) == len(serving)
        return quiet and exact and self.serving() == serving


async def _settle():
    """Until no task is left to run."""
    await asyncio.sleep(0)
    for _ in range(30):
        if not asyncio.get_running_loop()._ready:
            break
        await asyncio.sleep(0)


@asynccontextmanager
async def world_of(*hosts, seed=0):
    """Each host is its own count of replicas, and its GPUs. It enters when they are all ready."""
    async with AsyncExitStack() as stack:
        world = World(seed, stack)
        for replicas, gpus in hosts:
            await world.add_host(replicas, gpus)
        world.restart_scheduler()
        await world.until(lambda: world.has_settled_on(["old"] * sum(map(min, hosts))))
        yield world
