"""Chooses how many workers a shim has, and notices when they are too few."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from dpmesh._config.mesh import MAX_SHIM_WORKERS

INTERVAL_S = 10.0
_BUSY_SHARE = 0.9  # of one core
_BUSY_INTERVALS = 3
_REPEAT_AFTER_S = 600.0
# A token costs a worker a quarter of what it costs a replica's front end, which has one core as well.
_REPLICAS_PER_WORKER = 3
_CORES_PER_WORKER = 4  # the rest are the engines'


def workers_for(replicas: int, cores: int) -> int:
    wanted = math.ceil(replicas / _REPLICAS_PER_WORKER)
    return max(1, min(wanted, cores // _CORES_PER_WORKER, MAX_SHIM_WORKERS))


async def warn_when_saturated(workers: int, warn: Callable[[str], None]) -> NoReturn:
    """Watches this process, or its children if they are the workers."""
    busy, warned_at, before = 0, -math.inf, _cpu_s(workers)
    while True:
        began = time.monotonic()
        await asyncio.sleep(INTERVAL_S)
        now, used = time.monotonic(), _cpu_s(workers)
        most_s = max((used[pid] - before[pid] for pid in used.keys() & before.keys()), default=0)
        busy, before = busy + 1 if most_s > _BUSY_SHARE * (now - began) else 0, used
        if busy >= _BUSY_INTERVALS and now - warned_at > _REPEAT_AFTER_S:
            warned_at = now
            warn(
                f"a shim worker has used a whole core for {busy * INTERVAL_S:g} s, which delays tokens; "
                f"start more than {workers} with `dpctl up --shim-workers` or `dpctl shim --workers`"
            )


def _cpu_s(workers: int) -> dict[int, float]:
    used = {}
    for process in psutil.Process().children() if workers > 1 else [psutil.Process()]:
        with suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used
