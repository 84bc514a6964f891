"""dpctl warns of different weights under one name, wherever an operator looks."""

import asyncio
import json
from unittest.mock import patch

import pytest

from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1.spec_pb2 import ModelSpec
from tests.support.attached import MockServer
from tests.support.heartbeats import KEY, closed
from tests.support.processes import THIS_BIN, dpctl, error_line, running
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def run(mesh, *words, **options):
    return asyncio.to_thread(dpctl, *words, "--scheduler", mesh.scheduler, **options)


async def test_attach_status_top_and_doctor_all_name_the_weights_and_a_clean_stop_ends_it(mesh):
    await mesh.start()
    async with MockServer(source="org/other") as server:
        with running(THIS_BIN / "dpctl", "attach", server.url, "--scheduler", mesh.scheduler) as attach:
            await until(lambda: "served by different weights" in attach.output)
            commands = ["status"], ["top"], ["doctor", "--engine", "none"]
            for result in await asyncio.gather(*(run(mesh, *words) for words in commands)):
                assert result.returncode == 0
                assert "org/other on 127-0-0-1-" in result.stdout + result.stderr
                assert "m on r0" in result.stdout + result.stderr
            assert await asyncio.to_thread(attach.interrupt) == 0
    (row,) = json.loads((await run(mesh, "status", "-o", "json")).stdout)
    assert (row["health"], row["reasons"]) == ("ok", [])


async def test_a_rollout_mixes_weights_with_no_warning(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.server.SpecStore", lambda: store)
    store = SpecStore()
    caller = await mesh.start()
    with patch("tests.support.local.EngineSpec", lambda *_, **more: EngineSpec("sim", "new", "m")):
        await mesh.add_replica()
    assert "different weights" in (await run(mesh, "status")).stderr
    store.offer(ModelSpec(name="m", version=1, revision={"id": 1, "weights": "new"}, previous={}))
    assert (await caller.client.overview()).rolling_out == ["m"]
    assert (await run(mesh, "status")).stderr == ""


async def test_status_with_only_a_key_says_that_the_health_is_unknown(mesh):
    await mesh.start(gate=closed())
    (row,) = json.loads((await run(mesh, "status", "-o", "json", env={"DPCTL_TOKEN": KEY})).stdout)
    assert (row["ready_replicas"], row["health"]) == (1, "unknown")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["127.0.0.1:1", "http://127.0.0.1:1/v1"], "given twice"),
        (["127.0.0.1:1", "--api-key-file", "absent"], "cannot read absent"),
        (["127.0.0.1:1", "--listen", "0.0.0.0:0"], "give it a token"),
    ],
)
def test_attach_refuses_a_bad_command_line_with_the_cause(words, cause):
    assert cause in error_line(dpctl("attach", *words, "--scheduler", "127.0.0.1:1"))
