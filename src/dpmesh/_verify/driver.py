"""Asks NVIDIA's driver what is on each GPU. On a host without it, nothing is known."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import pynvml

from dpmesh._supervisor.local import gpus


class Gpu(NamedTuple):
    """One GPU or MIG instance at one moment."""

    name: str
    uuid: str
    used_bytes: int
    pids: Collection[int]  # as the host numbers them, which a container may not


def survey() -> dict[str, Gpu]:
    """Each GPU that the driver describes, by its index or, for a MIG instance, by its UUID."""
    found: dict[str, Gpu] = {}
    if installed := gpus.installed():
        pynvml.nvmlInit()
        for index, uuid in installed.items():
            with suppress(pynvml.NVMLError):  # some do not tell, such as those that share the host's memory
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                pids = {each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
                used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
                found[index] = Gpu(pynvml.nvmlDeviceGetName(handle), uuid, used, pids)
        pynvml.nvmlShutdown()
    return found


def version() -> str:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    return ""
