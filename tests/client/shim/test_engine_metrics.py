"""vLLM's own metrics on the shim's /metrics: their labels, the central queue, and their bounds."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.metrics import NoOpMeter
from prometheus_client.parser import text_string_to_metric_families

from dpmesh._net.gate import Gate
from dpmesh._tasks import background
from dpmesh.client._shim.metrics.engines import in_order_of_detail
from dpmesh.client._shim.server import Addresses, serve_shim
from dpmesh.scheduler._monitoring.scrapes import MAX_SCRAPERS, TURNS_TO_TAKE_OVER, ScrapeClaims
from dpmesh.v1.operations_pb2 import Route
from tests.support.caller import COMPLETIONS
from tests.support.heartbeats import HOSTILE
from tests.support.local import ANY_PORT, FAST, NO_TRACER
from tests.support.processes import sim_up
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

PAGE = b"""\
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{model_name="m"} 7
# TYPE vllm:prompt_tokens_total counter
vllm:prompt_tokens_total{model_name="m"} 30
# TYPE vllm:prompt_tokens_created gauge
vllm:prompt_tokens_created{model_name="m"} 1e9
# TYPE vllm:request_queue_time_seconds histogram
vllm:request_queue_time_seconds_bucket{le="+Inf"} 99
vllm:request_queue_time_seconds_count 99
vllm:request_queue_time_seconds_sum 2.5
# TYPE process_engine_fds gauge
process_engine_fds 3
"""
RUNNING, TTFT = "vllm:num_requests_running", "vllm:time_to_first_token_seconds"


async def scrape(caller, url=None, query="", scraper="Prometheus"):
    """Each sample's values, by replica."""
    async with caller.http.get(f"{url or caller.url}/metrics{query}", headers={"user-agent": scraper}) as got:
        families = list(text_string_to_metric_families(await got.text()))
    assert max(Counter(family.name for family in families).values()) == 1
    found = {}
    for sample in (sample for family in families for sample in family.samples):
        found.setdefault(sample.name, {})[sample.labels.get("replica")] = sample.value
    return found


async def add_engine(mesh, page=PAGE, **options):
    async def answer(request, reply):
        reply.start(200, "text/plain")
        reply.write(await page() if callable(page) else page, last=True)

    return await mesh.add_replica(open_engine=ScriptedEngine(answer).open, **options)


async def test_each_family_comes_once_with_a_sample_for_each_replica(mesh):
    caller = await mesh.start(replicas=0)
    await add_engine(mesh)
    await add_engine(mesh, replica_id=(odd := f'a"\\{HOSTILE}'))
    found = await scrape(caller)
    assert found[RUNNING] == {"r0": 7, odd: 7}
    assert found["vllm:prompt_tokens_total"] == {"r0": 30, odd: 30}
    assert found["vllm:request_queue_time_seconds_sum"]["r0"] == 2.5  # the wait inside the engine
    assert found["vllm:request_queue_time_seconds_count"]["r0"] == 0
    assert not found.keys() & {"process_engine_fds", "vllm:prompt_tokens_created"}


async def test_the_wait_in_the_schedulers_queue_is_counted_as_callers_felt_it(mesh):
    caller = await mesh.start("--max-num-seqs", 1)

    async def timed(stream):
        began = time.monotonic()
        await (caller.events if stream else caller.json)(COMPLETIONS, prompt="Once", max_tokens=2)
        return time.monotonic() - began

    await anext(blocker := caller.client.generate("Once", max_tokens=100_000))
    before = await scrape(caller)
    async with background(timed(True)) as first, background(timed(False)) as second:
        await caller.until_queued(2)
        held_from = time.monotonic()
        assert (await scrape(caller))["vllm:num_requests_waiting"] == {"queue": 2}
        await asyncio.sleep(0.2)  # the wait that is measured
        held_s = time.monotonic() - held_from
        await blocker.aclose()
        felt_s = await first + await second
    await caller.until_idle()
    after = await scrape(caller)
    for name in (TTFT, "vllm:request_queue_time_seconds", "vllm:e2e_request_latency_seconds"):
        count, total_s = (after[key]["r0"] - before[key]["r0"] for key in (f"{name}_count", f"{name}_sum"))
        assert count == 2, name
        assert 2 * held_s <= total_s <= felt_s, name
    assert after["vllm:num_requests_waiting"] == {"queue": 0}


