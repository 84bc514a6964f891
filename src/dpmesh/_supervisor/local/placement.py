"""Divides a machine among replicas: a set of GPUs each, or a share of the cores and the memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import psutil

from dpmesh._errors import UsageError
from dpmesh._supervisor.local import gpus
from dpmesh._supervisor.local.gpus import VISIBLE
from dpmesh.replica._engines.engine import HOST_GPUS_VARIABLE, Footprint
from dpmesh.replica._engines.ranks import GROUP_FLAG

_CPU_MEMORY_SHARE = 0.6  # of what is available; vLLM's front ends and the system need the rest


@dataclass(frozen=True)
class Machine:
    """What this host has for replicas: the GPUs allowed, its cores and its free memory."""

    gpus: Sequence[str]
    cores: int
    available_memory_share: float
    environ: Mapping[str, str]
    gpu_count: int = 0  # of all that are allowed, whichever model has them
    selectors: Sequence[str] = (VISIBLE,)  # the variables that choose GPUs

    @classmethod
    def inspect(cls, wanted_gpus: str | None) -> "Machine":
        memory = psutil.virtual_memory()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        chosen, allowed = (gpus.choose(wanted, os.environ) for wanted in (wanted_gpus, None))
        return cls(chosen, cores, memory.available / memory.total, os.environ, len(allowed))

    def as_seen_by(self, footprint: Footprint, wanted_gpus: str | None) -> "Machine":
        """Only the engine can list AMD's and Intel's GPUs."""
        if not footprint.selectors:
            return self
        source = f"those that vLLM may use ({', '.join(footprint.gpus) or 'none'})"
        chosen = gpus.among(wanted_gpus, footprint.gpus, source)
        return replace(self, gpus=chosen, gpu_count=len(footprint.gpus), selectors=footprint.selectors)


@dataclass(frozen=True)
class Placement:
    """Where one replica or rank runs, and the flags and variables that put it there."""

    label: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    gpus: Sequence[str] = ()
    ranks: Mapping[int, "Placement"] = field(default_factory=dict)  # of an expert-parallel group
    spans_hosts: bool = False  # its other ranks run under another supervisor

    def processes(self, unit_id: str) -> dict[str, "Placement"]:
        """What to run, by replica id."""
        if not self.ranks:
            return {unit_id: self}
        own_meeting = [
            f"{GROUP_FLAG}={unit_id}",
            "--data-parallel-address=127.0.0.1",
            "--data-parallel-rpc-port=0",
        ]
        shared = [*self.flags, *([] if self.spans_hosts else own_meeting)]
        return {
            f"{unit_id}.{index}": replace(rank, flags=[*shared, *rank.flags])
            for index, rank in self.ranks.items()
        }


def place(footprint: Footprint, replicas: int | None, machine: Machine) -> tuple[list[Placement], list[str]]:
    """A placement for each replica, and the GPUs left over."""
    size = max(1, footprint.devices_per_replica)
    if spans_hosts := len(footprint.ranks) < footprint.group_size:
        if replicas not in (None, 1):
            raise UsageError("--replicas must be 1 for a group that has ranks on other hosts")
        replicas = 1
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
            f"usable GPUs are {have}; check --replicas, --gpus and {machine.selectors[0]}"
        )
    used = list(machine.gpus[: len(placements) * size])
    if footprint.device == "gpu" and len(set(used)) < len(used) and not footprint.memory_is_set:
        raise UsageError("replicas that share a GPU need --gpu-memory-utilization, or the first takes it all")
    if footprint.seed is not None:  # repeatable, and still different on each replica
        seeds = (["--seed", str(footprint.seed + index)] for index in range(len(placements)))
        placements = [replace(p, flags=[*p.flags, *seed]) for p, seed in zip(placements, seeds, strict=True)]
    if footprint.ranks:
        placements = [
            replace(p, ranks=_divide(p, footprint, machine), spans_hosts=spans_hosts) for p in placements
        ]
    return placements, unused


def _divide(group: Placement, footprint: Footprint, machine: Machine) -> dict[int, Placement]:
    size, ranks = len(group.gpus) // len(footprint.ranks), {}
    # With --device-ids a rank still sees its peers' GPUs, which their transfers to each other can use.
    by_ids = footprint.takes_device_ids and not any(name.startswith("MIG-") for name in group.gpus)
    for position, index in enumerate(footprint.ranks):
        own, flags = range(position * size, (position + 1) * size), [f"--data-parallel-rank={index}"]
        rank = _on_gpus([group.gpus[i] for i in own], machine) if own else group
        if own and by_ids:
            rank = replace(rank, env=group.env)
            flags.append(f"--device-ids={','.join(map(str, own))}")
        ranks[index] = replace(
            rank, label=", ".join(filter(None, [f"rank {index}", rank.label])), flags=flags
        )
    return ranks


def _on_gpus(names: Sequence[str], machine: Machine) -> Placement:
    if len(set(names)) < len(names):
        raise UsageError(f"one replica would get the same GPU twice ({','.join(names)}); check --gpus")
    env = {**dict.fromkeys(machine.selectors, ",".join(names)), HOST_GPUS_VARIABLE: str(machine.gpu_count)}
    if VISIBLE not in machine.environ:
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
