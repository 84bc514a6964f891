"""Checks that each replica is on devices of its own, by what its processes show."""

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import psutil

from dpmesh._config.flags import last_flag
from dpmesh._verify.check import CannotRun, Failed
from dpmesh._verify.driver import Gpu
from dpmesh.replica._engines.engine import HOST_GPUS_VARIABLE
from dpmesh.v1.fleet_pb2 import ReplicaInfo

_SELECTORS = ("ZE_AFFINITY_MASK", "CUDA_VISIBLE_DEVICES")  # AMD's replicas have the second too
_LEAST_ENGINE_BYTES = 256 << 20


class Seat(NamedTuple):
    """Where one replica was told to run, and the processes that it has."""

    replica_id: str
    gpus: Sequence[str]
    threads: int
    pids: set[int]

    @classmethod
    def of(cls, replica: ReplicaInfo) -> "Seat":
        process = psutil.Process(replica.pid)
        env, gpus = process.environ(), []
        if HOST_GPUS_VARIABLE in env:
            gpus = next(filter(None, map(env.get, _SELECTORS))).split(",")
            if chosen := last_flag(process.cmdline(), "device-ids"):
                gpus = [gpus[int(position)] for position in chosen.values[0].split(",")]
        pids = {process.pid, *(child.pid for child in process.children(recursive=True))}
        return cls(replica.id, gpus, int(env.get("OMP_NUM_THREADS", "1").partition(",")[0]), pids)


def check(seats: Sequence[Seat], before: Mapping[str, Gpu], now: Mapping[str, Gpu]) -> str:
    """`before` is from before the replicas started. Returns what was found, or raises."""
    if not any(seat.gpus for seat in seats):
        return _check_cores(seats)
    index_of = {gpu.uuid: index for index, gpu in now.items()}
    given = {seat.replica_id: {index_of.get(name, name) for name in seat.gpus} for seat in seats}
    seen = {seat.replica_id: {index for index in now if seat.pids & {*now[index].pids}} for seat in seats}
    for one, other in combinations(given, 2):
        if shared := (given[one] | seen[one]) & (given[other] | seen[other]):
            raise Failed(f"replicas {one} and {other} are both on GPU {min(shared)}")
    for replica_id, names in given.items():
        if stray := seen[replica_id] - names:
            raise Failed(f"replica {replica_id} runs on GPU {min(stray)}, which it was not given")
        for name in sorted(names):
            if name not in now or name not in before:
                raise CannotRun(f"each was given its own, but NVIDIA's driver does not describe GPU {name}")
            if now[name].used_bytes - before[name].used_bytes < _LEAST_ENGINE_BYTES:
                raise Failed(f"replica {replica_id} was given GPU {name}, but has taken no memory there")
    found = "; ".join(f"replica {name} is on GPU {','.join(sorted(given[name]))}" for name in given)
    return found if any(seen.values()) else f"{found} (by their memory; the driver's process ids differ here)"


def _check_cores(seats: Sequence[Seat]) -> str:
    threads, cores = sum(seat.threads for seat in seats), len(os.sched_getaffinity(0))
    found = f"with no GPU, {len(seats)} replica(s) compute on {threads} thread(s), on {cores} core(s)"
    if threads > cores:
        raise Failed(found)
    return found
