"""Says which devices vLLM's platform has, and how a replica is kept to its own. It does not import vLLM."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dpmesh._errors import UsageError
from dpmesh.replica._engines.engine import Footprint

_AMD = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # vLLM refuses to start if the two differ
_INTEL = ("ZE_AFFINITY_MASK",)


def on_platform(footprint: Footprint, platform: Any, environ: Mapping[str, str]) -> Footprint:
    if platform.is_cuda():
        for position, name in enumerate(environ.get(platform.device_control_env_var, "").split(",")):
            if name.startswith(("GPU-", "MIG-")):
                _check_uuid(platform, position, name)
        return replace(footprint, device="gpu")
    if platform.is_rocm() or platform.is_xpu():
        selectors = _AMD if platform.is_rocm() else _INTEL
        listed = next(filter(None, map(environ.get, selectors)), "").replace(",", " ").split()
        gpus = listed or [str(index) for index in range(platform.device_count())]
        by_ids = footprint.takes_device_ids and platform.is_rocm()
        return replace(footprint, device="gpu", selectors=selectors, gpus=gpus, takes_device_ids=by_ids)
    return replace(footprint, device="cpu" if platform.is_cpu() else "none")


def _check_uuid(platform: Any, position: int, name: str) -> None:
    """vLLM turns a UUID into an index, which a MIG instance or a shortened UUID may not have."""
    try:
        platform.get_device_name(position)
    except Exception as error:
        fix = "give its index or its whole UUID"
        if name.startswith("MIG-"):
            fix = "run `dpctl replica` in a container for each MIG instance, with no CUDA_VISIBLE_DEVICES"
        raise UsageError(f"vLLM cannot find the device {name} ({error}); {fix}") from error
