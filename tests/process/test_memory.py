"""The host memory that --kv-share may take, and who checks it."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import serve
from dpmesh._config.engine import EngineSpec
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._process.memory import GIB, FreeMemory, free_memory
from dpmesh._supervisor.local import launcher
from dpmesh._supervisor.local.placement import Machine
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.progress import Progress
from dpmesh._supervisor.ray.requirements import read_requirements
from dpmesh.replica._engines.engine import Footprint

V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": 10 * GIB,
    "sys/fs/cgroup/job/memory.current": 9 * GIB,
    "sys/fs/cgroup/job/memory.stat": f"shmem {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/a:b\n0::/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 6 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}",
}


@pytest.mark.parametrize(
    ("files", "shm_gib", "gib", "advice"),
    [
        ({}, 99, 50, "fewer replicas"),
        ({}, 0, 50, "fewer replicas"),
        (V2, 99, 4, "limit of its container"),
        (V1_IN_A_CONTAINER, 99, 5, "limit of its container"),
        (V2, 3, 3, "--shm-size"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, files, shm_gib, gib, advice):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50 * GIB))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=shm_gib, free=shm_gib * GIB))
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    free_memory(tmp_path).require(gib, "it")
    with pytest.raises(UsageError, match=advice):
        free_memory(tmp_path).require(gib + 0.01, "it")


@pytest.fixture
def launching(tmp_path, monkeypatch):
    """Takes each model's engine, replicas and share, on a host with 20 GiB free."""

    async def check(model, *_):
        footprint = Footprint(model.spec.model, "none", 0, None)
        return launcher._CheckedModel(model.spec, footprint, None, Machine([], 1, 1, {}))

    def launching(*models):
        specs = [(EngineSpec(e, str(i), str(i), kv_share_gib=gib), n) for i, (e, n, gib) in enumerate(models)]
        config = MeshConfig([ModelConfig(*each) for each in specs], log_dir=str(tmp_path))
        return launcher.launching(MeshProcesses(config, AsyncExitStack(), Progress()))

    monkeypatch.setattr(launcher, "_check", check)
    monkeypatch.setattr(launcher, "free_memory", lambda: FreeMemory(20, "this host", ""))
    return launching


async def test_a_supervisor_adds_up_all_its_models_and_grows_only_as_far_as_they_fit(launching):
    with pytest.raises(UsageError, match=r"needs 22 GiB for 5 replica\(s\), and this host has 20.00"):
        async with launching(("vllm", 2, 8), ("vllm", 3, 2), ("vllm", 1, 0)):
            pass
    async with launching(("vllm", 2, 8), ("vllm", 1, 2), ("sim", 2, 999)) as (large, small, sim):
        assert [await each.spare() for each in (large, small, sim)] == [0, 1, 254]
        await large.job("a", 0).release()
        assert [await each.spare() for each in (large, small)] == [1, 5]


async def test_a_lone_replica_checks_for_itself(monkeypatch):
    monkeypatch.setattr(serve, "_become_server", lambda *_: (None, None))
    monkeypatch.setattr(serve, "free_memory", lambda: FreeMemory(7, "this host", ""))
    with pytest.raises(UsageError, match="needs 8 GiB for this replica"):
        await serve.replica(parse(["replica", "m", "--role=decode", "--listen=127.0.0.1:0"]))


def test_ray_is_asked_for_it_on_top_of_other_memory():
    needs = read_requirements(EngineSpec("vllm", "m", kv_share_gib=8), {"memory": GIB})
    assert needs.describe() == "a Ray node with 1 GPU and 9 GiB of memory free"
    assert needs.room([{"GPU": 8, "memory": 20 * GIB}]) == 2
    assert read_requirements(EngineSpec("sim", "m", kv_share_gib=8), {}).bundle == {"GPU": 1}
