"""The dashboard, in Chromium."""

import asyncio
import json
import os
import re
import signal
from contextlib import ExitStack, aclosing, asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

import grpc
import pytest
from opentelemetry.metrics import NoOpMeter
from playwright.async_api import expect

from dpmesh._net.gate import Gate
from dpmesh._tasks import background
from dpmesh.client._shim.server import serve_shim
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.scheduler._rpc.monitor import MonitorService
from dpmesh.v1.fleet_pb2 import ROLE_DECODE, Load
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from dpmesh.v1.operations_pb2 import ShimDrainRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.support.browser import chromium
from tests.support.freezing import freezable
from tests.support.heartbeats import (
    HOSTILE,
    HOSTILE_AS_TEXT,
    KEY,
    TOKEN,
    closed,
    crashed,
    large,
    posing,
    ready,
)
from tests.support.local import FAST, NO_TRACER
from tests.support.processes import THIS_BIN, running, sim_up
from tests.support.waiting import LIMIT_S, until

pytestmark = pytest.mark.slow
expect.set_options(timeout=LIMIT_S * 1000)


@pytest.fixture(scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.monitor.LOOK_INTERVAL_S", 0.1)


@asynccontextmanager
async def dashboard(browser, mesh):
    """Fails on an error in the script, a breach of the policy, or a request for any other address."""
    url, asked, problems = f"{mesh.caller.url}/dashboard", set(), []
    async with await browser.new_page(viewport={"width": 1280, "height": 1000}) as page:
        page.set_default_timeout(LIMIT_S * 1000)
        page.on("request", lambda request: asked.add(request.url))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda line: line.text.startswith("Failed to load") or problems.append(line.text))
        await page.goto(url)
        yield page
        assert page.url == url
    assert asked == {url, f"{url}/data"}
    assert problems == []


def heading(page):
    return page.get_by_role("heading", level=1)


async def give(page, key):
    await page.get_by_label("API key or mesh token").fill(key)
    await page.keyboard.press("Enter")


async def test_it_plots_live_traffic_and_says_when_the_scheduler_is_away(browser, mesh):
    caller = await mesh.start(*FAST, replicas=2)

    async def traffic():
        while True:
            await caller.text("Once", max_tokens=200)

    async with dashboard(browser, mesh) as page:
        await expect(heading(page)).to_have_text("Healthy, with room to spare")
        await expect(page.locator(".tile b")).to_have_text(["r0", "r1"])
        await expect(page.locator("#throughput b").first).to_have_text("0")
        async with background(traffic()):
            await expect(page.locator("#throughput b").first).not_to_have_text("0")
            await expect(page.locator("#first-token b").first).to_contain_text("s")
            await expect(page.locator('td[data-label="SLO met"]')).to_contain_text("% (goal 90%)")
        for plot in ("#throughput", "#first-token"):
            points = (
                (await page.locator(f"{plot} .line").last.get_attribute("d")).replace("M", "L").split("L")
            )
            assert min(float(point.split(",")[1]) for point in points[1:]) < 100
        await mesh.scheduler_part.aclose()
        await expect(heading(page)).to_contain_text("no scheduler answers")
        await expect(page.locator("main.stale .tile")).to_have_count(2)


async def test_a_key_opens_it_and_only_the_token_shows_errors_which_stay_plain_text(browser, mesh):
    await mesh.start(replicas=0, gate=closed())
    replicas = [ready(HOSTILE, model=HOSTILE, host=HOSTILE), crashed("b", f"boom {HOSTILE}", model=HOSTILE)]
    async with posing(mesh, replicas), dashboard(browser, mesh) as page:
        await give(page, "wrong")
        await expect(page.get_by_role("alert")).to_have_text("The shim does not know that key.")
        assert "onerror" not in await page.text_content("body")

        await give(page, KEY)
        await expect(page.locator("#problems")).to_contain_text("only the mesh token shows")
        await expect(page.locator("#events")).to_contain_text("b: crash loop")
        assert "boom" not in await page.content()
        await page.reload()
        await page.get_by_role("button", name="Forget key").click()

        await give(page, TOKEN)
        await page.locator(".tile.broken").click()
        for place in ("#problems", "#events", "#chosen"):
            await expect(page.locator(place)).to_contain_text(f"boom {HOSTILE_AS_TEXT}")
        for place in ("#models td", ".host h3", ".tile b"):
            await expect(page.locator(place).first).to_contain_text(HOSTILE_AS_TEXT)
        await expect(page.locator("img")).to_have_count(0)
        assert await page.context.storage_state() == {"cookies": [], "origins": []}


