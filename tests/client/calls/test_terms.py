"""Priorities, tenants and deadlines, from each door to the queue."""

import asyncio

import pytest

from dpmesh import MeshError
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh.scheduler._core import Core
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.operations_pb2 import ApiKey
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, PRIORITY_INTERACTIVE
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST

BATCH_FOR_ANA = {"x-dpmesh-priority": "Batch", "x-dpmesh-tenant": "ana"}


@pytest.fixture
def asked(monkeypatch):
    seen, request = [], Core.request

    def record(core, ask, now):
        assert not ask.waited_s, "a first attempt passed for a retry"
        seen.append((ask.priority, ask.tenant))
        return request(core, ask, now)

    monkeypatch.setattr(Core, "request", record)
    return seen


async def through_each_door(caller, headers):
    async with caller.http.post(caller.url + COMPLETIONS, json={"prompt": "a"}, headers=headers) as response:
        assert response.status == 200
    priority, tenant = headers["x-dpmesh-priority"].lower(), headers["x-dpmesh-tenant"]
    assert await caller.text("a", priority=priority, tenant=tenant)


async def test_each_door_passes_on_priority_and_tenant(mesh, asked):
    caller = await mesh.start(*FAST)
    await through_each_door(caller, BATCH_FOR_ANA)
    assert [
        r async for r in caller.stub.Generate(GenerateRequest(text="a"), metadata=list(BATCH_FOR_ANA.items()))
    ]
    await caller.text("a")
    assert asked == [(PRIORITY_BATCH, "ana")] * 3 + [(PRIORITY_INTERACTIVE, "")]


async def test_a_key_fixes_the_tenant_and_the_highest_priority(mesh, asked):
    key = ApiKey(digest=digest("key"), tenant="bo", batch_only=True, max_requests=9)
    await mesh.start(*FAST, gate=Gate(Credentials("token"), [key]))
    async with mesh.calling("key") as caller:
        await through_each_door(caller, {**BATCH_FOR_ANA, "x-dpmesh-priority": "interactive"})
    assert asked == [(PRIORITY_BATCH, "bo")] * 2


async def test_a_chat_passes_a_queued_batch(mesh):
    caller = await mesh.start("--max-num-seqs", 1, *FAST)
    holder = caller.client.generate("a", max_tokens=100_000)
    await anext(holder)
    batch = [asyncio.create_task(caller.text("a", max_tokens=200, priority="batch")) for _ in range(20)]
    await caller.until_queued(20)
    chat = asyncio.create_task(caller.text("a", max_tokens=1))
    await caller.until_queued(21)
    await holder.aclose()
    await chat
    assert sum(row.done() for row in batch) <= 2
    await asyncio.gather(*batch)


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({"x-dpmesh-timeout": "0.05"}, 504, "timed_out"),
        ({"x-dpmesh-timeout": "soon"}, 400, "must be seconds"),
        ({"x-dpmesh-priority": "high"}, 400, "not interactive or batch"),
        ({"x-dpmesh-tenant": "a" * 257}, 400, "256"),
    ],
)
async def test_a_deadline_in_the_queue_or_a_bad_header_is_named(mesh, headers, status, cause):
    caller = await mesh.start("--max-num-seqs", 1)
    holder = caller.client.generate("a", max_tokens=100_000)
    await anext(holder)
    async with caller.http.post(caller.url + COMPLETIONS, json={"prompt": "a"}, headers=headers) as response:
        assert (response.status, cause in await response.text()) == (status, True)
    await holder.aclose()


async def test_a_key_is_held_to_its_limit_in_the_schedulers_queue(mesh):
    key = ApiKey(digest=digest("key"), max_requests=2)
    await mesh.start("--max-num-seqs", 1, *FAST, gate=Gate(Credentials("token"), [key]))
    async with mesh.calling("key") as caller:
        for _ in range(2):
            holder = mesh.caller.client.generate("a", max_tokens=100_000)
            await anext(holder)
            waiting = asyncio.gather(*(caller.text("a") for _ in range(2)))
            await caller.until_queued(2)
            with pytest.raises(MeshError, match="limit of 2"):
                await caller.text("a")
            await holder.aclose()
            assert all(await waiting)
