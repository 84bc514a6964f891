"""Sends requests through faults, and compares each answer with its unbroken text."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from bench.chaos import faults, hosts
from bench.chaos.questions import DOORS, ask
from dpmesh import MeshError
from dpmesh._net.credentials import Credentials
from dpmesh.v1.error_pb2 import REPLICA_NOT_FOUND
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_READY
from tests.support.caller import Caller, calling
from tests.support.waiting import until

HOSTS = 3
PROMPTS = 49
HUNG_S = 120
MOST_OPEN = 500  # so that a slow machine gets a longer run, not a growing backlog
SHORT_S, LONG_S = 2, 12  # on either side of the 10 s after which a silent peer is given up


class Run:
    def __init__(self, args: argparse.Namespace, caller: Caller, logs: Path) -> None:
        self.args, self.caller, self.history = args, caller, logs / "history.log"
        self.faults, self.outcomes = Counter[str](), Counter[str]()
        self.faults_begun = self.drains = self.moves = 0
        self.slowest_s = 0.0

    def note(self, text: str) -> None:
        with self.history.open("a") as file:
            print(f"{datetime.now():%T.%f} {text}", file=file)

    async def ready_on(self, host: str = "") -> int:
        try:
            replicas = await self.caller.client.replicas()
        except MeshError:
            return 0
        return sum(r.state == REPLICA_STATE_READY and r.info.address.startswith(host) for r in replicas)

    async def until_whole(self, host: str = "") -> None:
        wanted = hosts.REPLICAS_PER_HOST * (1 if host else HOSTS)
        async with asyncio.timeout(HUNG_S):
            while await self.ready_on(host) < wanted:  # noqa: ASYNC110
                await asyncio.sleep(0.25)

    @property
    def wants_faults(self) -> bool:
        return self.faults_begun < self.args.faults or self.outcomes.total() < self.args.requests

    async def torment(
        self, name: str, choices: dict[str, hosts.Service], kinds: dict[str, faults.Fault]
    ) -> None:
        """Takes one service at a time from `choices`, and puts it back when it is whole."""
        rng = random.Random(f"{self.args.seed} {name}")
        for kind in cycle(rng.sample(list(kinds), len(kinds))):
            if not self.wants_faults:
                return
            self.faults_begun += 1
            key = rng.choice(sorted(choices))
            service = choices.pop(key)
            self.note(f"{kind} ({key or name}) for {(lasts_s := rng.choice([SHORT_S, SHORT_S, LONG_S]))} s")
            await kinds[kind](service, lasts_s, rng)
            self.faults[kind] += 1
            await asyncio.sleep(1 if key else rng.uniform(4, 8))
            if key:
                await self.until_whole(f"{key}:")
            choices[key] = service

    async def keep_moving(self) -> None:
        """Empties one replica after another, whatever else is going on."""
        rng, client = random.Random(f"{self.args.seed} moves"), self.caller.client
        while self.wants_faults:
            await asyncio.sleep(1)
            ready = []
            with suppress(MeshError):
                ready = await self.caller.ready()
            if len(ready) < 2 * hosts.REPLICAS_PER_HOST:
                continue
            chosen = rng.choice(ready).info.id
            self.note(f"drain --now ({chosen})")
            with suppress(MeshError):
                await client.drain(chosen, now=True)
                self.drains += 1
            await asyncio.sleep(1)
            await until(partial(self.undrain, chosen), HUNG_S)

    async def undrain(self, replica_id: str) -> bool:
        try:
            await self.caller.client.drain(replica_id, undo=True)
        except MeshError as error:
            await asyncio.sleep(0.5)
            return (
                error.reason == REPLICA_NOT_FOUND and await self.ready_on() == HOSTS * hosts.REPLICAS_PER_HOST
            )
        return True

    async def count_moves(self) -> int:
        async with self.caller.http.get(f"{self.caller.url}/metrics") as response:
            lines = (await response.text()).splitlines()
        return int(sum(float(line.split()[-1]) for line in lines if line.startswith("dpmesh_request_moves")))

    async def check(self, question: tuple[str, int], expected: object) -> None:
        began = time.monotonic()
        try:
            async with asyncio.timeout(HUNG_S):
                outcome = "right" if await ask(self.caller, *question) == expected else "altered"
        except TimeoutError:
            outcome = "hung"
        except Exception as error:
            outcome = f"lost: {str(error)[:300]}"
        if outcome != "right":
            self.note(outcome)
        self.outcomes[outcome] += 1
        self.slowest_s = max(self.slowest_s, time.monotonic() - began)

    async def main(self, schedulers: list[hosts.Service], supervisors: dict[str, hosts.Service]) -> None:
        await self.until_whole()
        await until(self.shim_is_healthy)
        questions = [(door, number) for door in DOORS for number in range(PROMPTS)]
        unbroken = await asyncio.gather(*(ask(self.caller, *question) for question in questions))
        # Two hosts are under attack at a time, so the third lives. Both schedulers may be down.
        tormenting = asyncio.gather(
            self.keep_moving(),
            *(self.torment(name, supervisors, faults.ON_HOSTS) for name in ("first", "second")),
            *(
                self.torment(f"scheduler {n}", {"": each}, faults.ON_SCHEDULERS)
                for n, each in enumerate(schedulers)
            ),
        )
        rng, due, room = random.Random(self.args.seed), time.monotonic(), asyncio.Semaphore(MOST_OPEN)
        async with asyncio.TaskGroup() as checks:
            while not tormenting.done():
                index = rng.randrange(len(questions))
                await room.acquire()
                check = checks.create_task(self.check(questions[index], unbroken[index]))
                check.add_done_callback(lambda _: room.release())
                due = max(due + 1 / self.args.rate, time.monotonic() - 0.1)
                await asyncio.sleep(due - time.monotonic())
        await tormenting
        await self.until_whole()
        await self.caller.until_idle()
        await self.caller.until_queued(0)
        self.moves = await self.count_moves()

    async def shim_is_healthy(self) -> bool:
        try:
            async with self.caller.http.get(f"{self.caller.url}/health") as response:
                return response.status == 200
        except OSError:
            return False


async def main(args: argparse.Namespace, logs: Path) -> bool:
    bystanders = set(psutil.pids())
    hosts.build_network(HOSTS)
    schedulers, shim, supervisors = hosts.start_mesh(logs, HOSTS)
    services = [*supervisors.values(), shim, *schedulers]
    async with calling(
        hosts.SCHEDULERS, "http://127.0.0.1:8000", "127.0.0.1:7071", Credentials(hosts.TOKEN)
    ) as caller:
        run = Run(args, caller, logs)
        try:
            async with asyncio.timeout(10 * HUNG_S + 2 * args.requests / args.rate + 10 * args.faults):
                await run.main(schedulers, supervisors)
        finally:
            for counts in (run.faults, run.outcomes):
                print("".join(f"{count:7} {name}\n" for name, count in sorted(counts.items())))
    for service in services:
        service.process.terminate()
    for service in services:
        service.process.wait()
    left = [
        p for p in psutil.process_iter() if p.pid not in bystanders and p.status() != psutil.STATUS_ZOMBIE
    ]
    print(
        f"{run.outcomes['right']} of {run.outcomes.total()} answers were right through "
        f"{run.faults.total()} faults, and {run.moves} moves in {run.drains} quick drains "
        f"(sim engine, seed {args.seed}).\n"
        f"The slowest took {run.slowest_s:.1f} s. Load returned to zero, and {len(left)} processes were left."
    )
    return run.outcomes.keys() == {"right"} and run.moves > 0 and not left


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=100, help="at least this many")
    parser.add_argument("--rate", type=float, default=50, help="requests a second")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--log-dir", type=Path)
    arguments = parser.parse_args()
    folder = arguments.log_dir or Path(tempfile.mkdtemp(prefix="dpmesh-chaos-"))
    print(f"Logs are in {folder}", flush=True)
    sys.exit(not asyncio.run(main(arguments, folder)))