async def test_200_replicas_are_on_one_screen_with_the_broken_one_named(browser, mesh):
    await mesh.start(replicas=0)
    for replica in (replicas := large()):
        replica.info.address = str(mesh.scheduler)  # which passes the shim's health check
    async with posing(mesh, replicas), dashboard(browser, mesh) as page:
        await expect(page.locator(".host")).to_have_count(25)
        await expect(page.locator(".tile")).to_have_count(200)
        await expect(page.locator(".tile").last).to_be_in_viewport()
        await expect(heading(page)).to_have_text("1 replica broken (crash loop)")
        await expect(page.locator("#problems")).to_have_text(
            "gpu-node-018-9f3c-6 crash loop CUDA out of memory"
        )


async def test_the_policy_refuses_markup_even_from_a_script(browser, mesh):
    await mesh.start(replicas=0)
    async with await browser.new_page() as page:
        await page.goto(f"{mesh.caller.url}/dashboard", timeout=LIMIT_S * 1000)
        attempt = "try { document.body.innerHTML = '<b>'; 'allowed' } catch (error) { error.name }"
        assert await page.evaluate(attempt) == "TypeError"


async def test_a_paused_scheduler_shows_even_in_the_title_of_a_hidden_tab(browser, mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._control._TIMEOUT_S", 3600)
    pause = freezable(monkeypatch, MonitorService, "GetOverview")
    await mesh.start(*FAST)
    async with dashboard(browser, mesh) as page:
        await page.add_init_script("Object.defineProperty(document, 'hidden', {get: () => true})")
        await page.reload()
        await expect(page).to_have_title("Healthy, with room to spare – dpmesh")  # noqa: RUF001
        pause.set()
        await expect(page).to_have_title(re.compile("^Out of date: the scheduler does not answer"))
        await expect(page.locator("header.stale, main.stale")).to_have_count(2)
        await page.evaluate("document.dispatchEvent(new Event('freeze'))")
        assert "asleep" in await page.title()


async def test_it_says_that_the_shim_drains_and_that_one_name_has_two_models(browser, mesh):
    caller = await mesh.start(*FAST)
    async with dashboard(browser, mesh) as page:
        with patch("tests.support.local.EngineSpec", lambda _, model, **more: EngineSpec("sim", model, "m")):
            await mesh.add_replica(model="other")
        await expect(heading(page)).to_have_text("Different weights answer to one name")
        await expect(page.locator("#problems")).to_contain_text("m on r0, other on r1")
        await ShimStub(caller.channel).Drain(ShimDrainRequest())
        await expect(heading(page)).to_contain_text("This shim is draining")


async def test_a_right_key_outlasts_a_shim_that_restarts_while_the_scheduler_is_away(browser, mesh):
    await mesh.start(*FAST, gate=closed())
    async with dashboard(browser, mesh) as page:
        await give(page, KEY)
        await expect(heading(page)).to_have_text("Healthy, with room to spare")
        await mesh.scheduler_part.aclose()
        await mesh.shim_part.aclose()
        gate, meter = Gate(mesh.credentials), NoOpMeter("tests")
        async with serve_shim(mesh.shim, mesh.scheduler, gate, NO_TRACER, meter, drain_limit_s=0):
            await expect(heading(page)).to_contain_text("cannot check the key")
            await mesh.start_scheduler()
            await expect(heading(page)).to_have_text("Healthy, with room to spare")


async def test_a_click_that_spans_a_redraw_is_not_lost(browser, mesh):
    caller = await mesh.start("--max-num-seqs", 2)
    async with dashboard(browser, mesh) as page:
        await page.locator(".tile b").hover(force=True)
        await page.mouse.down()
        async with aclosing(caller.client.generate("Once", max_tokens=100_000)) as stream:
            await anext(stream)
            await expect(page.locator(".tile")).to_contain_text("1 running")
            await page.mouse.up()
            assert "r0" in await page.locator("#chosen").text_content()


async def test_on_a_phone_and_with_two_models_nothing_is_cut_off(browser, mesh):
    await mesh.start(replicas=0)
    models = "meta-llama/Llama-3.3-70B-Instruct", "Qwen/Qwen3-8B"
    replicas = [ready(f"gpu-node-eu-west-018-9f3c-{n}", model=model) for n, model in enumerate(models)]
    replicas[0].info.role = ROLE_DECODE
    replicas[0].load.MergeFrom(Load(cached_tokens=10, host_tokens=3, peer_tokens=2))
    cut = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1 && node.clientWidth).length"
    async with posing(mesh, replicas), dashboard(browser, mesh) as page:
        await page.locator(".tile").first.click()
        await expect(page.locator("#models")).to_contain_text("50/30/20%")
        await expect(page.locator(".tile").first).to_contain_text("0 in decode")
        for width in (1280, 360):
            await page.set_viewport_size({"width": width, "height": 1600})
            assert sorted(await page.locator(".tile .model").all_text_contents()) == sorted(models)
            assert await page.locator("html, .wide, .tile, .tile *").evaluate_all(cut) == 0
            await expect(page.locator("#models td").last).to_be_in_viewport(ratio=1)
            await expect(page.locator("#chosen td").last).to_be_in_viewport(ratio=1)
        label = "node => getComputedStyle(node, '::before').content"
        assert await page.locator("#models td").last.evaluate(label) == '"SLO met"'


