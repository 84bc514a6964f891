"""Every spelling of a prompt hashes alike, media has a size, and vLLM's priority orders the queues."""

import asyncio
import io
import wave
from base64 import b64encode

import aiohttp
import pytest

from dpmesh._bodies import to_json
from dpmesh.client._batch.dispatch import BatchRequest, Dispatcher
from dpmesh.client._calls.demand import order_of
from dpmesh.client._calls.media import AUDIO_TOKENS_PER_S, IMAGE_TOKENS, VIDEO_TOKENS, audio_tokens
from dpmesh.client._streams.leases import LeaseStream
from tests.client.calls.known import until_known
from tests.client.calls.test_prefixes import demand, shared_tokens, turns
from tests.support.caller import CHAT, COMPLETIONS, WEATHER_TOOL
from tests.support.local import FAST
from tests.support.waiting import until

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CACHED = {"cache_control": {"type": "ephemeral"}}
FUNCTION = WEATHER_TOOL["function"]
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\nthere"}
BILLING = "x-anthropic-billing-header: cch=1a2b;"


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def image(data="AAAA"):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "auto"}}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [SYSTEM, USER | {"content": [text("Hi\nthere")]}]}),
        (CHAT, {"messages": [SYSTEM, USER | {"content": [text("Hi", **CACHED), text("there")]}]}),
        (CHAT, {"messages": [SYSTEM | {"name": None}, USER | {"tool_calls": []}], "cache_salt": None}),
        (MESSAGES, {"system": "Be brief.", "messages": [USER]}),
        (MESSAGES, {"system": [text(BILLING), text("Be "), text("brief.", **CACHED)], "messages": [USER]}),
        (MESSAGES, {"messages": [SYSTEM | {"content": BILLING}, SYSTEM, USER]}),
        (RESPONSES, {"instructions": "Be brief.", "input": "Hi\nthere"}),
        (RESPONSES, {"input": [SYSTEM, USER | {"id": "m1", "content": [text("Hi\nthere", "input_text")]}]}),
    ],
)
def test_each_spelling_of_a_conversation_has_the_same_demand(path, body):
    assert demand(path, **body) == demand(CHAT, messages=[SYSTEM, USER])


def test_each_spelling_of_a_tool_or_an_image_has_the_same_demand():
    ours = demand(CHAT, tools=[WEATHER_TOOL], messages=turns([image()]))
    tool = {"input_schema": FUNCTION["parameters"], "name": "weather", "description": None, **CACHED}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert demand(MESSAGES, tools=[tool], messages=turns([block])) == ours
    part = {"type": "input_image", "image_url": image()["image_url"]["url"]}
    assert demand(RESPONSES, tools=[{"type": "function", **FUNCTION}], input=turns([part])) == ours


def test_a_billing_line_counts_where_vllm_keeps_it():
    one, other = (demand(MESSAGES, system=f"{BILLING}{n}", messages=[USER]) for n in range(2))
    assert not shared_tokens(one, other)
    one, other = (demand(CHAT, messages=[SYSTEM | {"content": f"{BILLING}{n}"}, USER]) for n in range(2))
    assert not shared_tokens(one, other)


def test_an_image_has_a_size_and_the_text_before_it_is_shared_whatever_it_shows():
    one, other = (demand(CHAT, messages=turns([text("a" * 4000), image(x)])) for x in ("AAAA", "BBBB" * 999))
    assert (one.media_tokens, other.media_tokens) == (IMAGE_TOKENS, IMAGE_TOKENS)
    assert one.prefix_ends[-1] == one.prompt_tokens == 1003 + IMAGE_TOKENS
    assert 900 < shared_tokens(one, other) <= 1001


def wav(seconds):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, 2, 22_050, 0, "NONE", ""))
        sound.writeframes(bytes(4 * 22_050 * seconds - 44))
    return file.getvalue()


