"""A wide request runs on several replicas, and its caller sees one answer."""

import asyncio
import json
from collections import defaultdict
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from dpmesh._bodies import to_json
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh._tasks import background
from dpmesh.client._batch.dispatch import BatchRequest, Dispatcher
from dpmesh.client._calls import split
from dpmesh.client._shim.usage import TokenQuota
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.operations_pb2 import ApiKey, UsageRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.client.calls.known import until_known
from tests.support.caller import CHAT, COMPLETIONS, HELLO, joined
from tests.support.local import FAST
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SMALL = ("--max-num-seqs", 8, "--max-model-len", 100_000)
ENDLESS = {"max_tokens": 50_000}
SEEDED = {"seed": 5, "max_tokens": 6}
WIDE = [
    (COMPLETIONS, {"prompt": "Once", "n": 10, "logprobs": 1}),
    (COMPLETIONS, {"prompt": list("abcdefgh"), "return_token_ids": True}),
    (COMPLETIONS, {"prompt": [[1], [2, 3], [4]], "n": 8}),
    (CHAT, {"messages": HELLO, "n": 8}),
]


async def fleet(mesh, *flags, replicas=4, **options):
    return await until_known(await mesh.start(*SMALL, *flags, replicas=replicas, **options), replicas)


def served(mesh):
    return sum(replica.admission.served for replica in mesh.replicas)


def sequences(mesh):
    return sum(load.running + load.waiting for load in (replica.engine.load() for replica in mesh.replicas))


async def answers(caller):
    """What each way of asking gives, less what differs from one request to the next."""
    found = []
    for path, body in WIDE:
        whole = await caller.json(path, **body, **SEEDED)
        *chunks, last, done = await caller.events(
            path, **body, **SEEDED, stream_options={"include_usage": True}
        )
        assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, last]}) == 1
        by_index = defaultdict(list)
        for (choice,) in (chunk["choices"] for chunk in chunks):
            by_index[choice["index"]].append(choice)
        found.append((whole | {"id": 0, "created": 0}, by_index, last["usage"], done))
    request = GenerateRequest(text="Once", sampling={"n": 8, **SEEDED})
    for stream in (caller.stub.Generate(request), caller.client.generate("Once", n=8, **SEEDED)):
        first, *middle, last = responses = [response async for response in stream]
        assert first.request_id
        assert not any(each.request_id or each.HasField("usage") for each in middle)
        found.append(([joined(responses, index) for index in range(8)], last.usage))

    async def keep(_key, reply):
        found.append(json.loads(reply.body)["choices"])

    await Dispatcher(caller.client).run([BatchRequest(0, CHAT, to_json(WIDE[-1][1] | SEEDED))], keep)
    return found


async def test_every_way_of_asking_gets_the_answer_that_one_replica_gives(mesh, monkeypatch):
    monkeypatch.setattr(split, "_THREAD_BYTES", 2500)  # which only some of these replies pass
    caller = await fleet(mesh, *FAST, replicas=1)
    expected, requests = await answers(caller), served(mesh)
    for _ in range(3):
        await mesh.add_replica(*SMALL, *FAST)
    assert await answers(await until_known(caller, 4)) == expected
    await until(lambda: served(mesh) == 5 * requests)


async def test_wide_requests_start_beside_a_long_stream_on_each_replica_and_end_with_their_caller(mesh):
    caller = await fleet(mesh)
    async with AsyncExitStack() as streams:
        for number in range(4):
            await streams.enter_async_context(
                caller.post(COMPLETIONS, prompt=[number], stream=True, **ENDLESS)
            )
        for body in ({"prompt": "a", "n": 8}, {"prompt": list("abcdefgh")}):
            async with caller.post(COMPLETIONS, stream=True, **body, **ENDLESS):
                await until(lambda: sequences(mesh) == 12)
            await until(lambda: sequences(mesh) == 4)
            async with background(caller.json(COMPLETIONS, **body, **ENDLESS)):
                await until(lambda: sequences(mesh) == 12)
            await until(lambda: sequences(mesh) == 4)


async def test_one_slices_refusal_or_the_time_limit_is_the_reply_and_ends_the_rest(mesh, monkeypatch):
    monkeypatch.setattr(split, "HEAD_WAIT_S", 60)
    caller = await fleet(mesh)
    for stream in (False, True):
        async with caller.post(COMPLETIONS, prompt=[*"abcdefg", ""], stream=stream, **ENDLESS) as response:
            assert (response.status, "the prompt is empty" in await response.text()) == (400, True)
        await until(lambda: not sequences(mesh))
    body = {"prompt": "a", "n": 8, **ENDLESS}
    async with caller.http.post(
        caller.url + COMPLETIONS, json=body, headers={"x-dpmesh-timeout": "0.1"}
    ) as got:
        assert got.status == 504
    await until(lambda: not sequences(mesh))


