"""Finds the GPUs that this process may use, without initialising CUDA."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import pynvml

from dpmesh._errors import UsageError

VISIBLE = "CUDA_VISIBLE_DEVICES"


def choose(wanted: str | None, environ: Mapping[str, str]) -> list[str]:
    """Devices as CUDA_VISIBLE_DEVICES names them: those in `wanted`, or else all that are allowed."""
    allocation = _split(environ[VISIBLE]) if VISIBLE in environ else None
    if wanted is None:
        return list(installed()) if allocation is None else allocation
    if allocation is not None:
        return among(wanted, allocation, f"{VISIBLE}={','.join(allocation)}")
    if uuids := installed():
        return among(wanted, [*uuids, *uuids.values()], f"this machine's GPUs ({', '.join(uuids)})")
    return _split(wanted)  # not NVIDIA's, so only the engine can check them


def among(wanted: str | None, known: Sequence[str], source: str) -> list[str]:
    chosen = list(known) if wanted is None else _split(wanted)
    if outside := [name for name in chosen if name not in known]:
        raise UsageError(f"--gpus names {', '.join(outside)}, outside {source}")
    return chosen


def _split(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if "-1" in names:  # CUDA stops reading there
        names = names[: names.index("-1")]
    if names == ["NoDevFiles"]:  # Slurm's way to say none
        return []
    return names


def installed() -> dict[str, str]:
    """The UUID of each GPU by its index. A GPU in MIG mode gives its instances instead, by UUID."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    try:
        found = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError_NoPermission):  # a cgroup keeps it for another job
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                instances = _mig_instances(gpu)
                if instances is None:
                    found[str(index)] = pynvml.nvmlDeviceGetUUID(gpu)
                else:
                    found.update(zip(instances, instances, strict=True))
        return found
    except pynvml.NVMLError as error:
        raise UsageError(f"the NVIDIA driver cannot list the GPUs: {error}") from error
    finally:
        pynvml.nvmlShutdown()


def _mig_instances(gpu: object) -> list[str] | None:
    try:
        if not pynvml.nvmlDeviceGetMigMode(gpu)[0]:
            return None
    except pynvml.NVMLError_NotSupported:
        return None
    uuids = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with suppress(pynvml.NVMLError_NotFound):
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)))
    return uuids
