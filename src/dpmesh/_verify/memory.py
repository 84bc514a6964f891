"""Checks that a mesh which has stopped holds no process, no shared memory and nothing on a GPU."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import psutil

from dpmesh._verify import driver
from dpmesh._verify.check import CannotRun, Failed

FREEING_LIMIT_S = 15
_SLACK_BYTES = 128 << 20  # less than any CUDA context


class GpuMemory:
    """What this process's descendants have held, each time that it has looked."""

    def __init__(self) -> None:
        self.gpus_before: Mapping[str, driver.Gpu] = driver.survey()
        self.gpus: set[str] = set()  # as the replicas were given them
        self._processes: set[psutil.Process] = set()
        self._files: set[str] = set()
        self._files_before = set(map("/dev/shm/".__add__, os.listdir("/dev/shm")))

    def look(self) -> None:
        for process in psutil.Process().children(recursive=True):
            self._processes.add(process)
            with suppress(psutil.Error):
                paths = [each.path for each in process.memory_maps()]
                paths += [each.path for each in process.open_files()]
                self._files.update(path for path in paths if path.startswith("/dev/shm/"))

    async def check_freed(self) -> str:
        for _ in range(2 * FREEING_LIMIT_S):
            if not (left := list(self._left())):
                break
            await asyncio.sleep(0.5)
        else:
            raise Failed(f"memory was left behind: {'; '.join(left[:8])}")
        known = {name for index, gpu in self.gpus_before.items() for name in (index, gpu.uuid)}
        if unknown := self.gpus - known:
            raise CannotRun(f"no process is left, but NVIDIA's driver does not describe GPU {min(unknown)}")
        on_gpus = f", and {len(self.gpus)} GPU(s) are as free as before" if self.gpus else ""
        return f"all {len(self._processes)} processes and their shared memory are gone{on_gpus}"

    def _left(self) -> Iterable[str]:
        for process in self._processes:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    held = process.memory_info().rss >> 20
                    yield f"process {process.pid} ({process.name()}) holds {held} MiB"
        for path in self._files - self._files_before:
            with suppress(OSError):
                yield f"{path} holds {os.path.getsize(path) >> 20} MiB"
        for index, gpu in driver.survey().items() if self.gpus else ():
            more = gpu.used_bytes - self.gpus_before.get(index, gpu).used_bytes
            if self.gpus & {index, gpu.uuid} and more > _SLACK_BYTES:
                yield f"GPU {index} holds {more >> 20} MiB more than before"