async def test_an_unstreamed_request_outlives_a_replica_and_its_prompt_is_charged_once(mesh, monkeypatch):
    charges = []
    monkeypatch.setattr(TokenQuota, "_charge", lambda _self, _key, tokens, **_: charges.append(tokens))
    key = ApiKey(digest=digest("ana"), tenant="ana", max_requests=1, tokens_per_minute=10**6)
    admin = await fleet(mesh, "--sim-speed", 5, gate=Gate(Credentials("token"), [key]))
    async with mesh.calling("ana") as ana:
        asking = asyncio.ensure_future(ana.json(COMPLETIONS, prompt=[1] * 50, n=8, max_tokens=300))
        await (await until(lambda: next((r for r in mesh.replicas if r.engine.load().running), None))).kill()
        reply = await asking
    assert [choice["index"] for choice in reply["choices"]] == list(range(8))
    assert reply["usage"]["total_tokens"] == sum(charges) == 50 + 8 * 300
    (tenant,) = (await ShimStub(admin.channel).GetUsage(UsageRequest())).tenants
    assert (tenant.requests, tenant.prompt_tokens, tenant.output_tokens) == (1, 50, 8 * 300)


async def test_a_wide_request_that_kills_engines_costs_its_slices_and_at_most_two_more(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._calls.slices.MAX_SLICES", 4)
    caller = await fleet(mesh, "--sim-crash-on", "boom", replicas=8)
    for _ in range(2):
        async with caller.post(COMPLETIONS, prompt="boom", n=8) as response:
            assert (await response.json())["error"]["code"] == "quarantined"
    assert sum(replica.admission.suspects is not None for replica in mesh.replicas) <= 4 + 2


async def scripted(mesh, answer):
    async def any_request(request, reply):
        if request.body:
            return await answer(request, reply)
        reply.start(200, "text/plain")
        reply.write(b"ready", last=True)

    caller = await mesh.start(replicas=0)
    for _ in range(2):
        await mesh.add_replica(open_engine=ScriptedEngine(any_request).open)
    return await until_known(caller, 2)


@pytest.mark.parametrize("late", [False, True], ids=["at once", "after the stream began"])
async def test_vllms_own_refusal_of_a_slice_reaches_the_caller_in_its_words(mesh, monkeypatch, late):
    monkeypatch.setattr(split, "HEAD_WAIT_S", 0 if late else 60)
    refusal, state = b'{"error":{"message":"no"}}', SimpleNamespace(began=not late, open=0)

    async def answer(request, reply):
        if "bad" in json.loads(request.body)["prompt"]:
            await until(lambda: state.began and state.open)
            reply.start(400, "application/json")
            return reply.write(refusal, last=True)
        reply.start(200, "text/event-stream")
        reply.write(b'data: {"choices":[{"index":0,"text":"a"}]}\n\n', last=False)
        state.open += 1
        try:
            await asyncio.Future()
        finally:
            state.open -= 1

    caller = await scripted(mesh, answer)
    async with caller.post(COMPLETIONS, prompt=["a"] * 31 + ["bad"], stream=True) as response:
        state.began = True
        status, body = response.status, await response.read()
    if late:
        assert (status, body.split(b"\n\n")[1:]) == (200, [b"data: " + refusal, b"data: [DONE]", b""])
    else:
        assert (status, body) == (400, refusal)
    await until(lambda: not state.open)


async def test_embeddings_come_back_in_order_and_only_so_many_requests_are_split_at_once(mesh, monkeypatch):
    monkeypatch.setattr(split, "MAX_OPEN_SPLITS", 1)
    sizes = []

    async def answer(request, reply):
        sizes.append(len(inputs := json.loads(request.body)["input"]))
        await until(lambda: sum(sizes) % 64 == 0)
        data = [{"index": index, "embedding": ids} for index, ids in enumerate(inputs)]
        reply.start(200, "application/json")
        reply.write(
            to_json({"data": data, "usage": {"prompt_tokens": len(data), "total_tokens": len(data)}}),
            last=True,
        )

    caller, inputs = await scripted(mesh, answer), [[number] for number in range(32)]
    data = [{"index": number, "embedding": [number]} for number in range(32)]
    for _ in range(2):
        replies = await asyncio.gather(*(caller.json("/v1/embeddings", input=inputs) for _ in range(2)))
        assert replies == [{"data": data, "usage": {"prompt_tokens": 32, "total_tokens": 32}}] * 2
    assert sorted(sizes) == [16, 16, 16, 16, 32, 32]
