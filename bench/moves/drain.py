"""How soon `drain --now` empties a replica of long streams, and the pause that their callers see."""

import asyncio
import json
import random
import statistics
import time
from itertools import pairwise

from dpmesh.v1.fleet_pb2 import REPLICA_STATE_DRAINED
from tests.support.caller import COMPLETIONS, Caller
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import starting_up
from tests.support.waiting import until

STREAMS, PROMPT_TOKENS, MOVED_AFTER_TOKENS, TOKENS = 100, 500, 500, 800
SPEED = 0.25  # of an H100, so that two cores keep up with the tokens


async def read(caller: Caller, prompt: list[int], times: list[float]) -> str:
    text, body = "", {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    async with caller.post(COMPLETIONS, stream=True, **body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                times.append(time.monotonic())
                text += json.loads(line[6:])["choices"][0]["text"]
    return text


async def measure(caller: Caller, engine: str) -> None:
    await caller.until_ready(2, limit_s=BOOT_LIMIT_S)
    rng, (source, target) = random.Random(1), [replica.info.id for replica in await caller.ready()]
    prompts = [rng.choices(range(1000, 9000), k=PROMPT_TOKENS) for _ in range(STREAMS)]
    await caller.client.drain(target)
    unbroken = await asyncio.gather(*(read(caller, prompt, []) for prompt in prompts))
    times: list[list[float]] = [[] for _ in prompts]
    decoded = (await caller.ready())[0].load.decoded_tokens
    reading = asyncio.gather(*(read(caller, *each) for each in zip(prompts, times, strict=True)))
    while (await caller.ready())[0].load.decoded_tokens < decoded + STREAMS * MOVED_AFTER_TOKENS:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    await caller.client.drain(target, undo=True)

    async def is_empty() -> bool:
        return any(each.state == REPLICA_STATE_DRAINED for each in await caller.client.replicas())

    began = time.monotonic()
    await caller.client.drain(source, now=True)
    await until(is_empty)
    empty_s = time.monotonic() - began
    same = sum(map(str.__eq__, await reading, unbroken))
    pauses = [max(b - a for a, b in pairwise(each) if b > began) for each in times]
    fresh = [rng.choices(range(1000, 9000), k=PROMPT_TOKENS + MOVED_AFTER_TOKENS) for _ in prompts]
    cold = await asyncio.gather(*(first_token_s(caller, prompt) for prompt in fresh))
    print(
        f"{engine}: empty after {empty_s:.2f} s, and {same} of {STREAMS} answers unchanged. The pause had a "
        f"median of {statistics.median(pauses):.2f} s and was at most {max(pauses):.2f} s, "
        f"{max(pauses) / max(cold):.2f}x the {max(cold):.2f} s that as many new prompts of that size take."
    )


async def first_token_s(caller: Caller, prompt: list[int]) -> float:
    began = time.monotonic()
    await caller.json(COMPLETIONS, prompt=prompt, max_tokens=1)
    return time.monotonic() - began


async def main() -> None:
    common = ["--replicas", 2, "--no-rebalance"]
    timed = {"bin": timed_bin(), "env": TIMED_ENV | {"TIMED_SPEED": str(SPEED)}}
    for engine, words, options in (
        ("sim", ["m", "--engine", "sim", "--sim-speed", SPEED], {}),
        ("timed", [MODEL, *TIMED_FLAGS, "--max-num-seqs", 256, "--max-num-batched-tokens", 8192], timed),
    ):
        with starting_up(*words, *common, **options) as up:
            async with up.wait_ready(BOOT_LIMIT_S).calling() as caller:
                await measure(caller, engine)


if __name__ == "__main__":
    asyncio.run(main())
