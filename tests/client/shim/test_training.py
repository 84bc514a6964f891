"""A trainer that was written for one `vllm serve` drives several replicas through the shim."""

import asyncio
import json
from unittest.mock import AsyncMock

import pytest

from dpmesh._lifecycle import ASLEEP, PAUSED, READY
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST
from tests.support.waiting import until

WORKERS = [2, 1, 4]
GROUP = {"master_port": 1, "rank_offset": 1, "world_size": 8}


class Receiver:
    """Gives a sim engine vLLM's routes for transfers, and records their bodies."""

    def __init__(self, engine, workers, everyone):
        self.bodies, self.failing = {}, ()
        self._workers, self._everyone, self._own, engine.http = workers, everyone, engine.http, self.http

    async def http(self, request, work, reply):
        if request.path in (COMPLETIONS, "/reset_prefix_cache"):
            return await self._own(request, work, reply)
        self.bodies[request.path] = json.loads(request.body or "{}")
        if request.path == "/init_weight_transfer_engine":
            await self._everyone.wait()  # as a collective does
        reply.start(500 if request.path in self.failing else 200, "application/json")
        answer = {"world_size": self._workers, "results": [self._workers] * self._workers}
        return reply.write(json.dumps(answer).encode(), last=True)


@pytest.fixture
async def trained(mesh, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    caller, everyone = await mesh.start(*FAST, replicas=3), asyncio.Barrier(3)
    pairs = zip(mesh.replicas, WORKERS, strict=True)
    return caller, [Receiver(replica.engine, workers, everyone) for replica, workers in pairs]


async def until_states(caller, *states):
    async def reached():
        return tuple(replica.state for replica in await caller.client.replicas()) == states

    await until(reached)


async def served_by(caller):
    async with caller.post(COMPLETIONS, model="m", prompt="Once", max_tokens=2) as got:
        return got.headers["x-dpmesh-replica"], got.headers["x-dpmesh-weight-version"]


async def test_each_replica_has_its_own_ranks_and_its_own_part_of_a_list(trained):
    caller, receivers = trained
    assert await (await caller.http.get(f"{caller.url}/get_world_size")).json() == {"world_size": 7}
    await caller.json("/init_weight_transfer_engine", init_info=GROUP)
    joined = [each.bodies["/init_weight_transfer_engine"]["init_info"] for each in receivers]
    assert joined == [GROUP | {"rank_offset": offset} for offset in (1, 3, 4)]

    await caller.json("/start_weight_update")
    waiting = asyncio.create_task(served_by(caller))
    await caller.until_queued(1)
    await caller.json("/update_weights", update_info=list("abcdefg"))
    assert ["".join(each.bodies["/update_weights"]["update_info"]) for each in receivers] == [
        "ab",
        "c",
        "defg",
    ]
    assert (await caller.json("/finish_weight_update"))["replicas"] == ["r0", "r1", "r2"]
    assert (await waiting)[1] == "1"


async def test_a_replica_that_missed_a_trainers_weights_serves_nothing_until_the_next(trained, mesh):
    caller, receivers = trained
    await caller.json("/init_weight_transfer_engine", init_info=GROUP)
    receivers[0].failing = ["/finish_weight_update"]
    await caller.json("/start_weight_update")
    assert (await caller.post("/finish_weight_update")).status == 500
    await mesh.add_replica(*FAST, ready=False)
    await until_states(caller, PAUSED, READY, READY, PAUSED)
    assert {await served_by(caller) for _ in range(8)} <= {("r1", "1"), ("r2", "1")}

    receivers[0].failing = ()
    await caller.json("/start_weight_update")
    finished = await caller.json("/finish_weight_update", weight_version="step 2")
    assert list(finished["failed_replicas"]) == ["r3"]
    assert receivers[0].bodies["/update_weight_version"] == {"new_version": "step 2"}
    await until_states(caller, READY, READY, READY, PAUSED)


async def test_pausing_and_reloading_go_through_the_scheduler(trained):
    caller, _ = trained
    assert await caller.json("/pause?mode=keep") == {"status": "paused"}
    reloaded = await caller.json("/collective_rpc", method="reload_weights", kwargs={"weights_path": "new"})
    assert reloaded == {"results": [None] * 7}
    await until_states(caller, PAUSED, PAUSED, PAUSED)
    await caller.json("/sleep?level=2")
    assert (await caller.json("/wake_up?tags=weights"))["status"] == "sleeping"
    await until_states(caller, ASLEEP, ASLEEP, ASLEEP)
    assert await caller.json("/collective_rpc", method="count") == {"results": [2, 2, 1, 4, 4, 4, 4]}
    assert (await caller.json("/wake_up?tags=kv_cache"))["status"] == "awake"
    assert (await served_by(caller))[1] == "1"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/init_weight_transfer_engine", {"init_info": GROUP | {"world_size": 3}}, "world_size must be 8"),
        ("/start_weight_update", {}, "call /init_weight_transfer_engine first"),
        ("/pause?mode=later", {}, "not wait, abort or keep"),
        ("/sleep?level=3", {}, "must be 0, 1 or 2"),
        ("/wake_up?tags=cake", {}, "'cake' is not weights"),
        ("/collective_rpc", {"method": "reload_weights", "args": [1]}, "only the keyword weights_path"),
    ],
)
async def test_a_call_that_cannot_work_is_refused_and_stops_nothing(trained, path, body, cause):
    caller, _ = trained
    async with caller.post(path, **body) as got:
        assert (got.status, cause in await got.text()) == (400, True)
    assert (await served_by(caller))[1] == "0"


async def test_a_refused_start_leaves_the_model_serving_and_restarts_those_that_had_begun(trained, mesh):
    caller, receivers = trained
    await caller.json("/init_weight_transfer_engine", init_info=GROUP)
    receivers[0].failing = receivers[1].failing = ["/start_weight_update"]
    assert (await caller.post("/start_weight_update")).status == 500
    assert "never finished" in await mesh.replicas[2].task
    assert await served_by(caller) in (("r0", "0"), ("r1", "0"))


async def test_a_deep_sleep_reloads_the_weights_unless_a_trainer_has(trained, mesh):
    caller, _ = trained
    load = mesh.replicas[0].engine.load_weights = AsyncMock()
    for paths in (["/wake_up?tags=weights", "/collective_rpc"], ["/wake_up?tags=weights"], []):
        load.reset_mock()
        for path in ("/sleep?level=2", *paths, "/wake_up"):
            await caller.json(path, method="load_my_weights")
        assert load.call_count == ("/collective_rpc" not in paths)
