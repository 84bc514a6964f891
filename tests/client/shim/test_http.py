"""The OpenAI port: statuses, and bodies that pass through untouched."""

import asyncio
import io
import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import MeshError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from tests.support.caller import CHAT, COMPLETIONS, HELLO
from tests.support.demands import demand_of
from tests.support.local import FAST
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until


def replying(status, content_type, *parts):
    async def answer(request, reply):
        reply.start(status, content_type)
        for index, part in enumerate(parts, 1):
            reply.write(part, last=index == len(parts))
            await asyncio.sleep(0)

    return ScriptedEngine(answer)


async def serving(mesh, engine, replicas=1):
    caller = await mesh.start(replicas=0)
    for _ in range(replicas):
        await mesh.add_replica(open_engine=engine.open)
    return caller


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unknown_model_is_404_and_a_model_without_replicas_is_503(mesh, stream):
    caller = await mesh.start()
    create = caller.openai.chat.completions.create
    with pytest.raises(openai.NotFoundError, match="'gpt' does not exist; the mesh serves 'm'"):
        await create(model="gpt", messages=HELLO, stream=stream)
    await mesh.replicas[0].kill()
    with pytest.raises(openai.InternalServerError, match="no ready replica") as failure:
        await create(model="m", messages=HELLO, stream=stream)
    assert (failure.value.status_code, failure.value.code) == (503, "no_replica")
    assert failure.value.response.headers["retry-after"] == "1"
    async with caller.http.get(f"{caller.url}/health") as response:
        assert response.status == 503


async def test_an_engines_400_comes_back_as_it_is_and_is_not_retried(mesh):
    engine = replying(400, "application/json", b'{"error": {"message": "too long", "new": 1}}')
    caller = await serving(mesh, engine, replicas=2)
    async with caller.post(CHAT, messages=HELLO, stream=True) as response:
        assert (response.status, await response.json()) == (400, {"error": {"message": "too long", "new": 1}})
    assert len(engine.requests) == 1


async def test_unknown_fields_key_order_and_large_integers_survive_both_ways(mesh):
    reply = b'{"z": 9007199254740993, "a": {"invented": [1.0, null]}, "m": "\\u00e9"}'
    engine = replying(200, "application/json", reply)
    caller = await serving(mesh, engine)
    body = (
        b'{"model":"m", "messages":[], "seed":9007199254740993, "temperature":0.0, "invented":true,\r\n'
        b'"chat_template_kwargs":{"x":1}, "response_format":{"schema":{"z":{},"a":{},"m":{}}}}'
    )
    async with caller.http.post(caller.url + CHAT, data=body, headers={"x-request-id": "mine"}) as response:
        assert await response.read() == reply
        assert (response.headers["x-request-id"], response.headers["x-dpmesh-replica"]) == ("mine", "r0")
    assert [request.body for request in engine.requests] == [body]


