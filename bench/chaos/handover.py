"""How soon assignment resumes on the standby, under load. Run it with `make bench-standby`."""

import asyncio
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import AsyncExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random

from bench.chaos import faults, hosts
from bench.chaos.questions import ask
from bench.chaos.run import HOSTS, PROMPTS, Run
from dpmesh import Client, MeshError
from dpmesh._net.credentials import Credentials
from dpmesh._net.preference import RETURN_AFTER_S
from dpmesh._tasks import background, wait_up_to
from tests.support.caller import COMPLETIONS, calling
from tests.support.waiting import until

ROUNDS = 3
RATE_RPS = 50
LASTS_S = 8
TARGETS_S = {"kill a scheduler": 2, "stop a scheduler": 5, "cut off a scheduler": 5}


async def keep_asking(run: Run, answers: list[object]) -> None:
    async with asyncio.TaskGroup() as checks:
        for number in count():
            checks.create_task(run.check(("chat", number % PROMPTS), answers[number % PROMPTS]))
            await asyncio.sleep(1 / RATE_RPS)


async def main(logs: Path) -> bool:
    hosts.build_network(HOSTS)
    (first, _), _, _ = hosts.start_mesh(logs, HOSTS)
    credentials, times_s = Credentials(hosts.TOKEN), {kind: [] for kind in TARGETS_S}
    primary, standby = (Client._with(address, credentials) for address in hosts.SCHEDULERS.split(","))
    async with calling(hosts.SCHEDULERS, "http://127.0.0.1:8000", "127.0.0.1:7071", credentials) as caller:

        async def until_assigned_by(scheduler: Client) -> None:
            """Until that scheduler has given a lease to a request sent through the shim from now on."""
            found = asyncio.Event()

            async def probe() -> None:
                async with caller.post(COMPLETIONS, model="m", prompt="Once", max_tokens=1) as response:
                    request_id = response.headers["x-request-id"]
                with suppress(MeshError):
                    if any(attempt.candidates for attempt in await scheduler.explain(request_id)):
                        found.set()

            async with AsyncExitStack() as probes:
                while not found.is_set():
                    await probes.enter_async_context(background(probe()))
                    await wait_up_to(found, 0.1)

        run = Run(Namespace(), caller, logs)
        await run.until_whole()
        await until(run.shim_is_healthy)
        answers = await asyncio.gather(*(ask(caller, "chat", number) for number in range(PROMPTS)))
        async with background(keep_asking(run, answers)):
            for kind in list(TARGETS_S) * ROUNDS:
                await until_assigned_by(primary)
                await asyncio.sleep(RETURN_AFTER_S / 2)  # for the last of the fleet to return, and settle
                began = time.monotonic()
                fault = asyncio.create_task(faults.ON_SCHEDULERS[kind](first, LASTS_S, Random()))
                await until_assigned_by(standby)
                times_s[kind].append(time.monotonic() - began)
                await fault
    for kind, each in times_s.items():
        print(
            f"{kind}: assignment resumed after {statistics.median(each):.1f} s, and at most {max(each):.1f} s"
        )
    print(f"Requests at {RATE_RPS} a second (sim engine): {dict(run.outcomes)}")
    return run.outcomes.keys() == {"right"} and all(max(times_s[k]) <= s for k, s in TARGETS_S.items())


sys.exit(not asyncio.run(main(Path(tempfile.mkdtemp(prefix="dpmesh-chaos-")))))
