"""What reaches vLLM's app besides the body, and which replica a request goes to."""

import json
import logging
from functools import partial
from uuid import uuid4

import aiohttp
import pytest

from dpmesh._config.shim import ShimSettings
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh._routes import ROUTES
from dpmesh.client._calls.demand import demand_of_http
from dpmesh.scheduler._rpc.operations import OperationsService
from dpmesh.v1.operations_pb2 import ApiKey
from tests.support.caller import COMPLETIONS
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

COOKIES = [(b"set-cookie", b"a=1"), (b"Set-Cookie", b"b=2")]


async def echo(request, reply, status=200):
    reply.start(
        status, "application/json", [*COOKIES, (b"x-dpmesh-replica", b"forged"), (b"connection", b"close")]
    )
    reply.write(b"{}", last=True)


async def scripted(mesh, *answers, **options):
    caller, engines = await mesh.start(replicas=0, **options), list(map(ScriptedEngine, answers))
    for engine in engines:
        await mesh.add_replica(open_engine=engine.open)
    await until(lambda: all_known(caller, engines))
    return caller, engines


async def all_known(caller, engines):
    """The shim learns of replicas a moment after the scheduler does.

    Its search goes to all that it knows, and then the request itself goes to any one, known or not.
    """
    async with caller.http.get(f"{caller.url}/v1/responses/{uuid4().hex}") as got:
        await got.read()
    asked = sum("/v1/responses/" in request.path for engine in engines for request in engine.requests)
    for engine in engines:
        engine.requests.clear()
    return asked == len(engines) + 1


async def test_headers_cross_both_ways_but_not_the_meshs_own_or_its_token(mesh):
    gate = Gate(Credentials("token"), [ApiKey(digest=digest("key"), max_requests=9)])
    caller, (engine,) = await scripted(mesh, echo, gate=gate)
    sent = [("X-Team", "a"), ("X-Team", "é"), ("x-dpmesh-priority", "batch"), ("accept-encoding", "gzip")]
    for secret, seen in {"key": [b"Bearer key"], "token": []}.items():
        headers = [*sent, ("authorization", f"Bearer {secret}")]
        async with caller.http.post(f"{caller.url}{COMPLETIONS}?a=%20b&a=c", json={}, headers=headers) as got:
            assert got.headers.getall("set-cookie") == ["a=1", "b=2"]
            assert (got.headers.getall("x-dpmesh-replica"), got.headers.get("connection")) == (["r0"], None)
        request = engine.requests[-1]
        assert (request.method, request.query, request.client) == ("POST", b"a=%20b&a=c", "127.0.0.1")
        assert [h.value for h in request.headers if h.name == b"x-team"] == [b"a", "é".encode()]
        assert [h.value for h in request.headers if h.name == b"authorization"] == seen
        assert not {h.name for h in request.headers} & {b"x-dpmesh-priority", b"accept-encoding"}
    async with caller.http.post(
        caller.url + COMPLETIONS, json={}, headers={"X-data-parallel-rank": "1"}
    ) as got:
        assert (got.status, "the scheduler chooses" in await got.text()) == (400, True)


async def test_a_form_goes_to_the_model_that_it_names(mesh):
    caller, _ = await scripted(mesh, echo)
    whisper = ScriptedEngine(echo)
    whisper.models = ["whisper"]
    await mesh.add_replica(open_engine=whisper.open, model="whisper")
    url, sound = f"{caller.url}/v1/audio/transcriptions", bytes(range(256)) * 4000
    form = aiohttp.FormData()
    form.add_field("file", sound, filename="a.wav")
    form.add_field("model", "whisper")
    assert (await caller.http.post(url, data=form)).status == 200
    assert sound in whisper.requests[-1].body
    form = aiohttp.FormData(
        {"model": "whisper", "vllm_xargs": '{"kv_transfer_params": 1}'}, default_to_multipart=True
    )
    assert "cannot be set" in await (await caller.http.post(url, data=form)).text()
    torn = {"data": b"--x\r\nContent-Disposition: form-data; name=model\r\n\r\nwhis"}
    async with caller.http.post(
        url, **torn, headers={"content-type": "multipart/form-data; boundary=x"}
    ) as got:
        assert (got.status, "multipart" in await got.text()) == (400, True)


async def test_a_route_that_needs_no_key_takes_no_body_and_names_no_model(mesh):
    caller, (engine,) = await scripted(mesh, echo, gate=Gate(Credentials("token")))
    async with aiohttp.ClientSession(caller.url) as stranger:
        assert (await stranger.get("/health_generate", data=b"a" * 1000)).ok
        assert engine.requests[-1].body == b""
        refused = await (await stranger.get("/health_generate?model=other")).json()
        assert refused["error"]["message"] == "no replica can answer"


async def store(held, request, reply):
    wanted = request.path.split("/")[3:4] or [json.loads(request.body or "{}").get("previous_response_id")]
    if request.path == "/v1/responses":
        held.append(f"resp_{id(held)}_{len(held)}")
    reply.start(200 if wanted[0] in (None, *held) else 404, "application/json")
    reply.write(b'{"id":"%s"}' % "".join(held[-1:]).encode(), last=True)


