"""The launcher that runs replicas as this process's children, on this host's GPUs."""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._limits import MAX_REPLICAS_PER_HOST
from dpmesh._process.child import Command, running_together
from dpmesh._process.memory import free_memory
from dpmesh._process.slot import Process
from dpmesh._supervisor.local import gpus
from dpmesh._supervisor.local.allotment import fit, inspect, room_for
from dpmesh._supervisor.local.footprint import find_footprint
from dpmesh._supervisor.local.placement import Machine, Placement
from dpmesh._supervisor.local.shares import Claim, GpuShares
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh.replica._control.turn import LOCKS_VARIABLE
from dpmesh.replica._engines.engine import EngineSpec, Footprint

_CHECKS_AT_ONCE = 4  # each imports vLLM
_POLL_INTERVAL_S = 0.25


@dataclass(frozen=True)
class _CheckedModel:
    """A model whose flags the engine has accepted, and what each replica of it needs."""

    spec: EngineSpec  # with its served name, and only the flags that go to the engine
    footprint: Footprint
    share: float | None
    machine: Machine

    @property
    def spans_hosts(self) -> bool:
        return len(self.footprint.ranks) < self.footprint.group_size

    @property
    def processes(self) -> int:
        """Of one unit on this host. Each has its own share of KV."""
        return len(self.footprint.ranks) or 1

    @property
    def kv_gib(self) -> float:
        return self.processes * self.spec.allocated_gib


@dataclass(eq=False)
class _Place:
    """The GPUs or cores that one unit holds, with the claims that keep other supervisors off them."""

    placement: Placement
    claims: ExitStack = field(default_factory=ExitStack)


class _KvBudget:
    """The host memory that was free at the start, less what the units of all models have for --kv-share."""

    def __init__(self) -> None:
        self.free = free_memory()
        self.taken: dict[_Place, float] = {}  # in GiB

    def room(self, gib: float) -> float:
        """For how many more units of this size."""
        return (self.free.gib - sum(self.taken.values())) // gib if gib else math.inf


async def _check(model: ModelConfig, mesh: MeshProcesses, log_name: str) -> _CheckedModel:
    spec, share, machine = inspect(model)
    with model.located():
        footprint = await find_footprint(spec, machine.gpus, mesh.log(log_name))
        machine = machine.as_seen_by(footprint, model.gpus)
    return _CheckedModel(replace(spec, name=footprint.model_name), footprint, share, machine)


@asynccontextmanager
async def launching(mesh: MeshProcesses) -> AsyncIterator[list["LocalLauncher"]]:
    """Refuses models whose first replicas do not fit beside what this user's other models hold."""
    models, checking = mesh.config.models, asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def check(index: int) -> _CheckedModel:
        async with checking:
            return await _check(models[index], mesh, f"flags-{index}")

    outcomes = await asyncio.gather(*map(check, range(len(models))), return_exceptions=True)
    launchers: list[LocalLauncher] = []
    budget = _KvBudget()
    for model, outcome in zip(models, outcomes, strict=True):
        if isinstance(outcome, BaseException):
            raise outcome
        for other in launchers:
            if other.spec.name == outcome.spec.name:
                raise UsageError(model.locate(model.clash(outcome.footprint.model_name, other.model)))
        launchers.append(LocalLauncher(model, outcome, mesh, 1 / len(models), budget))
    with ExitStack() as stack:
        # Those that name their GPUs go first, and the others take what is left.
        for launcher in sorted(launchers, key=lambda launcher: launcher.model.gpus is None):
            stack.callback(launcher.close)
            await launcher.reserve()
        sharing = sum(each.replicas * each.checked.processes for each in launchers if each.checked.kv_gib)
        budget.free.require(sum(budget.taken.values()), f"{sharing} replica(s)")
        yield launchers


