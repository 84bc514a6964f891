"""Decides where each model's replicas run, given what this user's other models already hold."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from dpmesh._config.engine import flag_value
from dpmesh._config.flags import without_flags
from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._supervisor.local.placement import Machine, Placement, place
from dpmesh._supervisor.local.shares import Claim
from dpmesh.replica._engines.engine import EngineSpec, Footprint, engine_module

_ROUNDING = 1e-9


def inspect(model: ModelConfig) -> tuple[EngineSpec, float | None, Machine]:
    """Finds, without asking the engine, the flags that go to it, its share of a GPU and the GPUs allowed."""
    with model.located():
        engine_module(model.spec.engine)
        spec, share = model.spec, flag_value(model.spec.flags, "gpu-memory-utilization", float, None)
        if share is not None and not 0 < share <= 1:
            raise UsageError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share:g}")
        if spec.engine == "sim":
            spec = replace(spec, flags=without_flags(spec.flags, "gpu-memory-utilization"))
        return spec, share, Machine.inspect(model.gpus)


def most_replicas(model: ModelConfig) -> int:
    """As many as its command line allows on this host, before the engine has been asked."""
    sizes = (flag_value(model.spec.flags, f"{kind}-parallel-size", int, 1) for kind in ("tensor", "pipeline"))
    by_gpus = len(Machine.inspect(model.gpus).gpus) // max(1, math.prod(sizes))
    return model.max_replicas or model.replicas or by_gpus


def fit(
    model: ModelConfig, footprint: Footprint, share: float | None, machine: Machine, held: Sequence[Claim]
) -> tuple[list[Placement], list[Claim]]:
    """Refuses shares that add up past a whole GPU. Without a share, a replica takes all of its GPUs.

    That holds with a KV cache of a stated size too, since vLLM then starts only if 92% of the GPU is free.
    """
    size, names = max(1, footprint.devices_per_replica), machine.gpus
    needed = share or 1.0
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


def room_for(footprint: Footprint, share: float | None, machine: Machine, held: Sequence[Claim]) -> float:
    """How many more replicas `fit` would find GPUs for."""
    if footprint.device != "gpu" and not (share and machine.gpus):
        return math.inf
    needed, size = share or 1.0, max(1, footprint.devices_per_replica)
    room = [1 - sum(claim.share for claim in held if claim.gpu == gpu) for gpu in set(machine.gpus)]
    places = sorted(int((free + _ROUNDING) / needed) for free in room)
    # A replica takes each of its GPUs once, so the roomiest few may have places that nothing can use.
    return min(sum(places[: max(0, len(places) - skipped)]) // (size - skipped) for skipped in range(size))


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