@pytest.mark.parametrize("path", ["/", "/dashboard/"])
async def test_the_likely_addresses_lead_to_it(browser, mesh, path):
    caller = await mesh.start(replicas=0, gate=closed())
    async with await browser.new_page() as page:
        await page.goto(caller.url + path, timeout=LIMIT_S * 1000)
        assert page.url == f"{caller.url}/dashboard"
        await expect(heading(page)).to_have_text("This mesh needs a key")


async def agree(page, up, health, words):
    """The page, `top` and `status` all come to say the same."""
    await expect(heading(page)).to_contain_text(words)
    await expect(page.locator(f"header.{health}")).to_have_count(1)
    top, status = await asyncio.gather(
        *(asyncio.to_thread(up.dpctl, name, "-o", "json") for name in ("top", "status"))
    )
    assert words in json.loads(top.stdout)["summary"]
    assert [row["health"] for row in json.loads(status.stdout)] == [health]


async def test_it_tells_the_truth_of_real_exits_and_of_a_scheduler_that_returns(browser):
    with sim_up(*FAST, "--replicas", 2, "--sim-crash-on", "poison") as up:
        async with up.calling() as caller, dashboard(browser, SimpleNamespace(caller=caller)) as page:
            name, events = (await caller.ready())[0].info.id, page.locator("#events")

            async def until_back(restarts):
                async def found():
                    return [
                        r.info for r in await caller.ready() if (r.info.id, r.restarts) == (name, restarts)
                    ]

                return (await until(found))[0]

            await expect(events).to_contain_text("ready")
            await caller.client.restart(name)
            info = await until_back(1)
            await expect(events).to_contain_text("as ordered")
            await agree(page, up, "ok", "Healthy")
            await expect(page.locator("#events .broken")).to_have_count(0)

            os.kill(info.pid, signal.SIGKILL)
            info = await until_back(2)
            await expect(events).to_contain_text("Killed")
            async with grpc.aio.insecure_channel(info.address) as channel:
                await InferenceStub(channel).Generate(GenerateRequest(text="poison")).code()
            await until_back(3)
            await expect(events).to_contain_text("--sim-crash-on")

            up.part("scheduler").kill()
            await expect(events).not_to_contain_text("Killed")
            await expect(events).to_contain_text("ready")
            await agree(page, up, "ok", "Healthy")
            assert not re.search("launched|starting|crash|unresponsive", await events.text_content())


@pytest.mark.extra
async def test_a_frozen_replica_a_lost_one_and_a_lost_host_are_not_healthy(browser):
    with sim_up("--replicas", 2, "--stall-timeout", 600) as up, ExitStack() as stack:
        async with up.calling() as caller, dashboard(browser, SimpleNamespace(caller=caller)) as page:
            frozen = (await caller.ready())[0].info.pid
            os.kill(frozen, signal.SIGSTOP)
            await until(lambda: has_no_connection(caller))
            await agree(page, up, "broken", "1 replica broken (unresponsive)")
            os.kill(frozen, signal.SIGCONT)
            await agree(page, up, "ok", "Healthy")

            def start(*words):
                return stack.enter_context(
                    running(THIS_BIN / "dpctl", *words, up.scheduler, "--engine", "sim")
                )

            alone, leaving = (start("replica", "m", "--scheduler") for _ in range(2))
            host, stopping = (start("up", "m", "--replicas", 2, "--join") for _ in range(2))
            await expect(page.locator("#models")).to_contain_text("8 of 8")
            await expect(page.locator("#events")).to_contain_text("ready")
            await asyncio.gather(*(asyncio.to_thread(each.interrupt) for each in (leaving, stopping)))
            await expect(page.locator("#events")).to_contain_text("left the mesh")
            await expect(page.locator("#models")).to_contain_text("5 of 5")
            await agree(page, up, "ok", "Healthy")
            for lost, count in ((alone, "1 replica"), (host, "3 replicas")):
                for process in lost.family():
                    process.kill()
                await agree(page, up, "broken", f"{count} lost on")
            assert "3 replicas lost" in (await asyncio.to_thread(up.dpctl, "doctor")).stdout


async def has_no_connection(caller):
    """The scheduler gives up a frozen replica's stream in time, and then has only its supervisor's word."""
    return any(not replica.info.address for replica in await caller.client.replicas())