def unused_gpus(launchers: Sequence["LocalLauncher"]) -> list[str]:
    """The GPUs that are allowed and idle. There are none if a model may still grow onto them."""
    if any(launcher.replicas < launcher.scaling.max_replicas for launcher in launchers):
        return []
    used = {gpu for launcher in launchers for place in launcher.places for gpu in place.placement.gpus}
    usable = dict.fromkeys(gpu for launcher in launchers for gpu in launcher.checked.machine.gpus)
    return [gpu for gpu in usable if gpu not in used] if used else []


class LocalLauncher:
    """The launcher of one model's replicas on this host."""

    def __init__(
        self,
        model: ModelConfig,
        checked: _CheckedModel,
        mesh: MeshProcesses,
        memory_part: float,
        budget: _KvBudget,
    ) -> None:
        self.model, self.checked, self.mesh = model, checked, mesh
        self.spec = replace(model.spec, name=checked.spec.name)
        self.replicas, self.scaling = 0, ModelConfig(model.spec).counts(1)[1]
        uuids, sleeper = gpus.installed() if checked.machine.gpus else {}, self.spec.name
        self.shares = GpuShares(checked.spec.engine, uuids, sleeper if model.sleep_after_s else None)
        self.places: set[_Place] = set()
        self._reserved: list[_Place] = []  # for the first jobs
        self._recent = [(self.spec, checked)]  # the last two, so that a rollback need not ask the engine
        self._memory_part = memory_part  # of a CPU's main memory
        self._budget = budget
        self._queue = asyncio.Lock()

    async def reserve(self) -> None:
        model, checked = self.model, self.checked
        async with self.shares.deciding():
            with model.located():
                count = model.replicas or (model.max_replicas and max(1, model.min_replicas or 0))
                placements, claims = self._fit(checked, replace(model, replicas=count), checked.machine)
                self.replicas, self.scaling = model.counts(len(placements))
                if checked.spans_hosts and (self.scaling.min_replicas, self.scaling.max_replicas) != (1, 1):
                    raise UsageError(
                        "--min-replicas and --max-replicas cannot scale a group that spans hosts"
                    )
                # Replicas on a CPU leave cores and memory for those that may follow.
                if self.replicas > len(placements) or checked.footprint.device == "cpu":
                    count = self.scaling.max_replicas if checked.footprint.device == "cpu" else self.replicas
                    placements, claims = self._fit(checked, replace(model, replicas=count), checked.machine)
            self._reserved = [
                self._take(checked, placement, claims) for placement in placements[: self.replicas]
            ]

    def close(self) -> None:
        for place in list(self.places):
            self.release(place)

    def start_afresh(self, replicas: int) -> None:
        self.close()
        self.replicas, self._reserved = replicas, []

    async def revise(self, spec: EngineSpec) -> None:
        checked = next((checked for known, checked in self._recent if known == spec), None)
        if checked is None:
            checked = await _check(ModelConfig(spec, 1, self.model.gpus), self.mesh, "flags-rollout")
            if checked.spans_hosts:
                raise UsageError("a rollout cannot start a group that spans hosts")
            self._fit(checked, ModelConfig(spec, 1), checked.machine, held=[])  # on an empty host, at least
            self._budget.free.require(checked.kv_gib, f"{checked.processes} replica(s)")
            self._recent = [*(each for each in self._recent if each[1] is self.checked), (spec, checked)]
        self.checked = checked

    async def spare(self) -> int:
        async with self.shares.deciding():
            return self._room(self.checked)

    def job(self, name: str, index: int) -> "_LocalJob":
        return _LocalJob(self, name, index, self._reserved.pop(0) if self._reserved else None)

    async def find_place(
        self, checked: _CheckedModel, index: int, waiting_for: Callable[[str], None]
    ) -> _Place:
        size, seed = max(1, checked.footprint.devices_per_replica), checked.footprint.seed
        footprint = replace(checked.footprint, seed=None if seed is None else seed + index)
        own = replace(checked, footprint=footprint)
        need = f"room on {size} GPU(s) of {socket.gethostname()}"
        need += f", and {checked.kv_gib:g} GiB of its memory" if checked.kv_gib else ""
        if self._queue.locked():
            waiting_for(need)
        async with self._queue:  # so that only one looks
            while True:
                async with self.shares.deciding():
                    if self._room(checked):
                        placements, claims = self._fit(own, *self._next_part(checked))
                        return self._take(checked, placements[0], claims)
                waiting_for(need)
                await asyncio.sleep(_POLL_INTERVAL_S)

    def release(self, place: _Place) -> None:
        self.places.discard(place)
        self._budget.taken.pop(place, None)
        place.claims.close()

    def _next_part(self, checked: _CheckedModel) -> tuple[ModelConfig, Machine]:
        """On a CPU, a replica shares the memory that is free now with those that may follow it."""
        if checked.footprint.device != "cpu":
            return ModelConfig(checked.spec, 1), checked.machine
        to_come = max(1, self.scaling.max_replicas - len(self.places))
        machine = Machine.inspect(self.model.gpus)
        cores = machine.cores * to_come // (to_come + len(self.places))
        return ModelConfig(checked.spec, to_come), replace(machine, cores=cores)

    def _room(self, checked: _CheckedModel) -> int:
        held = self.shares.claims(checked.machine.gpus) if checked.machine.gpus else []
        room = room_for(checked.footprint, checked.share, checked.machine, held)
        limit = 1 if checked.spans_hosts else MAX_REPLICAS_PER_HOST
        return int(max(0, min(room, self._budget.room(checked.kv_gib), limit - len(self.places))))

    def _fit(
        self,
        checked: _CheckedModel,
        model: ModelConfig,
        machine: Machine,
        held: Sequence[Claim] | None = None,
    ) -> tuple[list[Placement], list[Claim]]:
        machine = replace(machine, available_memory_share=machine.available_memory_share * self._memory_part)
        held = self.shares.claims(machine.gpus) if held is None else held
        return fit(model, checked.footprint, checked.share, machine, held)

    def _take(self, checked: _CheckedModel, placement: Placement, claims: Sequence[Claim]) -> _Place:
        place = _Place(placement)
        if placement.gpus:
            place.claims.enter_context(self.shares.holding(claims[0]._replace(gpu=g) for g in placement.gpus))
        self.places.add(place)
        self._budget.taken[place] = checked.kv_gib
        return place