async def test_a_replica_that_is_frozen_or_talks_nonsense_takes_only_its_own_metrics_with_it(
    mesh, monkeypatch
):
    monkeypatch.setattr("dpmesh.client._shim.metrics.engines.ANSWER_LIMIT_S", 0.3)
    caller = await mesh.start(replicas=0)
    for page in (PAGE, asyncio.Future, b"vllm:broken{ 1\n", b"#" * (5 << 20)):
        await add_engine(mesh, page)

    async def has_the_sound_one():
        return RUNNING in (found := await scrape(caller)) and found

    found = await until(has_the_sound_one)
    assert found[RUNNING] == {"r0": 7}
    assert found["dpmesh_replica_scraped"] == {"r0": 1, "r1": 0, "r2": 0, "r3": 0}


async def test_the_engines_are_still_reported_while_the_scheduler_is_away(mesh):
    caller = await mesh.start(replicas=0)
    await add_engine(mesh)
    await caller.client._router.open()
    await until(caller.client._router.directory.routes)  # and so the shim's, which was told first
    await mesh.scheduler_part.aclose()
    assert (await scrape(caller))[RUNNING] == {"r0": 7}


async def test_a_large_fleet_gives_histograms_from_some_replicas_and_the_rest_from_all(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.metrics.engines.MAX_WITH_HISTOGRAMS", 1)
    caller = await mesh.start(replicas=0)
    for _ in range(3):
        await add_engine(mesh)
    found = await scrape(caller)
    assert (len(found[RUNNING]), list(found[f"{TTFT}_count"])) == (3, ["r0"])


@given(st.dictionaries(st.text(max_size=3), st.sampled_from("abc")), st.randoms())
def test_every_model_has_a_turn_before_any_has_a_second_whatever_order_the_replicas_come_in(models, rng):
    routes = [Route(replica_id=key, models=[model]) for key, model in models.items()]
    ordered = in_order_of_detail(routes)
    assert ordered == in_order_of_detail(rng.sample(routes, len(routes)))
    assert {route.models[0] for route in ordered[: len(set(models.values()))]} == set(models.values())


async def test_of_two_shims_one_reports_the_engines_to_each_scraper_and_the_other_takes_over(mesh):
    caller = await mesh.start(replicas=0)
    await add_engine(mesh)
    async with AsyncExitStack() as stack:
        ports, meter = Addresses(ANY_PORT, ANY_PORT), NoOpMeter("tests")
        serving = serve_shim(ports, mesh.scheduler, Gate(), NO_TRACER, meter, drain_limit_s=0)
        other = f"http://{(await stack.enter_async_context(serving)).http}"
        for _ in range(TURNS_TO_TAKE_OVER):
            pages = [await scrape(caller, url) for url in (caller.url, other)]
            assert [RUNNING in page for page in pages] == [True, False]
            assert ["vllm:num_requests_waiting" in page for page in pages] == [True, False]
        assert RUNNING in await scrape(caller, other, scraper="curl")
        assert RUNNING in await scrape(caller, other, "?engines=always")
        assert RUNNING not in await scrape(caller, query="?engines=never")
        assert [RUNNING in await scrape(caller, other) for _ in range(2)] == [False, True]
    async with caller.http.get(f"{caller.url}/metrics?engines=x") as response:
        assert response.status == 400


@given(st.integers(1, 6), st.randoms())
def test_a_scraper_that_reads_every_shim_in_any_order_gets_the_engines_once_a_round(shims, rng):
    claims = ScrapeClaims()
    rounds = [[t for t in rng.sample(range(shims), shims) if claims.claim(0, t)] for _ in range(10)]
    assert rounds == [rounds[0][:1]] * 10


def test_the_scrapers_that_are_remembered_are_bounded():
    claims = ScrapeClaims()
    assert all(claims.claim(scraper, 1) for scraper in range(2 * MAX_SCRAPERS))
    assert len(claims._claims) == MAX_SCRAPERS


@pytest.mark.slow
async def test_whichever_worker_is_scraped_each_request_is_counted_once():
    with sim_up(*FAST, "--replicas", 1, "--shim-workers", 2) as up:
        async with up.calling() as caller:
            caller.http.headers["connection"] = "close"  # so that the kernel spreads them over the workers
            for _ in range(8):
                await caller.json(COMPLETIONS, prompt="Once", max_tokens=1)
            await caller.until_idle()
            assert [sum((await scrape(caller))[f"{TTFT}_count"].values()) for _ in range(8)] == [8] * 8
