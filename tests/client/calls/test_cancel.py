"""A caller that leaves stops the engine's work, and leaves nothing behind. Also run on the oldest grpcio."""

import asyncio
import gc
import tracemalloc

import grpc
import pytest

from dpmesh import MeshError
from dpmesh.v1.error_pb2 import TIMED_OUT
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.caller import COMPLETIONS
from tests.support.waiting import until

ENDLESS = 100_000  # ten minutes of tokens


async def test_breaking_out_of_a_stream_aborts_it(mesh):
    caller = await mesh.start()
    async for _ in caller.client.generate("Once", max_tokens=ENDLESS):
        await caller.until_sequences(1)
        break
    await caller.until_idle()
    assert (await caller.loads())[0].served == 0


@pytest.mark.parametrize("door", ["shim", "replica"])
async def test_cancelling_a_stub_call_aborts_it(mesh, door):
    caller = await mesh.start()
    address = str(mesh.shim.grpc) if door == "shim" else mesh.replicas[0].address
    async with grpc.aio.insecure_channel(address) as channel:
        request = GenerateRequest(text="Once", sampling=SamplingParams(max_tokens=ENDLESS, n=4))
        call = InferenceStub(channel).Generate(request)
        await call.read()
        await caller.until_sequences(4)
        call.cancel()
        await caller.until_idle()


async def test_a_time_limit_covers_the_queue_and_the_answer(mesh):
    caller = await mesh.start("--max-num-seqs", 1)
    asks = [caller.text("Once", max_tokens=ENDLESS, timeout_s=limit_s) for limit_s in (0.6, 0.3)]
    failures = await asyncio.gather(*asks, return_exceptions=True)
    assert [(type(failure), failure.reason) for failure in failures] == [(MeshError, TIMED_OUT)] * 2
    await caller.until_idle()


async def test_a_request_cancelled_in_the_queue_never_reaches_an_engine(mesh):
    caller = await mesh.start("--max-num-seqs", 1, "--sim-crash-on", "queued")
    holder = caller.client.generate("Once", max_tokens=ENDLESS)
    await anext(holder)
    waiters = [
        asyncio.create_task(caller.text("queued")),
        asyncio.create_task(caller.json(COMPLETIONS, prompt="queued")),
    ]
    await caller.until_queued(2)
    for waiter in waiters:
        waiter.cancel()
    await caller.until_queued(0)
    await holder.aclose()
    assert await caller.text("Once", max_tokens=2)
    assert not mesh.replicas[0].task.done()


async def cancel_many(caller, count):
    async def read_one_and_leave():
        async for _ in caller.client.generate("Once", max_tokens=400):
            break

    async def leave_early(turns):
        task = asyncio.create_task(read_one_and_leave())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    for _ in range(count // 100):
        await asyncio.gather(*(read_one_and_leave() if i % 2 else leave_early(i // 4) for i in range(100)))
    await caller.until_idle()


@pytest.mark.slow
async def test_cancels_leak_no_task_and_under_100_bytes_each(mesh, monkeypatch):
    """The prefix caches and the record of requests are small, so that they are soon as full as they get."""
    for limit in ("RECENT_REQUESTS", "TROUBLED_REQUESTS"):
        monkeypatch.setattr(f"dpmesh.scheduler._monitoring.record.{limit}", 20)
    caller = await mesh.start("--sim-kv-tokens", 480)
    await cancel_many(caller, 100)
    tasks = len(asyncio.all_tasks())
    tracemalloc.start()
    try:
        sizes = []
        for count in (600, 2000):
            await cancel_many(caller, count)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100 * 2000
    await until(lambda: len(asyncio.all_tasks()) <= tasks)
