"""Servers attached to a mesh: what reaches them, and what callers see when they fail."""

import asyncio
import json
import logging
from collections import Counter

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._lifecycle import RESTARTING, UNREACHABLE
from dpmesh._tasks import background
from dpmesh.replica._engines.attached.server import ServerUnfitError, base_url, whole_events
from tests.support.attached import MockServer, attaching
from tests.support.caller import COMPLETIONS
from tests.support.heartbeats import closed
from tests.support.local import FAST
from tests.support.waiting import until

KEY = "the-servers-own-key"
SLOW = ("--sim-speed", 1)


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr("dpmesh.replica._attachment.RETRY_INTERVAL_S", 0.02)
    for name in ("SHORTEST_PAUSE_S", "BUSY_PAUSE_S", "IDLE_PAUSE_S"):
        monkeypatch.setattr(f"dpmesh.replica._engines.attached.engine.{name}", 0.01)


async def state_of(caller, replica_id):
    return next((r for r in await caller.client.replicas() if r.info.id == replica_id), None)


async def until_state(caller, replica_id, state):
    async def reached():
        return (found := await state_of(caller, replica_id)) and found.state == state and found

    return await until(reached)


async def answered_by(caller, prompt, **body):
    async with caller.post(COMPLETIONS, prompt=prompt, **{"max_tokens": 2, **body}) as response:
        assert response.status == 200, await response.text()
        await response.read()
        return response.headers["x-dpmesh-replica"]


async def test_the_request_arrives_as_it_was_sent_with_the_servers_key_and_the_reply_comes_back(mesh):
    async def answer(request, body):
        headers = {"x-own": "1", "set-cookie": "who=first"}
        return web.Response(status=418, body=body, headers=headers, content_type="application/json")

    caller = await mesh.start(replicas=0, gate=closed())
    async with MockServer(key=KEY) as server, attaching(mesh, server, key=KEY):
        server.answer, body = answer, b'{"prompt":  "caf\xc3\xa9"}'
        headers = [("x-team", "a"), ("x-team", "b"), ("content-type", "application/json")]
        headers += [("x-forwarded-for", "192.0.2.1")]
        for _ in range(2):
            async with caller.http.post(
                f"{caller.url}{COMPLETIONS}?a=%26&b", data=body, headers=headers
            ) as got:
                assert (got.status, got.headers["x-own"], await got.read()) == (418, "1", body)
        seen = server.requests[-1]
        assert (seen.method, seen.raw_path) == ("POST", f"{COMPLETIONS}?a=%26&b")
        assert seen.headers.getall("x-team") == ["a", "b"]
        assert seen.headers.getall("authorization") == [f"Bearer {KEY}"]
        assert "cookie" not in seen.headers
        assert seen.headers.getall("x-forwarded-for") == ["192.0.2.1, 127.0.0.1"]


async def test_requests_beyond_the_servers_slots_wait_in_the_schedulers_queue(mesh):
    caller = await mesh.start(replicas=0)
    async with MockServer(*SLOW) as server, attaching(mesh, server, max_num_seqs=2):
        streams = [caller.client.generate(f"Once {n}", max_tokens=10_000) for n in range(2)]
        for stream in streams:
            await anext(stream)
        async with background(answered_by(caller, "Third")) as third:
            await caller.until_queued(1)
            assert server.engine.load().running == 2
            await streams[0].aclose()
            assert await third == "a"
        await streams[1].aclose()
        await caller.until_idle()


@pytest.mark.parametrize("stream", [True, False])
async def test_a_prompt_goes_back_to_the_server_that_has_its_prefix(mesh, stream):
    caller = await mesh.start(replicas=0)
    async with MockServer() as one, MockServer() as two, attaching(mesh, one), attaching(mesh, two, "b"):
        prompts = [f"{n} " * 20_000 for n in range(3)]
        homes = []
        for prompt in prompts * 2:
            homes.append(await answered_by(caller, prompt, model="m", stream=stream))
            await caller.until_idle()
        assert homes[:3] == homes[3:]
        assert set(homes) == {"a", "b"}
        assert sum(load.cached_tokens for load in await caller.loads()) > 0.9 * 3 * 10_000


async def test_killing_a_server_loses_only_the_streams_that_had_begun(mesh):
    caller = await mesh.start(replicas=0)
    async with MockServer(*SLOW) as server, attaching(mesh, server, max_num_seqs=3):
        async with caller.post(COMPLETIONS, prompt="Once", max_tokens=10_000, stream=True) as begun:
            await begun.content.readline()
            asks = [answered_by(caller, f"Whole {n}", max_tokens=2000) for n in range(4)]
            answers = asyncio.gather(*asks)
            await caller.until_queued(2)
            await server.kill()
            assert b"cannot be continued elsewhere" in await begun.read()
        await mesh.add_replica("--sim-speed", 1000)
        assert Counter(await answers) == {"r0": 4}


async def test_requests_wait_for_the_only_server_and_it_rejoins_when_it_is_back(mesh, caplog):
    caplog.set_level(logging.DEBUG, "dpmesh")
    caller = await mesh.start(replicas=0)
    async with MockServer(key=KEY) as server, attaching(mesh, server, key=KEY):
        before = await state_of(caller, "a")
        await server.kill()
        async with background(answered_by(caller, "Once")) as asking:

            async def explained():
                return server.url in (await until_state(caller, "a", RESTARTING)).last_error

            await until(explained)
            await caller.until_queued(1)
            await server.start()
            assert await asking == "a"
        after = await state_of(caller, "a")
        assert after.info.incarnation != before.info.incarnation  # so its cache is taken to be empty
    assert server.url in caplog.text
    assert KEY not in caplog.text