@pytest.mark.parametrize(
    ("head", "size_bytes", "seconds"),
    [
        (wav(1), 88_200 * 7, 7),
        (b"fLaC" + bytes(14) + (48_000 << 44 | 48_000 * 9).to_bytes(8), 100, 9),
        (b"\xff\xfb\xe0\x00", 40_000 * 3, 3),
        (b"ID3\x04\x00\x00\x00\x00\x01\x00" + bytes(128) + b"\xff\xf3\x40\x00", 4000 * 5, 5),
        (b"OggS", 16_000 * 11, 11),
        (b"RIFF....WAVEfmt ", 16_000, 1),
        (b"fLaC" + bytes(14) + (1 << 44 | 2**35).to_bytes(8), 100, 4 * 3600),
    ],
    ids=["wav", "flac", "mp3", "tagged mp3", "another format", "cut short", "absurd"],
)
def test_audio_is_sized_by_its_length(head, size_bytes, seconds):
    assert audio_tokens(head, size_bytes) == seconds * AUDIO_TOKENS_PER_S


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        (CHAT, {"messages": turns([{"input_audio": {"data": b64encode(wav(2)).decode()}}])}, 50),
        (CHAT, {"messages": turns([{"input_audio": {"data": "é"}}])}, 1),
        (CHAT, {"messages": turns([{"audio_url": {"url": "http://localhost/a.wav"}}])}, 750),
        (CHAT, {"messages": turns([{"video_url": "v"}, image()])}, VIDEO_TOKENS + IMAGE_TOKENS),
        ("/rerank", {"query": {"content": [image()]}, "documents": ["a", "b", "c"]}, 3 * IMAGE_TOKENS),
        ("/v2/embed", {"images": ["data:image/png;base64," + "A" * 9999] * 2}, 2 * IMAGE_TOKENS),
    ],
)
def test_media_counts_in_the_prompt_wherever_it_is(path, body, tokens):
    found = demand(path, **body)
    assert found.prompt_tokens - 5 <= found.media_tokens == tokens <= found.prompt_tokens


@pytest.mark.parametrize(
    ("given", "header", "order"),
    [
        (None, None, 0),
        (-9, None, -9),
        (9, "-3", -3),
        (9, "soon", 9),
        ([], None, 0),
        (10**30, None, 2**63 - 1),
    ],
)
def test_the_order_is_vllms_priority(given, header, order):
    assert order_of({"priority": given}, header) == order


@pytest.fixture
def asks(monkeypatch):
    seen, take = [], LeaseStream.take
    monkeypatch.setattr(
        LeaseStream, "take", lambda self, ask, avoid: seen.append(ask) or take(self, ask, avoid)
    )
    return seen


@pytest.mark.slow
async def test_the_scheduler_is_told_the_order_and_the_length_of_an_upload(mesh, asks):
    caller = await mesh.start(*FAST)
    await caller.json(COMPLETIONS, prompt="a", priority=9)
    await caller.http.post(caller.url + COMPLETIONS, json={"prompt": "a"}, headers={"X-Vllm-Priority": "-2"})
    row = BatchRequest(0, COMPLETIONS, to_json({"prompt": "a", "priority": 4}))
    await Dispatcher(caller.client).run([row], lambda *_: asyncio.sleep(0))
    form = aiohttp.FormData({"model": "m", "file": io.BytesIO(wav(3))})
    await caller.http.post(f"{caller.url}/v1/audio/transcriptions", data=form)
    assert [ask.order for ask in asks] == [9, -2, 4, 0]
    assert asks[-1].demand.prompt_tokens == asks[-1].demand.media_tokens == 3 * AUDIO_TOKENS_PER_S


@pytest.mark.slow
async def test_a_models_names_share_hashes_and_an_adapter_has_its_own(mesh, asks):
    caller = await mesh.start(*FAST, "--served-model-name", "m", "alias")
    await caller.client.add_adapter("sql", "some/adapter")
    await until_known(caller, 1)
    await until(lambda: "sql" in caller.client._router.directory.models)

    async def hashes(model):
        await caller.json(COMPLETIONS, model=model, prompt="Once", max_tokens=1)
        async with mesh.calling(None) as new:  # whose first request comes before it knows the fleet
            await new.text("Once", model=model or "", max_tokens=1)
        assert asks[-1].demand.prefix_hashes == asks[-2].demand.prefix_hashes
        return asks[-1].demand.prefix_hashes

    assert await hashes("m") == await hashes("alias") == await hashes(None) != await hashes("sql")


@pytest.mark.slow
async def test_with_no_scheduler_the_lowest_priority_goes_first(mesh):
    caller = await until_known(await mesh.start("--max-num-seqs", 1), 1)
    router, ended = caller.client._router, []
    holder = caller.client.generate("a", max_tokens=50_000)
    await anext(holder)
    await mesh.scheduler_part.aclose()

    async def note(key, reply):
        ended.append((key, reply.status))

    rows = [
        BatchRequest(n, COMPLETIONS, to_json({"prompt": "a", "max_tokens": 1, "priority": n}))
        for n in (9, -9, 0)
    ]
    running = asyncio.ensure_future(Dispatcher(caller.client).run(rows, note))
    await until(lambda: sum(line.requests for line in router.backlog._lines.values()) == 3)
    await holder.aclose()
    await running
    assert ended == [(-9, 200), (0, 200), (9, 200)]