@pytest.mark.slow
async def test_a_reply_cut_at_every_byte_gives_the_same_text(mesh):
    pieces = ["海と", "🌊\u2028", "naïve\u2029\x85"]
    events = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces]
    whole = "".join(f"data: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events).encode()
    whole += b"data: [DONE]\n\n"

    async def answer(request, reply):
        cut = json.loads(request.body)["seed"]
        reply.start(200, "text/event-stream")
        reply.write(whole[:cut], last=False)
        await asyncio.sleep(0.001)
        reply.write(whole[cut:], last=True)

    caller = await serving(mesh, ScriptedEngine(answer))
    for cut in range(1, len(whole)):
        chunks = await caller.openai.chat.completions.create(model="m", messages=HELLO, stream=True, seed=cut)
        assert [chunk.choices[0].delta.content async for chunk in chunks] == pieces


async def test_a_death_mid_stream_with_no_other_replica_makes_the_sdk_raise(mesh):
    caller = await mesh.start()
    chunks = await caller.openai.chat.completions.create(
        model="m", messages=HELLO, max_tokens=9999, stream=True
    )
    await anext(chunks)
    await mesh.replicas[0].kill()
    with pytest.raises(openai.APIError, match="replica"):
        [chunk async for chunk in chunks]


async def test_an_unstreamed_call_is_redone_whole_after_a_death(mesh):
    caller = await mesh.start()
    ask = {"prompt": "Once", "max_tokens": 1000, "temperature": 0}
    answer = asyncio.create_task(caller.json(COMPLETIONS, **ask))
    await until(lambda: mesh.replicas[0].engine.load().steps > 3)
    await mesh.add_replica(*FAST)
    await mesh.replicas[0].kill()
    assert (await answer)["choices"] == (await caller.json(COMPLETIONS, **ask))["choices"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"prompt": ', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"model": 3}', "model must be a string"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"a":' * 129 + b"1" + b"}" * 129, "the limit is 128"),
        (b'{"prompt": "\\ud800"}', "lone surrogate"),
        (b'{"prompt": "a", "n": 1000000}', "over the limit of 16384 sequences"),
        (b'{"prompt": "a", "kv_transfer_params": {"remote_host": "x"}}', "kv_transfer_params"),
        (b'{"model": "m"}', "'prompt' is required"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_body_is_a_400_that_names_the_cause(mesh, body, cause):
    caller = await mesh.start()
    async with caller.http.post(caller.url + COMPLETIONS, data=body) as response:
        assert response.status == 400
        assert cause in (await response.json())["error"]["message"]


async def test_a_body_over_the_limit_is_refused_before_it_is_read(mesh):
    await mesh.start()
    reader, writer = await asyncio.open_connection(*mesh.shim.http)
    writer.write(
        f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode()
    )
    assert b" 413 " in await reader.readline()
    writer.close()


async def test_an_unknown_route_is_an_openai_error(mesh):
    caller = await mesh.start()
    async with caller.post("/v1/load_lora_adapter") as response:
        assert response.status == 404
        assert "/v1/load_lora_adapter" in (await response.json())["error"]["message"]


async def test_the_model_list_has_every_model(mesh):
    caller = await mesh.start("--max-model-len", 512)
    await mesh.add_replica(model="org/other")
    assert [model.id async for model in caller.openai.models.list()] == ["m", "org/other"]
    assert (await caller.openai.models.retrieve("m")).max_model_len == 512
    assert (await caller.openai.models.retrieve("org/other")).id == "org/other"


def test_media_bytes_are_not_text_tokens_and_each_prompt_is_a_sequence():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}
    body = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": "x" * 400}]}]}
    with_media = demand_of(CHAT, json.dumps(body).encode())
    assert 100 <= with_media.prompt_tokens - with_media.media_tokens < 120
    demand = demand_of(COMPLETIONS, b'{"prompt": [[1, 2, 3], [4, 5]], "n": 3}')
    assert (demand.prompt_tokens, demand.sequences) == (5, 6)


FIELDS = ["model", "messages", "prompt", "input", "n", "content", "max_tokens", "cache_salt", "vllm_xargs"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4),
)


@given(st.sampled_from([CHAT, COMPLETIONS]), st.dictionaries(st.sampled_from(FIELDS), ANY_JSON))
def test_any_json_is_described_or_refused(path, fields):
    try:
        demand = demand_of(path, json.dumps(fields).encode())
    except MeshError:
        return
    assert demand.sequences >= 1


async def test_20_mib_cross_every_hop_in_both_directions(mesh):
    big = b'{"model": "m", "prompt": "%s"}' % (b"a" * (20 << 20))
    engine = replying(200, "application/json", big)
    caller = await serving(mesh, engine)
    async with caller.http.post(caller.url + COMPLETIONS, data=io.BytesIO(big)) as response:
        assert await response.read() == big
    assert [len(request.body) for request in engine.requests] == [len(big)]
    assert len(await caller.ready()) == 1


def test_a_body_of_countless_small_parts_is_refused_unparsed_and_quoted_text_is_not():
    for part in (b'"a",', b'"\\\\",', b"[],"):
        with pytest.raises(MeshError, match="strings and brackets"):
            demand_of(CHAT, b'{"messages": [%s 1]}' % (part * 600_000))
    assert demand_of(COMPLETIONS, json.dumps({"prompt": '"a" ' * 600_000}).encode()).prompt_tokens == 600_000


async def test_the_bodies_of_open_requests_are_bounded_together(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.admission.MAX_HELD_BYTES", 1500)
    caller, ask = await mesh.start(), {"prompt": "a" * 1000, "max_tokens": 9999, "stream": True}
    for _ in range(2):
        async with caller.post(COMPLETIONS, **ask) as first, caller.post(COMPLETIONS, **ask) as second:
            assert (first.status, second.status) == (200, 429)
        await caller.until_idle()


async def test_a_chunked_body_over_the_configured_limit_is_413_and_reaches_no_replica(mesh):
    async def chunks():
        yield b'{"prompt": "'
        yield b"a" * (1 << 20)
        yield b'"}'

    caller = await mesh.start(shim={"max_request_bytes": 1 << 20})
    async with caller.http.post(caller.url + COMPLETIONS, data=chunks()) as response:
        assert (response.status, response.headers.get("retry-after")) == (413, None)
        assert "1 MiB" in await response.text()
    assert (await caller.loads())[0].served == 0


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{", b" 408 "),
        (f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nX-Long: {'a' * 9000}\r\n\r\n", b" 400 "),
        ("\x00\x01 a secret\r\n\r\n", b" 400 "),
        (f"POST {CHAT} HTTP/1.1\r\nHost: a", b""),
    ],
    ids=["slow body", "long header", "junk", "slow headers"],
)
async def test_slow_long_and_junk_requests_are_dropped(mesh, monkeypatch, caplog, sent, answer):
    monkeypatch.setattr("dpmesh.client._shim.http.body.BODY_GRACE_S", 0.1)
    if not answer:
        monkeypatch.setattr("dpmesh.client._shim.http.port.IDLE_LIMIT_S", 0.5)
    caller = await mesh.start(*FAST)
    reader, writer = await asyncio.open_connection(*mesh.shim.http)
    writer.write(sent.encode())
    line = await reader.readline()
    assert answer in line if answer else not line
    writer.close()
    assert await caller.text("Once")
    assert "secret" not in caplog.text
