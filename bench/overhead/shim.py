"""The CPU time that the shim takes for a token and for a request, beside the Rust routers'."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from bench.live.load import WORDS
from bench.overhead import wire
from bench.overhead.fronts import KEY, ROUTERS, Front, Stand, stand
from bench.overhead.measure import cpu_s, in_turn, ratio, spread, table
from dpmesh._tasks import cancel_and_wait
from tests.support.waiting import until

STEP_S = 0.025  # slower than an H100's, so that engines, front and callers together fit on two cores
_SETTLE_S = 0.5  # after every connection has had output
_rng = random.Random(0)
_LONG_TEXT = "".join(_rng.choices(WORDS, k=25_000))[:100_000]


@dataclass(frozen=True)
class Load:
    title: str
    callers: int
    next_request: Callable[[], bytes]
    per_token: bool = False


def _short_text() -> str:
    return f"{_rng.random()} Why is the sky blue? Answer in one short sentence."


def _long_requests() -> Callable[[], bytes]:
    """Half of each prompt is one of a few documents, and half is new."""
    template = wire.chat(KEY, f"AAAA{_LONG_TEXT[:50_000]}BBBBBBBB{_LONG_TEXT[50_000:]}", 16, stream=False)
    first, second = template.index(b"AAAA"), template.index(b"BBBBBBBB")
    parts = template[:first], template[first + 4 : second], template[second + 8 :]
    return lambda: b"%b%04d%b%08x%b" % (parts[0], _rng.randrange(8), parts[1], _rng.getrandbits(32), parts[2])


def _stream(tokens: float) -> bytes:
    return wire.chat(KEY, _short_text(), 1 + int(tokens), stream=True)


LOADS = {
    "tokens": Load("256 long streams: microseconds of CPU for each token", 256, lambda: _stream(1e5), True),
    # Such lengths end at a steady rate from the start, so a short sample has its share of new requests.
    "chats": Load(
        "256 streams of 250 tokens on average: microseconds of CPU for each token, requests included",
        256,
        lambda: _stream(_rng.expovariate(1 / 250)),
        True,
    ),
    "short": Load(
        "Short unstreamed requests, 32 at a time: microseconds of CPU for each",
        32,
        lambda: wire.chat(KEY, _short_text(), 16, stream=False),
    ),
    "long": Load("100 kB prompts, 8 at a time: microseconds of CPU for each", 8, _long_requests()),
}


async def sample(front: Front, scheduler: list, load: Load, seconds: float) -> tuple[float, float, float]:
    """The front's and the scheduler's CPU microseconds for each token or request, and how many a second."""
    counts = wire.Counts()

    def reading() -> tuple[float, ...]:
        done = counts.events if load.per_token else counts.answers
        return cpu_s(front.processes), cpu_s(scheduler), done, time.monotonic()

    callers = [
        asyncio.create_task(wire.keep_asking(front.url, counts, load.next_request))
        for _ in range(load.callers)
    ]
    try:
        await until(lambda: counts.served_connections == load.callers or any(c.done() for c in callers))
        readings = []
        for pause_s in (_SETTLE_S, seconds):
            failed, _ = await asyncio.wait(callers, timeout=pause_s, return_when=asyncio.FIRST_COMPLETED)
            for caller in failed:
                caller.result()
            readings.append(reading())
    finally:
        await cancel_and_wait(*callers)
    await asyncio.sleep(_SETTLE_S / 2)
    front_s, scheduler_s, done, wall_s = (after - before for before, after in zip(*readings, strict=True))
    return 1e6 * front_s / done, 1e6 * scheduler_s / done, done / wall_s


async def compare(on: Stand, load: Load, rounds: int, seconds: float, title: str) -> None:
    samples = defaultdict(list)
    for name in in_turn(list(on.fronts), rounds):
        samples[name].append(await sample(on.fronts[name], on.scheduler, load, seconds))
    rows = {name: ([s[0] for s in got], [s[2] for s in got]) for name, got in samples.items()}
    rows["dpmesh and its scheduler"] = [s[0] + s[1] for s in samples["dpmesh"]], rows["dpmesh"][1]
    base = rows["vllm-router"][0]
    table(
        title,
        ["", "CPU", "of vllm-router's", "a second", "one core would carry"],
        *(
            [name, spread(cpu), ratio(cpu, base), spread(rate, 0), spread([1e6 / us for us in cpu], 0)]
            for name, (cpu, rate) in rows.items()
        ),
    )


async def against_routers(rounds_by_load: dict[str, int], seconds: float) -> None:
    with stand(4, STEP_S, list(ROUTERS)) as on:
        for name, rounds in rounds_by_load.items():
            await compare(on, LOADS[name], rounds, seconds, f"{LOADS[name].title}, on 4 paced replicas")


async def by_replicas(rounds: int, seconds: float) -> None:
    """The more replicas share the streams, the fewer tokens share a frame."""
    for replicas in (1, 8, 32):
        with stand(replicas, STEP_S, ["vllm-router"]) as on:
            load = LOADS["tokens"]
            await compare(on, load, rounds, seconds, f"{load.title}, on {replicas} paced replica(s)")


async def with_workers(rounds: int, seconds: float) -> None:
    with stand(4, STEP_S, ["vllm-router"], workers=2) as on:
        load, workers = LOADS["tokens"], on.fronts["dpmesh"].processes[1:]
        before_s = [cpu_s([worker]) for worker in workers]
        await compare(on, load, rounds, seconds, f"{load.title}, with --workers 2 on 4 paced replicas")
        used_s = [cpu_s([worker]) - before for worker, before in zip(workers, before_s, strict=True)]
        print("  The workers' shares:", " and ".join(f"{used / sum(used_s):.0%}" for used in used_s))
