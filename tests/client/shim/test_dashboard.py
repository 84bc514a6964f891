"""The dashboard, in Chromium."""

import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from dpmesh._tasks import background
from tests.support.engines import require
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
from tests.support.local import FAST
from tests.support.waiting import LIMIT_S

pytestmark = pytest.mark.slow
expect.set_options(timeout=LIMIT_S * 1000)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
async def browser():
    program = require(Path(shutil.which("chromium") or "/usr/bin/chromium"))
    async with async_playwright() as playwright:
        async with await playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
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


async def give(page, key):
    await page.get_by_label("API key or mesh token").fill(key)
    await page.keyboard.press("Enter")


async def test_it_plots_live_traffic_and_says_when_the_scheduler_is_away(browser, mesh):
    caller = await mesh.start(*FAST, replicas=2)

    async def traffic():
        while True:
            await caller.text("Once", max_tokens=200)

    async with dashboard(browser, mesh) as page:
        await expect(page.get_by_role("heading", level=1)).to_have_text("Healthy, with room to spare")
        await expect(page.locator(".tile b")).to_have_text(["r0", "r1"])
        await expect(page.locator("#throughput b").first).to_have_text("0")
        async with background(traffic()):
            await expect(page.locator("#throughput b").first).not_to_have_text("0")
            await expect(page.locator("#first-token b").first).to_contain_text("s")
        for plot in ("#throughput", "#first-token"):
            points = (
                (await page.locator(f"{plot} .line").last.get_attribute("d")).replace("M", "L").split("L")
            )
            assert min(float(point.split(",")[1]) for point in points[1:]) < 100
        await mesh.scheduler_part.aclose()
        await expect(page.get_by_role("heading", level=1)).to_contain_text("no scheduler answers")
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
    async with posing(mesh, large()), dashboard(browser, mesh) as page:
        await expect(page.locator(".host")).to_have_count(25)
        await expect(page.locator(".tile")).to_have_count(200)
        await expect(page.locator(".tile").last).to_be_in_viewport()
        await expect(page.get_by_role("heading", level=1)).to_have_text("1 replica broken (crash loop)")
        await expect(page.locator("#problems")).to_have_text(
            "gpu-node-018-9f3c-6 crash loop CUDA out of memory"
        )


async def test_the_policy_refuses_markup_even_from_a_script(browser, mesh):
    await mesh.start(replicas=0)
    async with await browser.new_page() as page:
        await page.goto(f"{mesh.caller.url}/dashboard", timeout=LIMIT_S * 1000)
        attempt = "try { document.body.innerHTML = '<b>'; 'allowed' } catch (error) { error.name }"
        assert await page.evaluate(attempt) == "TypeError"
