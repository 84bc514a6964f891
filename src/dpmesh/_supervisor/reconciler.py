"""Compares the plan for one model with the units that run, and has a launcher close the gap."""

import asyncio
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Protocol

from dpmesh._config.engine import EngineSpec
from dpmesh._config.flags import merge_flags
from dpmesh._config.model import declared_names
from dpmesh._errors import StartError, one_line
from dpmesh._lifecycle import READY
from dpmesh._process.log import Log
from dpmesh._process.slot import START_ATTEMPTS, Slot
from dpmesh._supervisor.launcher import Job, Launcher
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.v1.operations_pb2 import ModelPlan
from dpmesh.v1.spec_pb2 import ModelSpec, Revision, StatedSlo

LEAVE_LIMIT_S = 600.0  # for a leaving unit's requests to finish, before it gets SIGTERM
KEPT_LOGS = 32  # of replicas that have left


@dataclass(eq=False)
class Unit:
    """A replica, or a group of ranks that start and stop together, as its supervisor tracks it."""

    job: Job
    slot: Slot
    index: int
    revision: int
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    empty: asyncio.Event = field(default_factory=asyncio.Event)


class Listener(Protocol):
    """Whoever a reconciler tells about changes to its model and its units."""

    def unit_changed(self, model: "Reconciler", unit: Unit) -> None:
        """A unit has changed its state or begun to leave. If it has gone, it is not in `model.units`."""

    def model_changed(self, model: "Reconciler", message: str) -> None: ...


class Reconciler:
    """The loop that starts and retires one model's units until they match the scheduler's plan."""

    def __init__(
        self, launcher: Launcher, names: Iterator[str], listener: Listener, silence_limit_s: float
    ) -> None:
        self.launcher = launcher
        self.name = launcher.spec.name or launcher.spec.model
        aliases = sorted(declared_names(launcher.spec)[1:])
        self.plan = ModelPlan(spec=ModelSpec(name=self.name), replicas=launcher.replicas, aliases=aliases)
        self.own_slo = StatedSlo()  # from the command line
        self.units: list[Unit] = []
        self.revision = 0  # that new units get
        self.revision_error = ""
        self.old_logs: deque[tuple[str, Log]] = deque()
        self.may_start = asyncio.Event()  # the mesh has been asked whether it wants something else
        self._names = names
        self._listener = listener
        self._silence_limit_s = silence_limit_s
        self._new_revision = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def resume(self, saved: ModelPlan) -> None:
        """Before `run`: starts from a spec of an earlier run, so that no unit ever has other weights."""
        self.plan.spec.CopyFrom(saved.spec)
        self.plan.aliases[:] = saved.aliases
        if saved.spec.revision.id:
            self._new_revision.set()

    async def run(self) -> None:
        """Raises if a unit's own task fails, as when its process cannot be started. `stop` must follow."""
        self._reconcile()
        await first_of(self._keep_revising(), self._until_broken())

    def stop(self) -> list[asyncio.Task[None]]:
        """Takes no more plans. The units stop when these tasks are cancelled."""
        self._broken.cancel()
        return list(self._tasks)

    def follow(self, plan: ModelPlan) -> None:
        if plan.spec.version < self.plan.spec.version or self._broken.done():
            return  # the next report will tell the scheduler
        old, self.plan = self.plan, plan
        if plan.spec.revision.id != old.spec.revision.id:
            self.revision_error = ""
            self._new_revision.set()
            error = plan.spec.rollout_error
            self._listener.model_changed(self, f"rolling back: {error}" if error else "following a rollout")
        if plan.replicas != old.replicas:
            self._listener.model_changed(self, f"the mesh wants {plan.replicas} replica(s) here")
        self._reconcile()
        self.may_start.set()

    def _reconcile(self) -> None:
        plan, target = self.plan, self.plan.spec.revision.id
        for unit in self.units:
            unstarted = not self.may_start.is_set() and unit.revision != target
            if unit.slot.name in plan.retire or unstarted:
                self._retire(unit)
            if unit.slot.name in plan.stop:
                unit.empty.set()
        staying = [unit for unit in self.units if not unit.leaving.is_set()]
        staying.sort(key=lambda unit: (unit.slot.state != READY, unit.revision != target, unit.index))
        wanted = plan.replicas + plan.surge
        for unit in staying[wanted:]:
            self._retire(unit)
        if self.revision == target:
            for _ in range(wanted - len(staying)):
                self._add()

    def _add(self) -> None:
        taken = {unit.index for unit in self.units if not unit.leaving.is_set()}
        name, index = next(self._names), next(index for index in count() if index not in taken)
        job = self.launcher.job(name, index)
        log = next(iter(job.logs.values()))
        slot = Slot(
            name, job.start, log, lambda _: self._changed(unit), START_ATTEMPTS, self._silence_limit_s
        )
        self.units.append(unit := Unit(job, slot, index, self.revision))
        task = asyncio.create_task(self._keep(unit))
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _retire(self, unit: Unit) -> None:
        if not unit.leaving.is_set():
            unit.leaving.set()
            self._changed(unit)

    def _changed(self, unit: Unit) -> None:
        if unit.leaving.is_set() and unit.slot.state != READY and not unit.slot.is_draining:
            unit.empty.set()
        self._listener.unit_changed(self, unit)

    async def _keep(self, unit: Unit) -> None:
        async def run() -> None:
            await self.may_start.wait()
            if not unit.empty.is_set():
                await unit.slot.run()

        async def leave() -> None:
            await unit.leaving.wait()
            await wait_up_to(unit.empty, LEAVE_LIMIT_S)

        try:
            await first_of(run(), leave())
        finally:
            await unit.job.release()
        self.units.remove(unit)
        self.old_logs += unit.job.logs.items()
        while len(self.old_logs) > KEPT_LOGS:
            self.old_logs.popleft()[1].remove()
        self._listener.unit_changed(self, unit)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._broken.done():
            self._broken.set_exception(error)

    async def _until_broken(self) -> None:
        await self._broken

    async def _keep_revising(self) -> None:
        while True:
            await self._new_revision.wait()
            self._new_revision.clear()
            await first_of(self._revise(self.plan.spec.revision), self._new_revision.wait())

    async def _revise(self, revision: Revision) -> None:
        try:
            await self.launcher.revise(revised(self.launcher.spec, revision))
        except StartError as error:
            if revision.id == self.plan.spec.revision.id:
                self.revision_error = one_line(str(error))
                self._listener.model_changed(self, f"cannot run the rollout here: {self.revision_error}")
        else:
            self.revision = revision.id
            self._reconcile()
            self._listener.model_changed(self, "")


def revised(spec: EngineSpec, revision: Revision) -> EngineSpec:
    flags = merge_flags(spec.flags, revision.flags, revision.without)
    return replace(spec, model=revision.weights or spec.model, flags=flags)
