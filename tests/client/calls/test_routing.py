"""Requests through the scheduler to sim replicas."""

import asyncio
import random
from collections import Counter

import grpc
import pytest

import dpmesh
from dpmesh import MeshError
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import AssignRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST
from tests.support.waiting import until

ENDLESS = 100_000


async def replica_of(stream):
    responses = [response async for response in stream]
    return responses[0].replica_id


@pytest.mark.slow
async def test_load_is_exact_after_a_thousand_requests_end_in_every_way(mesh):
    caller = await mesh.start("--max-num-seqs", 8, "--sim-speed", 3, replicas=2)
    client, rng = caller.client, random.Random(1)
    long_streams = [client.generate(f"long {i}", max_tokens=ENDLESS) for i in range(3)]
    for stream in long_streams:
        await anext(stream)

    async def cancel_soon():
        task = asyncio.create_task(caller.text("soon", max_tokens=ENDLESS))
        await asyncio.sleep(rng.uniform(0, 0.03))
        task.cancel()
        await asyncio.wait([task])

    async def cancel_mid_stream():
        async for _ in client.generate("mid", max_tokens=ENDLESS):
            break

    endings = [
        lambda: caller.text("fine", max_tokens=2),
        lambda: caller.text("bad", temperature=-1),
        lambda: caller.text("late", max_tokens=ENDLESS, timeout_s=rng.uniform(0.001, 0.05)),
        cancel_soon,
        cancel_mid_stream,
    ]
    errors = Counter()

    async def worker():
        for _ in range(10):
            try:
                await rng.choice(endings)()
            except MeshError as error:
                errors[error.reason] += 1

    for _ in range(4):
        doomed = await mesh.add_replica("--max-num-seqs", 8)
        wave = asyncio.gather(*(worker() for _ in range(25)))
        await until(lambda: doomed.engine.load().running or wave.done())  # noqa: B023
        await doomed.kill()
        await wave
    assert errors[reasons.INVALID_REQUEST] > 100
    assert errors[reasons.TIMED_OUT] > 100
    await caller.until_sequences(3)
    await caller.until_queued(0)
    for stream in long_streams:
        await stream.aclose()
    await caller.until_idle()


async def test_a_fast_replica_takes_the_work_that_a_slow_one_would_hold_up(mesh):
    caller = await mesh.start("--max-num-seqs", 4, "--sim-freeze-on", "task")  # as slow as can be
    await mesh.add_replica("--max-num-seqs", 4, *FAST)
    tasks = [asyncio.create_task(replica_of(caller.client.generate(f"task {i}"))) for i in range(80)]
    await until(lambda: sum(task.done() for task in tasks) >= 76)
    assert {task.result() for task in tasks if task.done()} == {"r1"}
    await mesh.replicas[0].kill()
    assert set(await asyncio.gather(*tasks)) == {"r1"}


async def test_a_full_queue_refuses_at_once_and_says_when_to_retry(mesh):
    caller = await mesh.start("--max-num-seqs", 1, max_queue=10)
    holder = caller.client.generate("Once", max_tokens=ENDLESS)
    await anext(holder)
    waiters = asyncio.gather(*(caller.text("Once", max_tokens=1) for _ in range(10)))
    await caller.until_queued(10)
    async with caller.post(COMPLETIONS, prompt="Once") as response:
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert "full" in (await response.json())["error"]["message"]
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await caller.stub.Generate(GenerateRequest(text="Once")).read()
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    (status,) = await caller.client.status()
    assert (status.full, status.utilization, status.limiting_resource) == (
        True,
        100,
        fleet.RESOURCE_SEQUENCES,
    )
    await holder.aclose()
    assert all(await waiters)


async def test_a_request_moves_on_when_its_replica_dies_before_any_output(mesh):
    caller = await mesh.start("--sim-crash-on", "boom")
    await mesh.add_replica(*FAST)
    answers = await asyncio.gather(*(replica_of(caller.client.generate(f"boom {i}")) for i in range(4)))
    assert answers == ["r1"] * 4
    await until(mesh.replicas[0].task.done)


async def test_each_model_goes_to_its_own_replicas(mesh):
    caller = await mesh.start(*FAST)
    await mesh.add_replica(*FAST, model="other")
    assert await replica_of(caller.client.generate("Once", model="m")) == "r0"
    assert await replica_of(caller.client.generate("Once", model="other")) == "r1"
    with pytest.raises(MeshError, match="name a model; the mesh serves 'm', 'other'"):
        await caller.text("Once")


async def test_a_drained_replica_finishes_its_stream_and_gets_no_more(mesh):
    caller = await mesh.start(replicas=2)
    stream = caller.client.generate("Once", max_tokens=100)
    busy = (await anext(stream)).replica_id
    assert (await caller.client.drain(busy)).state in (
        fleet.REPLICA_STATE_DRAINING,
        fleet.REPLICA_STATE_DRAINED,
    )
    others = await asyncio.gather(
        *(replica_of(caller.client.generate("Once", max_tokens=1)) for _ in range(8))
    )
    assert busy not in others
    assert [response async for response in stream][-1].usage.completion_tokens == 100
    with pytest.raises(MeshError, match="no replica has the id 'nobody'"):
        await caller.client.drain("nobody")


async def test_a_stub_can_take_a_lease_and_call_the_replica_itself(mesh):
    caller = await mesh.start(*FAST)
    async with grpc.aio.insecure_channel(str(mesh.scheduler)) as channel:
        lease = await SchedulerStub(channel).Assign(AssignRequest(model="m", demand=Demand(prompt_tokens=1)))
    assert (await caller.loads())[0].waiting == 1
    async with grpc.aio.insecure_channel(lease.address) as channel:
        request = GenerateRequest(text="Once", sampling=SamplingParams(max_tokens=2), lease=lease)
        assert await replica_of(InferenceStub(channel).Generate(request)) == lease.replica_id
        await caller.until_idle()
        request.lease.incarnation ^= 1
        with pytest.raises(grpc.aio.AioRpcError, match="has restarted"):
            await InferenceStub(channel).Generate(request).read()


async def test_a_watch_reports_changes_without_polling(mesh):
    caller = await mesh.start("--max-num-seqs", 2)
    watch = caller.client.watch_status()
    assert [model.utilization for model in await anext(watch)] == [0]
    stream = caller.client.generate("Once", max_tokens=ENDLESS)
    await anext(stream)
    async for (model,) in watch:
        if model.running:
            break
    assert (model.utilization, model.full) == (50, False)
    await watch.aclose()
    await stream.aclose()


async def test_a_reader_that_stalls_fails_alone(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._streams.link.UNREAD_LIMIT_BYTES", 2000)
    caller = await mesh.start(*FAST)
    stalled = caller.client.generate("Once", max_tokens=ENDLESS)
    await anext(stalled)
    await caller.until_idle()
    assert await caller.text("Once")
    with pytest.raises(MeshError) as failure:
        await replica_of(stalled)
    assert failure.value.reason == reasons.READER_TOO_SLOW


async def test_without_a_scheduler_the_error_names_its_address(unused_tcp_port):
    async with dpmesh.connect(f"127.0.0.1:{unused_tcp_port}") as client:
        for call in (client.status, lambda: anext(client.generate("Once"))):
            with pytest.raises(
                MeshError, match=f"no scheduler answers at 127.0.0.1:{unused_tcp_port}"
            ) as failure:
                await call()
            assert failure.value.retryable


async def test_a_mistyped_sampling_parameter_is_named():
    async with dpmesh.connect() as client:
        with pytest.raises(TypeError, match="max_token'"):
            client.generate("Once", max_token=1)
