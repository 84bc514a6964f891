"""Sends requests through seeded faults in virtual time, and checks each answer token by token.

The seed also decides the mesh: one scheduler or two, how many replicas, and whether they have a supervisor.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

from dpmesh import MeshError
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_READY
from tests.virtual.world import cut_off, fault, killed, paused, simulate, unbroken

HUNG_S = 120
# Batch requests yield, so they wait for minutes if a sole replica is mostly down and the rest fill its time.
_DEADLINES_S = {"interactive": HUNG_S, "batch": 300}
LENGTHS_S = (0.3, 1, 1, 3, 3, 6, 12)  # on either side of each keepalive's limit
_FLAGS = ("--max-num-seqs", 8, "--sim-speed", 0.3)


@dataclass
class Result:
    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    history: list = field(default_factory=list)  # of the faults and the bad outcomes
    slowest_s: float = 0.0
    digest: str = ""  # of when each request ended, and where


def _faults(world, rng):
    """Each kind by its name, as a function that gives a context manager."""
    replicas, clients, schedulers = sorted(world.replicas), list(world.clients), world.schedulers
    fleet = [*replicas, *world.supervisors]
    scheduler = rng.choice([schedulers[0], *schedulers])
    some = rng.sample(replicas, rng.choice([1, len(replicas)]))
    side = [host for host in world.processes if host != schedulers[-1] and rng.random() < 0.5]
    how = rng.choice(["dropping", "refusing"])
    return {
        "kill a scheduler": lambda: killed(world, scheduler),
        "pause a scheduler": lambda: paused(world, scheduler),
        "cut off a scheduler": lambda: cut_off(world, [scheduler], kind=how),
        "kill a replica": lambda: killed(world, some[0]),
        "pause a replica": lambda: paused(world, some[0]),
        "pause a client": lambda: paused(world, rng.choice(clients)),
        "cut the fleet from the schedulers": lambda: fault(world, how, fleet, schedulers),
        "cut replicas from a scheduler": lambda: fault(world, how, some, [scheduler]),
        "cut clients from a scheduler": lambda: fault(world, how, clients, [scheduler]),
        "make replicas undiallable": lambda: fault(world, how, [*schedulers, *clients], some),
        "split the network": lambda: cut_off(world, side, kind=how),
        "delay and reorder": lambda: fault(world, "slow", world.processes, [scheduler, *some], 0.5),
    }


class _Run:
    def __init__(self, world, seed, requests, faults):
        self._world, self._seed, self._requests, self._faults = world, seed, requests, faults
        self._loop, self._hash, self._sent = asyncio.get_running_loop(), sha256(), 0
        self.result = Result()

    def _note(self, text):
        self.result.history.append(f"{self._loop.now:9.3f} {text}")

    async def _ask(self, client, prompt, tokens, priority):
        began, got, ends, replica = self._loop.now, [], 0, ""
        try:
            options = {"max_tokens": tokens, "priority": priority, "timeout_s": _DEADLINES_S[priority]}
            async for response in client.generate(prompt, model="m", temperature=0, **options):
                got += (token for output in response.outputs for token in output.token_ids)
                ends, replica = ends + response.HasField("usage"), replica or response.replica_id
            twice = ends > 1 or len(got) > tokens
            outcome = (
                "twice" if twice else "right" if (got, ends) == (unbroken(prompt, tokens), 1) else "altered"
            )
        except MeshError as error:
            outcome = f"lost: {error}"
        if outcome != "right":
            self._note(f"{outcome} (sent at {began:.3f})")
        self.result.outcomes[outcome] += 1
        self.result.slowest_s = max(self.result.slowest_s, self._loop.now - began)
        self._hash.update(f"{self._loop.now} {replica}".encode())

    async def _send(self, tormenting):
        """Bursts, so that queues form. They keep pace with the faults."""
        rng, tasks = random.Random(f"{self._seed} requests"), set()
        while self._sent < self._requests or not tormenting.done():
            due = self._requests * min(1, (self.result.faults.total() + 2) / max(1, self._faults))
            host = rng.choice(list(self._world.clients))
            for _ in range(rng.randint(1, 48) if self._sent < due else 1):
                what = (
                    f"Question {rng.randrange(100)}",
                    rng.randint(1, 4),
                    rng.choice(list(_DEADLINES_S)),
                )
                tasks.add(
                    task := self._world.run_on(host, lambda client, what=what: self._ask(client, *what))
                )
                task.add_done_callback(tasks.discard)
                self._sent += 1
            await asyncio.sleep(rng.expovariate(2))
        await asyncio.gather(*tasks)

    async def _one_fault(self, rng):
        await asyncio.sleep(rng.uniform(0, 1))
        name, begin = rng.choice(list(_faults(self._world, rng).items()))
        lasts_s = rng.choice(LENGTHS_S)
        self._note(f"{name} for {lasts_s} s")
        with begin():
            await asyncio.sleep(lasts_s)
        self.result.faults[name] += 1

    async def _torment(self, replicas):
        """Up to three faults overlap, and the next begin as soon as every replica is ready somewhere."""
        rng = random.Random(f"{self._seed} faults")
        while left := self._faults - self.result.faults.total():
            await asyncio.gather(*(self._one_fault(rng) for _ in range(min(left, rng.randint(1, 3)))))
            await self._until(lambda found: sum(r.state == REPLICA_STATE_READY for r in found) >= replicas)

    async def _until(self, condition):
        async def look(client):
            async with asyncio.timeout(HUNG_S):
                while True:
                    await asyncio.sleep(0.5)
                    with suppress(MeshError):
                        if condition(await client.replicas()):
                            return

        await self._world.run_on("client0", look)

    async def main(self):
        world, rng = self._world, random.Random(f"{self._seed} mesh")
        replicas = rng.choice([1, 2, 3])
        if rng.random() < 0.5:
            world.add_supervisor(replicas, *_FLAGS)
        else:
            for _ in range(replicas):
                world.add_replica(*_FLAGS)
        for host in (world.add_client(), world.add_client()):
            await self._until(lambda found: sum(r.state == REPLICA_STATE_READY for r in found) == replicas)
            await world.run_on(host, lambda client: client._router.open())
        await self._send(tormenting := asyncio.create_task(self._torment(replicas)))
        await tormenting
        await self._until(
            lambda found: len(found) == replicas and not any(r.load.running + r.load.waiting for r in found)
        )
        self.result.digest = self._hash.hexdigest()[:16]
        return self.result


def run(seed, requests, faults):
    return simulate(
        lambda world: _Run(world, seed, requests, faults).main(), seed=seed, schedulers=1 + seed % 2
    )