async def test_a_stored_response_is_found_whichever_shim_carried_it(mesh):
    stores = [[], [], ["resp_of_another_shim"]]
    caller, engines = await scripted(mesh, *(partial(store, held) for held in stores))
    for first in [(await caller.json("/v1/responses", input="a"))["id"], "resp_of_another_shim"]:
        holder = next(f"r{index}" for index, held in enumerate(stores) if first in held)
        for _ in range(4):
            for method, path, body in [
                ("POST", "", {"input": "b", "previous_response_id": first}),
                ("GET", f"/{first}", None),
                ("POST", f"/{first}/cancel", None),
            ]:
                async with caller.http.request(method, f"{caller.url}/v1/responses{path}", json=body) as got:
                    assert (got.status, got.headers["x-dpmesh-replica"]) == (200, holder)
    assert sum(request.path.startswith("/v1/responses/") for request in engines[1].requests) in (1, 9)
    assert (await caller.http.get(f"{caller.url}/v1/responses/resp_unknown")).status == 404


async def test_a_stored_response_is_found_on_a_replica_that_the_directory_lacks(mesh, monkeypatch):
    caller, _ = await scripted(mesh, partial(store, []))
    monkeypatch.setattr(OperationsService, "_publish", lambda self: None)
    holder = await mesh.add_replica(open_engine=ScriptedEngine(partial(store, held := [])).open)

    async def is_stored():
        return (await caller.json("/v1/responses", input="a"))["id"] in held

    await until(is_stored)
    url = f"{caller.url}/v1/responses/{held[0]}"
    assert (await caller.http.get(url)).status == 200
    await holder.kill()
    assert (await caller.http.get(url)).status == 404


async def test_an_administrative_route_reaches_every_replica_and_reports_a_failure(mesh):
    caller, engines = await scripted(mesh, echo, partial(echo, status=409), echo)
    async with caller.post("/reset_prefix_cache") as got:
        assert (got.status, got.headers["x-dpmesh-replica"]) == (409, "r1")
    assert (await caller.http.post(f"{caller.url}/reset_prefix_cache", headers={"x-dpmesh-replica": "r2"})).ok
    assert [sum(r.path == "/reset_prefix_cache" for r in engine.requests) for engine in engines] == [1, 1, 2]
    async with caller.post("/sleep") as got:
        assert (got.status, "VLLM_SERVER_DEV_MODE=1" in await got.text()) == (404, True)
    assert (await caller.post("/a_route_of_a_later_vllm")).status == 404
    assert not any(r.path in ("/sleep", "/a_route_of_a_later_vllm") for e in engines for r in e.requests)


@pytest.mark.parametrize(
    ("path", "fields", "sequences", "prompt_tokens"),
    [
        ("/rerank", {"query": "q" * 40, "documents": ["d" * 400] * 3}, 3, 330),
        ("/score", {"text_1": ["a" * 4, "b" * 4], "text_2": ["c" * 8, "d" * 8]}, 2, 6),
        ("/classify", {"input": [[1, 2, 3], [4]]}, 2, 4),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "user", "content": "a" * 36}]] * 5}, 5, 50),
        ("/v1/chat/completions/render", {"messages": [{"content": "a"}]}, 0, 0),
    ],
)
def test_each_route_is_sized_by_its_own_fields(path, fields, sequences, prompt_tokens):
    demand = demand_of_http(ROUTES[path], fields)[1]
    assert (demand.sequences, demand.prompt_tokens) == (sequences, prompt_tokens)


async def test_too_many_headers_get_the_usual_error_with_the_limit(mesh):
    caller, _ = await scripted(mesh, echo)
    for count, status in {240: 200, 257: 400}.items():
        headers = {f"x-{number}": "secret" for number in range(count)}
        async with caller.http.post(caller.url + COMPLETIONS, json={}, headers=headers) as got:
            assert got.status == status
            body = await got.json()
    assert body["error"]["message"].endswith("over the limit of 256 headers of 8190 bytes each")


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ({}, ["/health 200", "/v1/models 200", "/%1B%5B2J%22 404"]),
        ({"disable_access_log_for_endpoints": "/health,/metrics"}, ["/v1/models 200", "/%1B%5B2J%22 404"]),
        ({"disable_uvicorn_access_log": True}, []),
        ({"uvicorn_log_level": "warning"}, []),
    ],
)
async def test_the_access_log_follows_vllms_flags(mesh, tmp_path, monkeypatch, caplog, flags, logged):
    caplog.set_level(logging.INFO, "dpmesh")
    with (tmp_path / "log").open("w") as log:
        monkeypatch.setattr(logging.getLogger("dpmesh"), "handlers", [logging.StreamHandler(log)])
        caller = await mesh.start(shim={"settings": ShimSettings(**flags)})
        for path in ("/health", "/v1/models?key=secret", '/\x1b[2J"'):
            await (await caller.http.get(caller.url + path)).read()
        await mesh.shim_part.aclose()
        monkeypatch.undo()
    lines = (tmp_path / "log").read_text().splitlines()
    assert [line.removeprefix("127.0.0.1 GET ") for line in lines if " GET " in line] == logged
