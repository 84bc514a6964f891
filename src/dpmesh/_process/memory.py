"""Finds how much host memory is left for --kv-share, which vLLM keeps in /dev/shm."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dpmesh._errors import UsageError
from dpmesh._process.shared_memory import remove_abandoned

GIB = 1 << 30
# Each has its folder under /sys/fs/cgroup, its files of the limit and the use, and the prefix of its counts.
_CGROUP_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "", "memory.max", "memory.current", ""


class FreeMemory(NamedTuple):
    """What one limit leaves, and how to raise that limit."""

    gib: float
    place: str
    remedy: str

    def require(self, gib: float, for_whom: str) -> None:
        if gib > self.gib:
            raise UsageError(
                f"--kv-share needs {gib:g} GiB for {for_whom}, and {self.place} has {self.gib:,.2f} GiB "
                f"free; lower it, or {self.remedy}"
            )


def free_memory(root: Path = Path("/")) -> FreeMemory:
    """The tightest of the host's memory, the limits of this process's cgroups, and the size of /dev/shm."""
    remove_abandoned(root / "dev/shm")  # or a replica that was killed as it loaded could not start again
    found = [FreeMemory(psutil.virtual_memory().available / GIB, "this host", "run fewer replicas here")]
    for free in _free_in_cgroups(root):
        remedy = "raise the memory limit of its container or job"
        found.append(FreeMemory(max(0, free) / GIB, "this process's cgroup", remedy))
    with suppress(OSError):
        remedy = "enlarge it: `docker run --shm-size`, or in Kubernetes an emptyDir with medium: Memory"
        if (shm := shutil.disk_usage(root / "dev/shm")).total:  # one with no limit has no size
            found.append(FreeMemory(shm.free / GIB, "/dev/shm", remedy))
    return min(found)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """In bytes, for each limit on the way to the top. Cached files count as free, since they give way."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        top, limit, used, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / top / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it is hidden from a container, or its limit is "max"
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield free + sum(
                    int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
                )
