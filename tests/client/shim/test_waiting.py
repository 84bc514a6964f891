"""What a caller gets while the fleet is full."""

import asyncio

import anthropic
import openai
import pytest

from dpmesh._net.credentials import Credentials
from dpmesh._net.directory import Directory
from dpmesh._net.gate import Gate
from tests.support.caller import CHAT, COMPLETIONS, HELLO
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import LIMIT_S, until

ENDLESS = {"prompt": "a", "max_tokens": 4000, "stream": True}
ONE_SLOW_SLOT = ("--max-num-seqs", 1, "--max-model-len", 4096, "--sim-speed", 0.2)


@pytest.fixture(autouse=True)
def _short_timers(monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.http.waiting.TICK_S", 0.02)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.http.relay.SILENCE_LIMIT_S", 0.1)


@pytest.mark.usefixtures("impatient")
async def test_a_queued_stream_gets_comments_that_the_sdk_ignores(mesh):
    caller = await mesh.start(*ONE_SLOW_SLOT)
    asked = {"model": "m", "messages": HELLO, "max_tokens": 3, "temperature": 0}
    async with caller.post(COMPLETIONS, **ENDLESS) as holder, caller.post(CHAT, stream=True, **asked) as raw:
        assert (raw.status, raw.content_type) == (200, "text/event-stream")
        assert await raw.content.readexactly(28) == b": keep-alive\n\n" * 2
        stream = await caller.openai.chat.completions.create(stream=True, **asked)
        await caller.until_queued(2)
        holder.close()
        assert (await raw.read()).endswith(b"data: [DONE]\n\n")
    text = "".join([chunk.choices[0].delta.content async for chunk in stream])
    assert text == (await caller.json(CHAT, **asked))["choices"][0]["message"]["content"]


@pytest.mark.usefixtures("impatient")
async def test_a_silence_within_a_stream_gets_comments_and_an_unstreamed_call_none(mesh):
    go_on = asyncio.Event()

    async def answer(request, reply):
        reply.start(200, "text/event-stream" if b"stream" in request.body else "application/json")
        reply.write(b"data: 1\n\n" if b"stream" in request.body else b"{", last=False)
        await go_on.wait()
        reply.write(b"}", last=True)

    caller = await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=ScriptedEngine(answer).open)
    whole = asyncio.ensure_future(caller.json(COMPLETIONS))
    async with caller.post(COMPLETIONS, stream=True) as stream:
        assert await stream.content.readexactly(9 + 28) == b"data: 1\n\n" + b": keep-alive\n\n" * 2
        go_on.set()
    assert await whole == {}


@pytest.mark.slow
@pytest.mark.usefixtures("impatient")
async def test_a_failure_after_the_first_comment_still_makes_both_sdks_raise(mesh):
    caller = await mesh.start(*ONE_SLOW_SLOT)
    asked = {"model": "m", "messages": HELLO, "max_tokens": 3, "stream": True}
    asked["extra_headers"] = {"x-dpmesh-timeout": "1"}
    async with (
        caller.post(COMPLETIONS, **ENDLESS),
        anthropic.AsyncAnthropic(base_url=caller.url, api_key="k") as sdk,
    ):
        await mesh.caller.until_sequences(1)
        mesh.replicas[0].engine.can_check = lambda request: False
        streams = await asyncio.gather(
            caller.openai.chat.completions.create(**asked), sdk.messages.create(**asked)
        )
        for stream, error in zip(streams, (openai.APIError, anthropic.APIError), strict=True):
            with pytest.raises(error, match="not complete after 1 s"):
                await anext(aiter(stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": [1] * 5000}, "maximum context length"),
        ({"prompt": "word " * 9000}, "maximum context length"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
    ],
)
async def test_a_hopeless_request_is_refused_while_the_fleet_is_still_full(mesh, body, cause, stream):
    caller = await mesh.start(*ONE_SLOW_SLOT)
    async with caller.post(COMPLETIONS, **ENDLESS) as holder:
        good = asyncio.ensure_future(caller.json(COMPLETIONS, prompt="b", max_tokens=1))
        await caller.until_queued(1)
        async with caller.post(COMPLETIONS, stream=stream, **body) as refused:
            assert (refused.status, cause in (await refused.json())["error"]["message"]) == (400, True)
        await caller.until_queued(1)
        assert (good.done(), mesh.replicas[0].engine.load().running) == (False, 1)
        holder.close()
    assert (await good)["usage"]["completion_tokens"] == 1


async def test_a_hopeless_request_is_checked_once_the_shim_has_heard_of_a_replica(mesh, monkeypatch):
    caller = await mesh.start(*ONE_SLOW_SLOT)
    async with caller.post(COMPLETIONS, **ENDLESS):
        asked = []
        with monkeypatch.context() as unheard:
            unheard.setattr(Directory, "routes", lambda _, model=None: asked.append(model) or [])
            refused = asyncio.ensure_future(caller.json(COMPLETIONS, model="m", prompt="a", temperature=-1))
            await caller.until_queued(1)
            asked.clear()
            await until(lambda: "m" in asked)
        with pytest.raises(AssertionError, match="temperature"):
            await asyncio.wait_for(refused, LIMIT_S)


async def test_the_meshs_errors_on_the_messages_route_are_anthropics(mesh):
    caller = await mesh.start(*ONE_SLOW_SLOT, max_queue=0, gate=Gate(Credentials("token")))
    cases = [
        ("wrong", "m", anthropic.AuthenticationError, "authentication_error"),
        ("token", "unknown", anthropic.NotFoundError, "not_found_error"),
        ("token", "m", anthropic.RateLimitError, "rate_limit_error"),
    ]
    async with caller.post(COMPLETIONS, **ENDLESS):
        for key, model, kind, name in cases:
            async with anthropic.AsyncAnthropic(base_url=caller.url, api_key=key, max_retries=0) as sdk:
                with pytest.raises(kind) as raised:
                    await sdk.messages.create(model=model, messages=HELLO, max_tokens=1)
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", name)
