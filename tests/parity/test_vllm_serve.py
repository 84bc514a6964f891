"""The same requests to plain `vllm serve` and to dpmesh, on the timed engine and from one config file."""

import json
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import aiohttp
import anthropic
import pytest
import yaml

from dpmesh._config.flags import SHIM_FLAGS, read_flags
from dpmesh._config.serve_flags import REFUSED, WITHOUT_EFFECT
from dpmesh._routes import ROUTES, RouteKind, route_of
from tests.parity import comparing
from tests.parity.cases import CASES, GOOD, ORIGIN, chat
from tests.parity.offline import OfflineChecks
from tests.parity.servers import side_by_side
from tests.support.browser import chromium
from tests.support.caller import CHAT, HELLO
from tests.support.engines import MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import environment

pytestmark = pytest.mark.vllm
HERE = Path(__file__).parent
TOKEN = "the-mesh-token"
CONFIG = {
    "served_model_name": ["m", "alias"],
    "max-model-len": 2048,
    "api-key": ["first", "second"],
    "middleware": "guard.guard",
    "root-path": "/llm",
    "allow-credentials": True,
    "enable-auto-tool-choice": True,
    "tool-call-parser": "hermes",
    "fingerprint-mode": "none",
    "enable-tokenizer-info-endpoint": True,
    "enable-offline-docs": True,
    "enable-request-id-headers": True,
    "enable-server-load-tracking": True,
}


@pytest.fixture(scope="module")
def page_origin(tmp_path_factory):
    """Where an empty page is served."""
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("page"))
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def servers(tmp_path_factory, page_origin):
    config = tmp_path_factory.mktemp("parity") / "vllm.yaml"
    config.write_text(yaml.dump(CONFIG | {"allowed-origins": json.dumps([ORIGIN, page_origin])}))
    env = {"PYTHONPATH": f"{TIMED_ENV['PYTHONPATH']}:{HERE}", "TIMED_SPEED": "0.3", "DPCTL_TOKEN": TOKEN}
    env |= {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_API_KEY": "from-the-variable",
    }
    with side_by_side(MODEL, *TIMED_FLAGS, "--config", config, bin=timed_bin(), env=env) as (up, plain):
        yield up, plain


async def reply(http, url, case, key="first"):
    usual = {
        "authorization": f"Bearer {key}",
        "content-type": None if case.body is None else "application/json",
    }
    headers = {name: value for name, value in (usual | case.headers).items() if value is not None}
    data = (
        case.body
        if isinstance(case.body, bytes | None)
        else json.dumps(case.body, ensure_ascii=False).encode()
    )
    options = {
        "data": data,
        "headers": headers,
        "allow_redirects": False,
        "skip_auto_headers": ["content-type"],
    }
    async with http.request(case.method, url + case.path, **options) as response:
        return comparing.aspects(response.status, response.headers, await response.read())


async def test_status_headers_and_body_agree_but_for_the_manuals_table(servers):
    (up, plain), table = servers, comparing.differences()
    surprises, needed = [], set()
    async with aiohttp.ClientSession() as http:
        for case in CASES:
            for _ in range(5):  # a busy vLLM puts two tokens in one event, with or without dpmesh
                theirs = await reply(http, plain, case)
                ours = await reply(http, up.url, case, TOKEN if case.as_admin else "first")
                if not comparing.are_streams_of_unequal_length(theirs, ours):
                    break
            if case in GOOD and not case.rows and theirs["status",] != 200:
                surprises.append(f"{case} is not a good request: {theirs}")
            for key in comparing.unequal(theirs, ours):
                rows = [row for row in ("Every reply", *case.rows) if comparing.is_excused(key, table[row])]
                needed.update(rows[:1])
                if not rows:
                    surprises.append(
                        f"{case}: {key}: vLLM {theirs.get(key)!r:.200}, dpmesh {ours.get(key)!r:.200}"
                    )
    assert not surprises, "\n".join(surprises)
    assert needed == table.keys()
    assert "--middleware does not see" in up.output


