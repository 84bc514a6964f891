"""The launcher that runs replicas as this process's children, on this host's GPUs."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._limits import MAX_REPLICAS_PER_HOST
from dpmesh._process.child import Command, running_together
from dpmesh._process.slot import Process
from dpmesh._supervisor.launcher import Setup
from dpmesh._supervisor.local import gpus
from dpmesh._supervisor.local.allotment import fit, inspect, room_for
from dpmesh._supervisor.local.footprint import find_footprint
from dpmesh._supervisor.local.placement import Machine, Placement
from dpmesh._supervisor.local.shares import Claim, Shares
from dpmesh.replica._engines.engine import EngineSpec, Footprint

_CHECKS_AT_ONCE = 4  # each imports vLLM
_POLL_INTERVAL_S = 0.25


@dataclass(frozen=True)
class _Recipe:
    spec: EngineSpec  # with its served name, and only the flags that go to the engine
    footprint: Footprint
    share: float | None
    machine: Machine

    @property
    def spans_hosts(self) -> bool:
        return len(self.footprint.ranks) < self.footprint.group_size


@dataclass(eq=False)
class _Seat:
    placement: Placement
    claims: ExitStack = field(default_factory=ExitStack)


async def _check(model: ModelConfig, setup: Setup, log_name: str) -> _Recipe:
    spec, share, machine = inspect(model)
    with model.located():
        footprint = await find_footprint(spec, setup.log(log_name))
    return _Recipe(replace(spec, name=footprint.model_name), footprint, share, machine)


@asynccontextmanager
async def launching(models: Sequence[ModelConfig], setup: Setup) -> AsyncIterator[list["LocalLauncher"]]:
    """Refuses models whose first replicas do not fit beside what this user's other models hold."""
    checking = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def check(index: int) -> _Recipe:
        async with checking:
            return await _check(models[index], setup, f"flags-{index}")

    outcomes = await asyncio.gather(*map(check, range(len(models))), return_exceptions=True)
    launchers: list[LocalLauncher] = []
    for model, outcome in zip(models, outcomes, strict=True):
        if isinstance(outcome, BaseException):
            raise outcome
        if (name := outcome.spec.name) in (launcher.spec.name for launcher in launchers):
            raise UsageError(model.locate(f"two models are served as {name!r}; give one of them a name"))
        launchers.append(LocalLauncher(model, outcome, setup, 1 / len(models)))
    with ExitStack() as stack:
        # Those that name their GPUs go first, and the others take what is left.
        for launcher in sorted(launchers, key=lambda launcher: launcher.model.gpus is None):
            stack.callback(launcher.close)
            await launcher.reserve()
        yield launchers


def unused_gpus(launchers: Sequence["LocalLauncher"]) -> list[str]:
    """The GPUs that are allowed and idle. There are none if a model may still grow onto them."""
    if any(launcher.replicas < launcher.scaling.max_replicas for launcher in launchers):
        return []
    used = {gpu for launcher in launchers for seat in launcher.seats for gpu in seat.placement.gpus}
    usable = dict.fromkeys(gpu for launcher in launchers for gpu in launcher.recipe.machine.gpus)
    return [gpu for gpu in usable if gpu not in used] if used else []


