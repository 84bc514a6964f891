"""A shim has workers enough for its fleet, and says when it has not."""

import asyncio
import sys
import time

import pytest

from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.shim import ShimSettings
from dpmesh._process.child import Command, running
from dpmesh._process.log import Log
from dpmesh._supervisor.supervise import _shim_workers
from dpmesh._tasks import background
from dpmesh.client._shim import saturation
from dpmesh.replica._engines.engine import EngineSpec
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("cores", "flags", "most", "workers"),
    [(96, [], None, 3), (96, ["-tp", "4"], None, 1), (96, [], 24, 8), (8, [], None, 2), (2, [], None, 1)],
)
def test_eight_gpus_get_workers_by_their_replicas_and_the_cores(cores, flags, most, workers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    model = ModelConfig(EngineSpec("vllm", "m", None, flags), max_replicas=most)
    assert _shim_workers(MeshConfig([model], shim=ShimSettings())) == workers


async def test_one_warning_comes_when_a_worker_stays_at_a_whole_core(monkeypatch):
    looks, warnings = [], []

    def cpu_s(workers):
        looks.append(len(warnings))
        return {1: 0, 2: 100 * time.monotonic() * (len(looks) > 5)}

    monkeypatch.setattr(saturation, "INTERVAL_S", 0.001)
    monkeypatch.setattr(saturation, "_cpu_s", cpu_s)
    async with background(saturation.warn_when_saturated(2, warnings.append)):
        await until(lambda: len(looks) > 20)
    assert (looks.index(1), len(warnings)) == (8, 1)
    assert "more than 2 with `dpctl up --shim-workers`" in warnings[0]


async def test_what_a_child_says_after_its_announcement_reaches_its_supervisor(tmp_path):
    (tmp_path / "talker.py").write_text(
        "import time\n"
        "from dpmesh._process.liveness import Liveness\n"
        "liveness = Liveness()\n"
        "liveness.announce('up')\n"
        "while True:\n"
        "    time.sleep(0.3)\n"
        "    liveness.announce('too busy')\n"
    )
    heard = asyncio.Queue()
    command = Command("talker", [], {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])})
    async with running(command, Log(tmp_path / "log")) as child:
        child.on_notice = heard.put_nowait
        assert (await child.announcement()).startswith("up")
        async with background(child.wait()):
            assert (await heard.get()).startswith("too busy")
