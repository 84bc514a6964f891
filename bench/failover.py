"""How long a stream pauses when its replica is killed. Run it with `make bench-failover`."""

import asyncio
import os
import random
import signal
import statistics
import time
from itertools import pairwise

from tests.support.caller import COMPLETIONS, Caller
from tests.support.processes import sim_up

KILLS = 9
PROMPT_TOKENS = 8000


async def first_token_and_pause(caller: Caller, rng: random.Random) -> tuple[float, float]:
    """The first is a cold prefill through the same mesh, which is the work that the second must repeat."""
    await caller.until_ready(2)
    pids = {replica.info.id: replica.info.pid for replica in await caller.ready()}
    prompt = rng.choices(range(1000, 9000), k=PROMPT_TOKENS)
    times = [time.monotonic()]
    async with caller.post(COMPLETIONS, prompt=prompt, max_tokens=100, stream=True) as response:
        async for _ in response.content.iter_any():
            times.append(time.monotonic())
            if len(times) == 10:
                os.kill(pids[response.headers["x-dpmesh-replica"]], signal.SIGKILL)
    return times[1] - times[0], max(after - before for before, after in pairwise(times[9:]))


async def main() -> None:
    rng = random.Random(1)
    with sim_up("--replicas", 2) as up:
        async with up.calling() as caller:
            cold, pauses = zip(*[await first_token_and_pause(caller, rng) for _ in range(KILLS)], strict=True)
    cold_s, pause_s = statistics.median(cold), statistics.median(pauses)
    print(
        f"sim engine, {PROMPT_TOKENS}-token prompts, {KILLS} kills: the stream paused for {pause_s:.3f} s "
        f"(median; at most {max(pauses):.3f} s), {pause_s / cold_s:.2f}x a cold first token's {cold_s:.3f} s"
    )


asyncio.run(main())
