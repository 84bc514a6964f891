"""The scheduler, a replica or the shim goes away on purpose or by accident, and comes back."""

import asyncio

import openai
import pytest

from dpmesh import MeshError
from dpmesh._lifecycle import DRAINING
from dpmesh._net.address import Address
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import ShimDrainRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.support.caller import COMPLETIONS, HELLO, joined
from tests.support.local import FAST
from tests.support.waiting import until

GREEDY = {"temperature": 0, "max_tokens": 200}


async def replica_of(caller):
    async with caller.post(COMPLETIONS, model="m", prompt="Once", max_tokens=1) as response:
        assert response.status == 200, await response.text()
        return response.headers["x-dpmesh-replica"]


@pytest.mark.slow
async def test_the_scheduler_can_go_and_come_back_under_load(mesh, monkeypatch):
    caller = await mesh.start("--max-num-seqs", 2, "--sim-speed", 4, replicas=3)
    await caller.client.drain("r2")
    endless = caller.client.generate("Once", max_tokens=100_000)
    await anext(endless)
    holders = [caller.client.generate("Once", max_tokens=100_000) for _ in range(3)]
    for holder in holders:
        await anext(holder)
    await until(lambda: len(caller.client._router.directory.routes()) == 2)
    answers = [asyncio.create_task(caller.text("Once", **GREEDY)) for _ in range(8)]
    await caller.until_queued(8)
    await mesh.scheduler_part.aclose()
    for holder in holders:
        await holder.aclose()

    assert len(set(await asyncio.gather(*answers))) == 1
    assert set(await asyncio.gather(*(replica_of(caller) for _ in range(6)))) == {"r0", "r1"}
    assert [model.id async for model in caller.openai.models.list()] == ["m"]
    async with caller.http.get(f"{caller.url}/health") as response:
        assert response.status == 200

    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SETTLING_S", 30)
    await mesh.start_scheduler()
    while not await everyone_is_back(caller):
        await replica_of(caller)
    await caller.until_sequences(1)
    assert await anext(endless)
    await endless.aclose()


async def everyone_is_back(caller):
    try:
        states = [replica.state for replica in await caller.client.replicas()]
    except MeshError:
        return False
    return states == [fleet.REPLICA_STATE_READY] * 2 + [fleet.REPLICA_STATE_DRAINED]


async def test_a_replica_may_start_before_the_scheduler(mesh):
    caller = await mesh.start(replicas=0)
    await mesh.scheduler_part.aclose()
    await mesh.add_replica(*FAST, ready=False)
    await mesh.start_scheduler()

    async def serves():
        async with caller.post(COMPLETIONS, prompt="Once") as response:
            return response.status == 200

    await until(serves)


async def test_a_replica_that_returns_on_the_same_port_gets_the_first_request(mesh):
    caller = await mesh.start(*FAST)
    assert await replica_of(caller) == "r0"
    await mesh.replicas[0].kill()
    for _ in range(20):  # each would lengthen a back-off that was kept
        async with caller.post(COMPLETIONS, model="m", prompt="Once") as response:
            assert response.status == 503
    await mesh.add_replica(*FAST, listen=Address.parse(mesh.replicas[0].address))
    assert await replica_of(caller) == "r1"


async def test_a_request_assigned_just_before_a_drain_is_rerouted(mesh):
    caller = await mesh.start(*FAST, replicas=2)
    mesh.replicas[0].admission.lifecycle.held["drain"] = DRAINING  # with no heartbeat to announce it
    assert set(await asyncio.gather(*(replica_of(caller) for _ in range(6)))) == {"r1"}


@pytest.mark.slow
async def test_a_draining_shim_finishes_its_streams_and_refuses_new_ones(mesh):
    caller = await mesh.start("--sim-speed", 2)
    streams = [
        await caller.openai.completions.create(model="m", prompt="Once", stream=True, **GREEDY)
        for _ in range(10)
    ]
    shim = ShimStub(caller.channel)
    await shim.Drain(ShimDrainRequest())
    async with (
        caller.post(COMPLETIONS, prompt="Once") as refused,
        caller.http.get(f"{caller.url}/health") as health,
    ):
        assert (refused.status, health.status) == (503, 503)
    texts = {"".join([chunk.choices[0].text async for chunk in stream]) for stream in streams}
    assert texts == {joined([r async for r in caller.client.generate("Once", **GREEDY)])}
    assert (await shim.Drain(ShimDrainRequest(undo=True))).open_requests == 0
    assert await replica_of(caller)


async def test_at_the_end_of_the_shims_drain_callers_get_an_error(mesh):
    caller = await mesh.start()
    chunks = await caller.openai.chat.completions.create(
        model="m", messages=HELLO, max_tokens=9999, stream=True
    )
    await mesh.shim_part.aclose()
    with pytest.raises(openai.APIError, match="shut down before the answer was complete"):
        [chunk async for chunk in chunks]
    await caller.until_idle()


async def test_a_new_scheduler_is_given_time_to_hear_of_a_model_that_the_client_has_never_seen(
    mesh, monkeypatch
):
    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SETTLING_S", 900)
    caller, refusals = await mesh.start(replicas=0), []
    router = caller.client._router
    may_find = router.may_find
    monkeypatch.setattr(router, "may_find", lambda *args: refusals.append(args) or may_find(*args))
    answer = asyncio.create_task(caller.text("Once", model="m"))
    await until(lambda: refusals)
    await mesh.add_replica(*FAST)
    assert await answer
