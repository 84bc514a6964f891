"""Replicas keep to their own devices on each maker's GPUs. The platforms here are fakes of vLLM's."""

from types import SimpleNamespace

import pytest

from dpmesh._errors import UsageError
from dpmesh._supervisor.local.placement import Machine, place
from dpmesh.replica._engines.engine import Footprint
from dpmesh.replica._engines.vllm.devices import on_platform


def no_such_device(position):
    raise ValueError("NVMLError_NotFound")


def footprint_on(kind, environ, size=1):
    kinds = {f"is_{each}": (each == kind).__bool__ for each in ("cuda", "rocm", "xpu", "cpu")}
    platform = SimpleNamespace(
        **kinds,
        device_count=lambda: 4,
        device_control_env_var="CUDA_VISIBLE_DEVICES",
        get_device_name=no_such_device,
    )
    return on_platform(Footprint("m", "none", size, None), platform, environ)


def placed(kind, environ, wanted=None, size=1):
    footprint = footprint_on(kind, environ, size)
    placements, _ = place(footprint, None, Machine([], 16, 1.0, environ).as_seen_by(footprint, wanted))
    return [{name: each.env[name] for name in footprint.selectors} for each in placements]


def test_amd_replicas_get_both_variables_alike_inside_the_allocation():
    assert placed("rocm", {"HIP_VISIBLE_DEVICES": "4,5,6,7"}, size=2) == [
        {"HIP_VISIBLE_DEVICES": pair, "CUDA_VISIBLE_DEVICES": pair} for pair in ("4,5", "6,7")
    ]
    with pytest.raises(UsageError, match=r"--gpus names 0, outside those that vLLM may use \(4, 5\)"):
        placed("rocm", {"HIP_VISIBLE_DEVICES": "4,5"}, wanted="0")


def test_intel_replicas_get_one_device_each():
    assert placed("xpu", {}) == [{"ZE_AFFINITY_MASK": index} for index in "0123"]


@pytest.mark.parametrize(("name", "fix"), [("MIG-77f0", "a container for each"), ("GPU-8a1c", "whole UUID")])
def test_a_uuid_that_vllm_cannot_find_is_refused_with_a_way_out(name, fix):
    with pytest.raises(UsageError, match=f"cannot find the device {name} .*{fix}"):
        footprint_on("cuda", {"CUDA_VISIBLE_DEVICES": name})
    assert footprint_on("cuda", {"CUDA_VISIBLE_DEVICES": "0,1"}).device == "gpu"
