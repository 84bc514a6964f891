"""Which GPUs, cores and seeds each replica gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._errors import UsageError
from dpmesh._supervisor.local import gpus
from dpmesh._supervisor.local.placement import Machine, place
from dpmesh.replica._engines.engine import Footprint


def placed(visible, size=1, replicas=None, wanted=None, **footprint):
    environ = {"CUDA_VISIBLE_DEVICES": visible}
    machine = Machine(gpus.choose(wanted, environ), 16, 1.0, environ)
    placements, unused = place(Footprint("m", "gpu", size, None, **footprint), replicas, machine)
    return [placement.env["CUDA_VISIBLE_DEVICES"] for placement in placements], unused


def test_replicas_stay_inside_a_slurm_allocation():
    assert placed("4,5,6,7", size=2) == (["4,5", "6,7"], [])
    with pytest.raises(UsageError, match="--gpus names 0, outside CUDA_VISIBLE_DEVICES=4,5"):
        placed("4,5", wanted="0")


def test_gpu_and_mig_uuids_are_passed_on_as_they_are():
    assert placed("GPU-8a1c, MIG-77f0") == (["GPU-8a1c", "MIG-77f0"], [])


def test_a_leftover_gpu_is_reported():
    assert placed("0,1,2", size=2) == (["0,1"], ["2"])


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_an_empty_allocation_means_no_gpus(visible):
    with pytest.raises(UsageError, match="the usable GPUs are none"):
        placed(visible)


def test_sharing_a_gpu_needs_a_memory_share():
    with pytest.raises(UsageError, match="--gpu-memory-utilization"):
        placed("0", wanted="0,0")
    assert placed("0", wanted="0,0", memory_is_set=True) == (["0", "0"], [])


@given(st.lists(st.integers(0, 99).map(str), min_size=1, unique=True), st.integers(1, 4))
def test_every_gpu_goes_to_one_replica_or_is_left_over(names, size):
    size = min(size, len(names))
    sets, unused = placed(",".join(names), size)
    assert [name for group in sets for name in group.split(",")] + unused == names
    assert all(len(group.split(",")) == size for group in sets)
    assert len(unused) < size


def test_cpu_replicas_divide_cores_and_memory_and_get_their_own_seeds():
    placements, _ = place(Footprint("m", "cpu", 1, seed=7), 4, Machine([], 16, 0.5, {}))
    flags = [dict(zip(p.flags[::2], p.flags[1::2], strict=True)) for p in placements]
    assert [p.env["OMP_NUM_THREADS"] for p in placements] == ["4"] * 4
    assert sum(float(f["--gpu-memory-utilization"]) for f in flags) < 0.5
    assert [f["--seed"] for f in flags] == ["7", "8", "9", "10"]
