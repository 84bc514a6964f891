"""How fast a batch's requests are sent, and which failures are their own."""

import asyncio
import json

import pytest

import dpmesh
from dpmesh._bodies import to_json
from dpmesh._tasks import background
from dpmesh.client._batch import dispatch
from dpmesh.client._batch.dispatch import BatchRequest, Dispatcher
from dpmesh.v1.error_pb2 import NO_REPLICA, NO_SCHEDULER
from tests.support.local import FAST
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until


def requests(count, prompt="Hello", taken=None):
    for index in range(count):
        if taken is not None:
            taken.append(index)
        yield BatchRequest(index, "/v1/completions", to_json({"prompt": prompt, "max_tokens": 2}))


async def replies(client, *args):
    found = {}

    async def keep(index, reply):
        found[index] = reply

    await Dispatcher(client).run(requests(*args), keep)
    return found


async def test_a_full_queue_slows_the_batch_and_fails_no_row(mesh, monkeypatch):
    monkeypatch.setattr(dispatch, "_PAUSE_S", 0.02)
    caller = await mesh.start(*FAST, "--max-num-seqs", 2, max_queue=3)
    found = await replies(caller.client, 40)
    assert [json.loads(found[index].body)["usage"]["completion_tokens"] for index in range(40)] == [2] * 40


async def test_large_prompts_are_read_only_as_fast_as_they_are_answered(mesh, monkeypatch):
    monkeypatch.setattr(dispatch, "_BYTES_PER_REPLICA", 50_000)
    released, taken = asyncio.Event(), []

    async def answer(request, reply):
        await released.wait()
        reply.start(200, "application/json")
        reply.write(b"{}", last=True)

    engine = ScriptedEngine(answer)
    caller = await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=engine.open)
    async with background(replies(caller.client, 50, "x" * 10_000, taken)) as run:
        await until(lambda: engine.requests and len(taken) >= 10)
        assert len(taken) == 10
        released.set()
        assert len(await run) == 50


async def test_a_missing_mesh_stops_the_batch_instead_of_failing_its_rows(unused_tcp_port):
    async with dpmesh.connect(f"127.0.0.1:{unused_tcp_port}") as client:
        with pytest.raises(dpmesh.MeshError) as raised:
            await replies(client, 5)
    assert raised.value.reason == NO_SCHEDULER


async def test_a_mesh_that_dies_under_a_batch_stops_it_too(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._calls.retries.PATIENCE_S", 0.2)
    caller = await mesh.start("--sim-freeze-on", "Hello")
    async with background(replies(caller.client, 5)) as run:
        await caller.until_sequences(5)
        await mesh.scheduler_part.aclose()
        await mesh.replicas[0].kill()
        # Its port stays open for a moment as it stops, and on a slow machine patience runs out first.
        with pytest.raises(dpmesh.MeshError, match=r"cannot connect to replica|r0 is draining") as raised:
            await run
    assert raised.value.reason == NO_REPLICA
