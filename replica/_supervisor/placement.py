"""Divides a machine among replicas: a set of GPUs each, or a share of the cores and the memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import psutil

from dpmesh._errors import UsageError
from dpmesh.replica._engine import Footprint
from dpmesh.replica._supervisor import gpus

_CPU_MEMORY_SHARE = 0.6  # of what is available; vLLM's front ends and the system need the rest


@dataclass(frozen=True)
class Machine:
    gpus: Sequence[str]
    cores: int
    available_memory_share: float
    environ: Mapping[str, str]

    @classmethod
    def inspect(cls, wanted_gpus: str | None) -> "Machine":
        memory = psutil.virtual_memory()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return cls(gpus.choose(wanted_gpus, os.environ), cores, memory.available / memory.total, os.environ)


@dataclass(frozen=True)
class Placement:
    label: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    gpus: Sequence[str] = ()


def place(footprint: Footprint, replicas: int | None, machine: Machine) -> tuple[list[Placement], list[str]]:
    """A placement for each replica, and the GPUs left over."""
    size = max(1, footprint.devices_per_replica)
    fit = len(machine.gpus) // size
    unused: list[str] = []
    if footprint.device == "cpu":
        placements = [_cpu_share(footprint, replicas or 1, machine)] * (replicas or 1)
    elif fit >= (replicas or 1):
        count = replicas or fit
        placements = [_on_gpus(machine.gpus[i * size : (i + 1) * size], machine) for i in range(count)]
        unused = list(machine.gpus[count * size :])
    elif footprint.device == "none":
        placements = [Placement()] * (replicas or 1)
    else:
        have = f"{len(machine.gpus)} ({', '.join(machine.gpus)})" if machine.gpus else "none"
        raise UsageError(
            f"{replicas or 1} replica(s) of {size} GPU(s) each need {(replicas or 1) * size} GPU(s), but the "
            f"usable GPUs are {have}; check --replicas, --gpus and {gpus.VISIBLE}"
        )
    used = list(machine.gpus[: len(placements) * size])
    if footprint.device == "gpu" and len(set(used)) < len(used) and not footprint.memory_is_set:
        raise UsageError("replicas that share a GPU need --gpu-memory-utilization, or the first takes it all")
    if footprint.seed is not None:  # repeatable, and still different on each replica
        seeds = (["--seed", str(footprint.seed + index)] for index in range(len(placements)))
        placements = [replace(p, flags=[*p.flags, *seed]) for p, seed in zip(placements, seeds, strict=True)]
    return placements, unused


def _on_gpus(names: Sequence[str], machine: Machine) -> Placement:
    if len(set(names)) < len(names):
        raise UsageError(f"one replica would get the same GPU twice ({','.join(names)}); check --gpus")
    env = {gpus.VISIBLE: ",".join(names)}
    if gpus.VISIBLE not in machine.environ:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # the order in which the driver numbered them
    return Placement(f"GPU {','.join(names)}", env, gpus=names)


def _cpu_share(footprint: Footprint, replicas: int, machine: Machine) -> Placement:
    """Left alone, each of vLLM's CPU workers would bind the same cores and claim most of the memory."""
    workers = replicas * max(1, footprint.devices_per_replica)
    defaults = {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(max(1, machine.cores // workers)),
    }
    env = {name: machine.environ.get(name, value) for name, value in defaults.items()}
    flags = []
    if not footprint.memory_is_set and "VLLM_CPU_KVCACHE_SPACE" not in machine.environ:
        share = _CPU_MEMORY_SHARE * machine.available_memory_share / workers
        flags = ["--gpu-memory-utilization", f"{share:.4f}"]  # on a CPU, it is the share of main memory
    return Placement(f"CPU, {env['OMP_NUM_THREADS']} thread(s)", env, flags)