async def test_a_server_that_stays_away_stops_holding_requests(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.replica._attachment.AWAITED_FOR_S", 0)
    caller = await mesh.start(replicas=0)
    async with MockServer() as server, attaching(mesh, server):
        await server.kill()
        await until_state(caller, "a", UNREACHABLE)
        async with caller.post(COMPLETIONS, model="m", prompt="Once") as response:
            assert response.status == 503


async def aborts(server, monkeypatch):
    return web.json_response({"choices": [{"text": "Cut", "finish_reason": "abort"}]})


async def dies(server, monkeypatch):
    server.pages["/health"] = {"status": 503}
    return web.json_response({"error": {"message": "EngineCore died", "code": 500}}, status=500)


async def changes_its_key(server, monkeypatch):
    server.key = "another"
    return web.json_response({"error": "Unauthorized"}, status=401)


async def freezes(server, monkeypatch):
    monkeypatch.setattr("dpmesh.replica._engines.attached.server.SILENCE_LIMIT_S", 0.05)
    readings = server.readings
    await until(lambda: server.readings > readings)  # one may have begun under the old limit
    server.thawed.clear()
    await asyncio.Future()


@pytest.mark.parametrize("trouble", [aborts, dies, changes_its_key, freezes])
async def test_a_server_in_trouble_hands_its_request_to_another_replica(mesh, monkeypatch, trouble):
    async def answer(request, body):
        await mesh.add_replica(*FAST)
        monkeypatch.setattr("dpmesh.replica._attachment.RETRY_INTERVAL_S", 3600)
        return await trouble(server, monkeypatch)

    caller = await mesh.start(replicas=0)
    async with MockServer() as server, attaching(mesh, server):
        server.answer = answer
        assert await answered_by(caller, "Once") == "r0"
        await until_state(caller, "a", RESTARTING)


async def test_a_reply_that_repeats_a_callers_words_is_not_taken_for_an_abort(mesh):
    async def echo(request, body):
        return web.Response(body=body, content_type="application/json")

    caller = await mesh.start(replicas=0)
    async with MockServer() as server, attaching(mesh, server):
        server.answer, metadata = echo, {"finish_reason": "abort"}
        assert (await caller.json("/v1/responses", input="Once", metadata=metadata))["metadata"] == metadata


async def test_one_broken_connection_costs_a_retry_and_not_the_server(mesh):
    async def break_once(request, body):
        server.answer = None
        request.transport.abort()
        return web.Response()

    caller = await mesh.start(replicas=0)
    async with MockServer() as server, attaching(mesh, server):
        before, server.answer = await state_of(caller, "a"), break_once
        assert await answered_by(caller, "Once") == "a"
        assert (await state_of(caller, "a")).info.incarnation == before.info.incarnation


async def test_the_load_of_callers_that_go_around_the_mesh_is_counted(mesh):
    caller = await mesh.start(replicas=0)
    async with MockServer(*SLOW) as server, attaching(mesh, server):
        body = {"prompt": "Once", "max_tokens": 10_000, "stream": True}
        async with caller.http.post(server.url + COMPLETIONS, json=body):
            await caller.until_sequences(1)
        await caller.until_idle()


UNFIT = {
    "wants an API key": ("/v1/models", {"status": 401}),
    "is it a `vllm serve`": ("/health", {"status": 404}),
    "status 307": ("/v1/models", {"status": 307, "headers": {"location": "/elsewhere"}}),
    "not a vLLM server's list": ("/v1/models", {"text": json.dumps({"data": [{"id": 7}]})}),
    "--disable-log-stats": ("/metrics", {"text": "process_open_fds 3\n"}),
    "is nan": ("/metrics", {"text": "vllm:num_requests_running NaN\n"}),
}


@pytest.mark.parametrize("cause", UNFIT)
async def test_what_cannot_be_attached_is_refused_with_the_cause(mesh, cause):
    await mesh.start(replicas=0)
    async with MockServer() as server:
        server.pages.update([UNFIT[cause]])
        async with attaching(mesh, server) as task:
            with pytest.raises(ServerUnfitError, match=cause):
                await task


@pytest.mark.parametrize("text", ["gpu:8000", "http://GPU:8000/", "http://gpu:8000/v1", "gpu:8000/v1/"])
def test_a_url_may_be_written_as_an_sdk_takes_it(text):
    assert base_url(text) == "http://gpu:8000"


@pytest.mark.parametrize(
    "text", ["", "ftp://a", "http://", "a:0", "a:99999", "a b", "http://u:secret@a", "a?secret"]
)
def test_a_bad_url_is_refused_without_quoting_a_secret(text):
    with pytest.raises(ValueError, match="URL") as refusal:
        base_url(text)
    assert "secret" not in str(refusal.value)


@given(st.lists(st.text("a:\n", min_size=1).map(lambda text: " ".join(text) + ".\n\n")), st.randoms())
async def test_events_come_out_whole_however_the_network_cuts_them(events, rng):
    class Response:
        content = property(lambda self: self)

        async def iter_any(self):
            rest = "".join(events).encode()
            while rest:
                yield rest[: (cut := rng.randint(1, 9))]
                rest = rest[cut:]

    assert [event.decode() async for event in whole_events(Response())] == events