class _LocalJob:
    """One unit on this host, whose processes are children of the supervisor."""

    def __init__(self, launcher: LocalLauncher, name: str, index: int, place: _Place | None) -> None:
        self._launcher, self._checked = launcher, launcher.checked
        self._name, self._index, self._place = name, index, place
        self.host = socket.gethostname()
        self._settle(place.placement if place else Placement())

    def _settle(self, placement: Placement) -> None:
        self._processes = placement.processes(self._name)
        self.logs = {replica_id: self._launcher.mesh.log(replica_id) for replica_id in self._processes}
        self.label, self._turn_locks = placement.label, self._launcher.shares.turn_locks(placement.gpus)

    def _command(self, replica_id: str) -> Command:
        spec, own = self._checked.spec, self._processes[replica_id]
        model, is_on_gpu = self._launcher.model, self._checked.footprint.device == "gpu"
        needed = ["--enable-sleep-mode"] if model.sleep_after_s and is_on_gpu else []
        spec = replace(spec, flags=[*spec.flags, *own.flags, *needed])
        env = {**own.env, LOCKS_VARIABLE: self._turn_locks} if self._turn_locks else own.env
        return self._launcher.mesh.replica_command(spec, replica_id, env, model)

    @asynccontextmanager
    async def start(self, waiting_for: Callable[[str], None]) -> AsyncIterator[Process]:
        """Starts the unit. Nothing else loads on its GPUs until it is up, or its processes are gone."""
        if not self._place:
            self._place = await self._launcher.find_place(self._checked, self._index, waiting_for)
            self._settle(self._place.placement)
        waiting_for("")
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._launcher.shares.turn_to_load(self._place.placement.gpus))
            commands = [(self._command(replica_id), log) for replica_id, log in self.logs.items()]
            async with running_together(commands, on_up=turn.aclose) as children:
                yield children

    async def release(self) -> None:
        if self._place:
            self._launcher.release(self._place)
