"""One shim at its limits: flat out, with 3,000 streams open, and beside a reader that has stalled."""

import asyncio
import time

from bench.overhead import wire
from bench.overhead.fronts import KEY, stand
from bench.overhead.measure import rss_mb, table
from bench.overhead.paced import FLOOD
from bench.overhead.shim import LOADS, STEP_S, sample
from tests.support.processes import dpctl
from tests.support.waiting import until

_CROWD = 3000
_FLAT_OUT_STEP_S = 0.002
_STALL_S = 15.0


async def saturation(seconds: float) -> None:
    rows = []
    for replicas in (1, 8, 32):
        with stand(replicas, _FLAT_OUT_STEP_S) as on:
            cpu_us, _, rate = await sample(on.fronts["dpmesh"], on.scheduler, LOADS["tokens"], seconds)
            rows.append([str(replicas), f"{rate:,.0f}", f"{cpu_us * rate / 1e6:.2f}", f"{1e6 / cpu_us:,.0f}"])
    table(
        f"256 streams flat out: a step every {1000 * _FLAT_OUT_STEP_S:g} ms, if the machine allows",
        ["paced replicas", "tokens a second", "cores that the shim used", "one core would carry"],
        *rows,
    )


async def crowd() -> None:
    with stand(4, 10 * STEP_S) as on:
        shim, counts = on.fronts["dpmesh"], wire.Counts()
        idle_mb = rss_mb(shim.processes)
        connections = [await wire.Connection.open(shim.url, counts) for _ in range(_CROWD)]
        request = wire.chat(KEY, "Why is the sky blue?", 60, stream=True)
        answers = asyncio.gather(*(connection.ask(request) for connection in connections))
        await until(lambda: all(connection.first_event_s for connection in connections) or answers.done())
        began, at_once = time.monotonic(), _CROWD - counts.answers
        (await asyncio.to_thread(dpctl, "replicas", "list", env=on.dpctl_env)).check_returncode()
        dpctl_s, peak_mb = time.monotonic() - began, await _peak_mb(shim, answers)
        for connection in connections:
            connection.transport.close()
    table(
        "A crowd on one shim",
        ["streams open at once", f"{at_once:,}"],
        ["tokens delivered", f"{counts.events:,} of {60 * _CROWD:,}"],
        ["the shim's memory", f"{idle_mb:.0f} MB idle, {peak_mb:.0f} MB at most"],
        ["`dpctl replicas list` meanwhile", f"{dpctl_s:.2f} s"],
    )


async def stalled_reader(seconds: float) -> None:
    with stand(4, STEP_S) as on:
        shim, load = on.fronts["dpmesh"], LOADS["tokens"]
        *_, alone = await sample(shim, on.scheduler, load, seconds)
        before_mb, stalled = rss_mb(shim.processes), await wire.Connection.open(shim.url, wire.Counts())
        answer = stalled.ask(wire.chat(KEY, FLOOD, 100_000, stream=True))
        stalled.transport.pause_reading()
        sampling = asyncio.create_task(sample(shim, on.scheduler, load, _STALL_S))
        peak_mb = await _peak_mb(shim, sampling)
        stalled.transport.resume_reading()
        (ending,) = await asyncio.wait_for(asyncio.gather(answer, return_exceptions=True), 10)
        stalled.transport.close()
    table(
        f"256 streams, beside one of 64 kB events that goes unread for {_STALL_S:g} s",
        ["the others' tokens a second", f"{sampling.result()[2] / alone:.3f} of what they get alone"],
        ["the shim's memory", f"{peak_mb - before_mb:.0f} MB more at most"],
        ["the stalled stream", "cut off as too slow" if "reader_too_slow" in str(ending) else repr(ending)],
    )


async def _peak_mb(front, during: asyncio.Future) -> float:
    peak_mb = rss_mb(front.processes)
    while not (await asyncio.wait([during], timeout=0.1))[0]:
        peak_mb = max(peak_mb, rss_mb(front.processes))
    during.result()
    return peak_mb