async def test_every_route_that_the_server_lists_is_tried(servers):
    async with aiohttp.ClientSession() as http:
        listed = (await (await http.get(f"{servers[1]}/openapi.json")).json())["paths"]
    tried = {(route.path, case.method) for case in CASES if (route := route_of(case.path.partition("?")[0]))}
    routes = {(path, method.upper()) for path, methods in listed.items() for method in methods}
    assert len(routes) > 50
    untried = [ROUTES[path] for path, _ in routes - tried]
    # A trainer's routes act on the whole fleet, and tests/client/shim/test_training.py tries them.
    assert [r.path for r in untried if r.kind is not RouteKind.CLOSED and not r.is_for_trainers] == []


@pytest.fixture(scope="module")
def surface():
    command = [timed_bin() / "python", HERE / "surface.py"]
    printed = subprocess.run(
        command, env=environment(**TIMED_ENV), capture_output=True, text=True, check=True
    )
    return json.loads(printed.stdout.splitlines()[-1])


def test_every_route_of_vllms_app_has_a_row(surface):
    def has_row(path, method):
        route = ROUTES.get(path) or ROUTES.get(f"{path}/{{file}}")
        return route and (method in (*route.methods, "HEAD", "*") or route.kind is RouteKind.CLOSED)

    assert ["/v1/audio/transcriptions", "POST"] in surface["routes"]
    assert [route for route in surface["routes"] if not has_row(*route)] == []


def test_every_flag_of_vllm_serve_has_a_row_under_each_of_its_spellings(surface):
    """A new flag belongs in engine_flags.txt if it works inside a replica, and else in one of the tables."""
    own = {*SHIM_FLAGS, *REFUSED, *WITHOUT_EFFECT, "config", "model"}
    passed_on = set((HERE / "engine_flags.txt").read_text().split())
    names = {spellings[0].removeprefix("--"): spellings for spellings in surface["flags"]}
    assert names.keys() ^ (own | passed_on) == set()
    assert not own & passed_on
    for name, spellings in names.items():
        understood = {read_flags([spelling])[0].name for spelling in spellings}
        assert understood == {name} if name in own else read_flags([f"--{name}"])[0].name == name


async def test_the_anthropic_sdk_gets_what_it_gets_from_vllm(servers):
    answers = []
    for url in (servers[0].url, servers[1]):
        async with anthropic.AsyncAnthropic(base_url=url, auth_token="second", max_retries=0) as sdk:
            asked = {"model": "m", "messages": HELLO, "max_tokens": 8, "extra_body": {"temperature": 0}}
            whole = await sdk.messages.create(**asked)
            async with sdk.messages.stream(**asked) as stream:
                streamed = await stream.get_final_text()
            counted = await sdk.messages.count_tokens(model="m", messages=HELLO)
            with pytest.raises(anthropic.NotFoundError):
                await sdk.messages.create(**asked | {"model": "claude"})
        answers.append((whole.content[0].text, streamed, whole.usage.output_tokens, counted.input_tokens))
    assert answers[0] == answers[1]
    assert answers[0][0] == answers[0][1] != ""


FETCH = """async ([url, key, body]) => {
    const headers = {authorization: `Bearer ${key}`, "content-type": "application/json"};
    const reply = await fetch(url, {method: "POST", headers, body, credentials: "include"}).catch(() => null);
    return reply && [reply.status, await reply.text()];
}"""


async def test_a_page_on_an_allowed_origin_can_stream_and_read_a_refusal(servers, page_origin):
    url, body = servers[0].url + CHAT, json.dumps({**chat, "stream": True})
    async with chromium() as browser, await browser.new_page() as page:
        await page.goto(page_origin)
        status, text = await page.evaluate(FETCH, [url, "first", body])
        assert (status, text.endswith("data: [DONE]\n\n")) == (200, True)
        assert (await page.evaluate(FETCH, [url, "wrong", body]))[0] == 401
        await page.goto(f"{servers[1]}/version")
        assert await page.evaluate(FETCH, [url, "first", body]) is None


class TestOffline(OfflineChecks):
    pass