class LocalLauncher:
    def __init__(self, model: ModelConfig, recipe: _Recipe, setup: Setup, memory_part: float) -> None:
        self.model, self.recipe, self.setup = model, recipe, setup
        self.spec = replace(model.spec, name=recipe.spec.name)
        self.replicas, self.scaling = 0, ModelConfig(model.spec).counts(1)[1]
        self.shares = Shares(recipe.spec.engine, gpus.installed() if recipe.machine.gpus else {})
        self.seats: set[_Seat] = set()
        self._reserved: list[_Seat] = []  # for the first jobs
        self._checked = [(self.spec, recipe)]  # the last two, so that a rollback need not ask the engine
        self._memory_part = memory_part  # of a CPU's main memory
        self._line = asyncio.Lock()

    async def reserve(self) -> None:
        model, recipe = self.model, self.recipe
        async with self.shares.deciding():
            with model.located():
                count = model.replicas or (model.max_replicas and max(1, model.min_replicas or 0))
                placements, claims = self._fit(recipe, replace(model, replicas=count), recipe.machine)
                self.replicas, self.scaling = model.counts(len(placements))
                if recipe.spans_hosts and (self.scaling.min_replicas, self.scaling.max_replicas) != (1, 1):
                    raise UsageError(
                        "--min-replicas and --max-replicas cannot scale a group that spans hosts"
                    )
                # Replicas on a CPU leave cores and memory for those that may follow.
                if self.replicas > len(placements) or recipe.footprint.device == "cpu":
                    count = self.scaling.max_replicas if recipe.footprint.device == "cpu" else self.replicas
                    placements, claims = self._fit(recipe, replace(model, replicas=count), recipe.machine)
            self._reserved = [self._take(placement, claims) for placement in placements[: self.replicas]]

    def close(self) -> None:
        for seat in list(self.seats):
            self.vacate(seat)

    async def revise(self, spec: EngineSpec) -> None:
        recipe = next((recipe for known, recipe in self._checked if known == spec), None)
        if recipe is None:
            recipe = await _check(ModelConfig(spec, 1, self.model.gpus), self.setup, "flags-rollout")
            if recipe.spans_hosts:
                raise UsageError("a rollout cannot start a group that spans hosts")
            self._fit(recipe, ModelConfig(spec, 1), recipe.machine, held=[])  # on an empty host, at least
            self._checked = [*(each for each in self._checked if each[1] is self.recipe), (spec, recipe)]
        self.recipe = recipe

    async def spare(self) -> int:
        async with self.shares.deciding():
            return self._room(self.recipe)

    def job(self, name: str, index: int) -> "_LocalJob":
        return _LocalJob(self, name, index, self._reserved.pop(0) if self._reserved else None)

    async def find_seat(self, recipe: _Recipe, index: int, waiting_for: Callable[[str], None]) -> _Seat:
        size, seed = max(1, recipe.footprint.devices_per_replica), recipe.footprint.seed
        own = replace(
            recipe, footprint=replace(recipe.footprint, seed=None if seed is None else seed + index)
        )
        need = f"room on {size} GPU(s) of {socket.gethostname()}"
        if self._line.locked():
            waiting_for(need)
        async with self._line:  # so that only one looks
            while True:
                async with self.shares.deciding():
                    if self._room(recipe):
                        placements, claims = self._fit(own, *self._next_part(recipe))
                        return self._take(placements[0], claims)
                waiting_for(need)
                await asyncio.sleep(_POLL_INTERVAL_S)

    def vacate(self, seat: _Seat) -> None:
        self.seats.discard(seat)
        seat.claims.close()

    def _next_part(self, recipe: _Recipe) -> tuple[ModelConfig, Machine]:
        """On a CPU, a replica shares the memory that is free now with those that may follow it."""
        if recipe.footprint.device != "cpu":
            return ModelConfig(recipe.spec, 1), recipe.machine
        to_come = max(1, self.scaling.max_replicas - len(self.seats))
        machine = Machine.inspect(self.model.gpus)
        cores = machine.cores * to_come // (to_come + len(self.seats))
        return ModelConfig(recipe.spec, to_come), replace(machine, cores=cores)

    def _room(self, recipe: _Recipe) -> int:
        held = self.shares.claims(recipe.machine.gpus) if recipe.machine.gpus else []
        room = room_for(recipe.footprint, recipe.share, recipe.machine, held)
        limit = 1 if recipe.spans_hosts else MAX_REPLICAS_PER_HOST
        return int(max(0, min(room, limit - len(self.seats))))

    def _fit(
        self, recipe: _Recipe, model: ModelConfig, machine: Machine, held: Sequence[Claim] | None = None
    ) -> tuple[list[Placement], list[Claim]]:
        machine = replace(machine, available_memory_share=machine.available_memory_share * self._memory_part)
        held = self.shares.claims(machine.gpus) if held is None else held
        return fit(model, recipe.footprint, recipe.share, machine, held)

    def _take(self, placement: Placement, claims: Sequence[Claim]) -> _Seat:
        seat = _Seat(placement)
        if placement.gpus:
            seat.claims.enter_context(self.shares.holding(claims[0]._replace(gpu=g) for g in placement.gpus))
        self.seats.add(seat)
        return seat


class _LocalJob:
    def __init__(self, launcher: LocalLauncher, name: str, index: int, seat: _Seat | None) -> None:
        self._launcher, self._recipe, self._index, self._seat = launcher, launcher.recipe, index, seat
        self._name = name
        self.host = socket.gethostname()
        self._settle(seat.placement if seat else Placement())

    def _settle(self, placement: Placement) -> None:
        self._processes = placement.processes(self._name)
        self.logs = {replica_id: self._launcher.setup.log(replica_id) for replica_id in self._processes}
        self.label = placement.label

    def _command(self, replica_id: str) -> Command:
        spec, own = self._recipe.spec, self._processes[replica_id]
        spec = replace(spec, flags=[*spec.flags, *own.flags])
        return self._launcher.setup.replica_command(spec, replica_id, own.env)

    @asynccontextmanager
    async def start(self, waiting_for: Callable[[str], None]) -> AsyncIterator[Process]:
        """It keeps the turn to load on its GPUs until it is up, or its processes are gone."""
        if not self._seat:
            self._seat = await self._launcher.find_seat(self._recipe, self._index, waiting_for)
            self._settle(self._seat.placement)
        waiting_for("")
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._launcher.shares.turn_to_load(self._seat.placement.gpus))
            commands = [(self._command(replica_id), log) for replica_id, log in self.logs.items()]
            async with running_together(commands, on_up=turn.aclose) as children:
                yield children

    async def release(self) -> None:
        if self._seat:
            self._launcher.vacate(self._seat)
