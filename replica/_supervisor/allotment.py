"""Decides where each model's replicas run, given what this user's other models already hold."""

import argparse
import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice

from dpmesh._errors import UsageError
from dpmesh.replica._engine import EngineSpec, Footprint, engine_module
from dpmesh.replica._supervisor import gpus
from dpmesh.replica._supervisor.footprint import find_footprint
from dpmesh.replica._supervisor.log import Log
from dpmesh.replica._supervisor.placement import Machine, Placement, place
from dpmesh.replica._supervisor.shares import Claim, Shares

_SHARE_FLAGS = ("--gpu-memory-utilization", "--gpu_memory_utilization")
_UNKNOWN_SHARE = 0.01  # for a model that sets its memory in some other way, which only vLLM can check
_CHECKS_AT_ONCE = 4  # each imports vLLM
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Wanted:
    spec: EngineSpec
    replicas: int | None = None
    gpus: str | None = None
    locate: Callable[[str], str] = str  # adds to an error's message where its cause was written


@dataclass(frozen=True)
class Allotment:
    spec: EngineSpec  # with its served name
    placements: Sequence[Placement]
    shares: Shares


def inspect(model: Wanted) -> tuple[EngineSpec, float | None, Machine]:
    """What needs no engine to find: the flags that go to it, its share of each GPU, and the GPUs allowed."""
    with _located(model):
        engine_module(model.spec.engine)
        share, other_flags = _memory_share(model.spec.flags)
        spec = replace(model.spec, flags=other_flags) if model.spec.engine == "sim" else model.spec
        return spec, share, Machine.inspect(model.gpus)


@asynccontextmanager
async def allotting(
    models: Sequence[Wanted], log: Callable[[str], Log]
) -> AsyncIterator[tuple[list[Allotment], list[str]]]:
    """Holds the GPUs until the block ends. Gives an allotment for each model, and the unused GPUs."""
    specs, shares, machines = zip(*map(inspect, models), strict=True)
    checking = asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def check(index: int) -> Footprint:
        async with checking:
            return await find_footprint(specs[index], log(f"flags-{index}"))

    outcomes = await asyncio.gather(*map(check, range(len(models))), return_exceptions=True)
    footprints: list[Footprint] = []
    for model, outcome in zip(models, outcomes, strict=True):
        with _located(model):
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome.model_name in (footprint.model_name for footprint in footprints):
                raise UsageError(f"two models are served as {outcome.model_name!r}; give one of them a name")
            footprints.append(outcome)

    async with AsyncExitStack() as stack:
        uuids = gpus.installed() if any(machine.gpus for machine in machines) else {}
        allotments = {}
        # Those that name their GPUs go first, and the others take what is left.
        for index in sorted(range(len(models)), key=lambda index: models[index].gpus is None):
            spec, machine = replace(specs[index], name=footprints[index].model_name), machines[index]
            machine = replace(machine, available_memory_share=machine.available_memory_share / len(models))
            book = Shares(spec.engine, uuids)
            async with book.deciding():
                with _located(models[index]):
                    held = book.claims(machine.gpus)
                    placements, claims = fit(models[index], footprints[index], shares[index], machine, held)
                stack.enter_context(book.holding(claims))
            allotments[index] = Allotment(spec, placements, book)
        used = {
            gpu for each in allotments.values() for placement in each.placements for gpu in placement.gpus
        }
        usable = dict.fromkeys(gpu for machine in machines for gpu in machine.gpus) if used else {}
        yield [allotments[index] for index in sorted(allotments)], [gpu for gpu in usable if gpu not in used]


def fit(
    model: Wanted, footprint: Footprint, share: float | None, machine: Machine, held: Sequence[Claim]
) -> tuple[list[Placement], list[Claim]]:
    """Refuses shares that add up past a whole GPU. Without a share, a replica takes all of its GPUs."""
    size, names = max(1, footprint.devices_per_replica), machine.gpus
    needed = share or (_UNKNOWN_SHARE if footprint.memory_is_set else 1.0)
    as_listed = model.gpus is not None and (model.replicas is None or len(set(names)) < len(names))
    if not as_listed and len(names) >= size:
        # If they do not fit, the plainest layout is the one whose refusal is easiest to understand.
        plainest = list(islice(cycle(names), model.replicas * size)) if share and model.replicas else names
        names = _roomiest(names, held, size, model.replicas, needed) or plainest
    placements, _ = place(footprint, model.replicas, replace(machine, gpus=names))
    claims = [Claim(gpu, needed, footprint.model_name) for placement in placements for gpu in placement.gpus]
    if footprint.device == "gpu" or share:
        for gpu in dict.fromkeys(claim.gpu for claim in claims):
            _check_room([claim for claim in (*held, *claims) if claim.gpu == gpu])
    return placements, claims


def _roomiest(
    names: Sequence[str], held: Sequence[Claim], size: int, replicas: int | None, needed: float
) -> list[str]:
    """`size` GPUs for each replica, or none if they do not fit. Without a count, none is used twice."""
    room = {gpu: 1 - sum(claim.share for claim in held if claim.gpu == gpu) for gpu in names}
    chosen: list[str] = []
    while len(chosen) < size * (replicas or math.inf):
        fitting = [gpu for gpu in room if room[gpu] >= needed - _ROUNDING]
        if len(fitting) < size:
            return [] if replicas else chosen
        for gpu in sorted(sorted(fitting, key=lambda gpu: -room[gpu])[:size], key=names.index):
            chosen.append(gpu)
            room[gpu] -= needed if replicas else math.inf
    return chosen


def _check_room(claims: Sequence[Claim]) -> None:
    if (total := sum(claim.share for claim in claims)) <= 1 + _ROUNDING:
        return
    parts = [
        f"{claim.model!r} {'all of it' if claim.share == 1 else claim.share}" + f" x {count}" * (count > 1)
        for claim, count in Counter(claims).items()
    ]
    raise UsageError(
        f"the shares of GPU {claims[0].gpu} add up to {total:.3g} ({', '.join(parts)}): give each model a "
        "gpu_memory_utilization so that they add up to less than 1, or use other GPUs"
    )


def _memory_share(flags: Sequence[str]) -> tuple[float | None, list[str]]:
    """The share that the flags ask for, and the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(*_SHARE_FLAGS, type=float, dest="share")
    try:
        args, others = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise UsageError(f"{_SHARE_FLAGS[0]}: {error.message}") from None
    if args.share is not None and not 0 < args.share <= 1:
        raise UsageError(f"{_SHARE_FLAGS[0]} must be above 0 and at most 1, not {args.share:g}")
    return args.share, others


@contextmanager
def _located(model: Wanted) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(model.locate(str(error))) from None
