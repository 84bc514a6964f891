"""How well wide and repeated requests use four replicas. Run it with `make bench-wide`."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from dpmesh._bodies import to_json
from dpmesh._net.credentials import Credentials
from dpmesh._tasks import background
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.starts import http_start
from tests.support.caller import COMPLETIONS, Caller
from tests.support.processes import sim_up

REPLICAS, ROUNDS = 4, 5
PROMPT_TOKENS, OUTPUT_TOKENS = 300, 256
TARGET = 1.15
Body = dict[str, Any]
# Each case gives the bodies that a user sends, and the same work as an even share for each replica.
Case = Callable[[random.Random], tuple[list[Body], list[list[Body]]]]


def prompt(rng: random.Random) -> list[int]:
    return rng.choices(range(1000, 9000), k=PROMPT_TOKENS)


def one_prompt(rng: random.Random) -> tuple[list[Body], list[list[Body]]]:
    return [{"prompt": prompt(rng), "n": 256}], [[{"prompt": prompt(rng), "n": 256 // REPLICAS}]] * REPLICAS


def many_prompts(rng: random.Random) -> tuple[list[Body], list[list[Body]]]:
    def body(prompts: int) -> Body:
        return {"prompt": [prompt(rng) for _ in range(prompts)], "n": 8}

    return [body(64)], [[body(64 // REPLICAS)] for _ in range(REPLICAS)]


def copies(rng: random.Random) -> tuple[list[Body], list[list[Body]]]:
    return [{"prompt": prompt(rng)}] * 256, [[{"prompt": prompt(rng)}] * (256 // REPLICAS)] * REPLICAS


CASES: dict[str, Case] = {
    "one prompt, n=256": one_prompt,
    "64 prompts, n=8": many_prompts,
    "256 copies of a prompt": copies,
}


async def timed(caller: Caller, requests: Sequence[Awaitable[object]]) -> tuple[float, list[int]]:
    """The seconds until all have ended, and the most sequences that each replica held."""
    peaks = [0] * REPLICAS

    async def watch() -> None:
        while True:
            loads = await caller.loads()
            peaks[:] = [max(peak, x.running + x.waiting) for peak, x in zip(peaks, loads, strict=True)]
            await asyncio.sleep(0.1)

    await caller.until_idle()
    async with background(watch()):
        began = time.monotonic()
        await asyncio.gather(*requests)
        return time.monotonic() - began, peaks


async def by_hand(router: Router, replica: int, body: Body) -> None:
    """It passes neither the shim nor the scheduler, so their time counts against the mesh."""
    model, start = http_start(COMPLETIONS, to_json(body | {"max_tokens": OUTPUT_TOKENS}), {})
    async with calling(router, model, start, only=router.directory.routes()[replica]) as call:
        assert call.status == 200


async def compare(caller: Caller, router: Router, name: str, rng: random.Random) -> None:
    rounds = []
    for _ in range(ROUNDS):
        sent, shares = CASES[name](rng)
        even = [by_hand(router, replica, body) for replica, share in enumerate(shares) for body in share]
        even_s, _ = await timed(caller, even)
        meshed = [caller.json(COMPLETIONS, max_tokens=OUTPUT_TOKENS, **body) for body in sent]
        took_s, counts = await timed(caller, meshed)
        rounds.append((took_s / even_s, took_s, even_s, counts))
    ratio, took_s, even_s, counts = statistics.median_low(rounds)
    worst, *_, worst_counts = max(rounds)
    print(
        f"{name:24}{took_s:5.2f} s, by hand {even_s:5.2f} s: {ratio:.2f}x {counts}; "
        f"at worst {worst:.2f}x {worst_counts}{'' if ratio <= TARGET else f'; over the target of {TARGET}x'}"
    )


async def main() -> None:
    print(
        f"sim engine, {REPLICAS} replicas, {PROMPT_TOKENS}-token prompts, {OUTPUT_TOKENS} output tokens; "
        f"the median of {ROUNDS} rounds, with each replica's sequences"
    )
    rng = random.Random(1)
    with sim_up("--replicas", REPLICAS) as up:
        async with AsyncExitStack() as stack:
            caller = await stack.enter_async_context(up.calling())
            await caller.until_ready(REPLICAS)
            router = Router(up.scheduler, Credentials())
            stack.push_async_callback(router.close)
            await router.open()
            for name in CASES:
                await compare(caller, router, name, rng)


asyncio.run(main())
