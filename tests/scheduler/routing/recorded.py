"""Seeded traffic whose assignments are on record, so that a change to the routing rule is never an accident.

After a deliberate change, record them again with `.venv/dev/bin/python -m tests.scheduler.routing.recorded`.
"""

import json
import random
import zlib
from itertools import count
from pathlib import Path

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH
from tests.scheduler.scene import Scene

RECORD = Path(__file__).with_name("recorded.json")
SCENARIOS = {}
_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyz"  # one for each replica; a refusal is a dash


class Recording(Scene):
    """Notes each assignment. `describe` may change what each replica says about itself."""

    def __init__(self, *fleet, describe=lambda info: None, plans_ahead=False, **settings):
        self.assignments, self._describe = {}, describe
        super().__init__(*fleet, plans_ahead=plans_ahead)
        self.core.settings = SchedulerSettings(**settings)
        self.rng, self._fresh = random.Random(1), count(1000)

    def hear(self, replica_id, heartbeat):
        if heartbeat.HasField("info"):
            heartbeat.info.incarnation = 1 + int(replica_id)
            self._describe(heartbeat.info)
        super().hear(replica_id, heartbeat)

    def _deliver(self, assignments):
        for each in assignments:
            details = round(self.clock.now * 1000), each.lease.cached_tokens, each.error.reason
            self.assignments[each.id] = each.lease.replica_id, details
        super()._deliver(assignments)

    def size(self, median, sigma, most):
        return max(1, min(most, round(median * self.rng.lognormvariate(0, sigma))))

    def chats(self, requests, rate_rps, prompt=(1500, 1, 30_000), output=(100, 0.7, 800), fields=dict):
        """Sends single turns that have nothing in common."""
        for _ in range(requests):
            self.send(self.size(*prompt), self.size(*output), **fields())
            self.run(self.rng.expovariate(rate_rps))

    def agents(self, requests, rate_rps, sessions, fields=dict):
        """Sends turns of growing conversations, which all begin with one system prompt."""
        open_sessions = [list(range(32)) for _ in range(sessions)]
        for _ in range(requests):
            blocks = self.rng.choice(open_sessions)
            if len(blocks) > 200:
                del blocks[32:]
            blocks += [next(self._fresh) for _ in range(self.size(10, 0.9, 80))]
            self.send(128 * len(blocks), self.size(80, 0.7, 600), blocks, **fields())
            self.run(self.rng.expovariate(rate_rps))

    def summary(self):
        """Each request's replica, and a checksum of when it was answered and with what."""
        self.run()
        replicas, details = zip(*(self.assignments[key] for key in sorted(self.assignments)), strict=True)
        symbols = "".join(_SYMBOLS[int(replica)] if replica else "-" for replica in replicas)
        return {"replicas": symbols, "details": f"{zlib.crc32(repr(details).encode()):08x}"}


def scenario(*fleet, **options):
    def register(play):
        def record():
            play(scene := Recording(*fleet, **options))
            return scene.summary()

        SCENARIOS[play.__name__] = record

    return register


@scenario(*[Hardware()] * 4)
def chat_from_idle_to_overload(scene):
    for rate_rps in (2, 40, 75, 120):
        scene.chats(200, rate_rps)


@scenario(*[Hardware()] * 2, plans_ahead=True)
def long_prompts_among_streams(scene):
    scene.chats(400, 5, prompt=(6000, 1.2, 100_000), output=(200, 0.7, 1000))


@scenario(*[Hardware(kv_tokens=200_000)] * 4)
def agents(scene):
    scene.agents(300, 15, sessions=40)
    scene.agents(300, 45, sessions=40)


@scenario(*[Hardware(max_num_seqs=6)] * 3)
def agents_with_few_slots(scene):
    scene.agents(400, 16, sessions=24)


@scenario(*[Hardware(kv_tokens=30_000)] * 3)
def reasoning_fills_the_cache(scene):
    scene.chats(150, 5, prompt=(600, 0.8, 8000), output=(1500, 0.7, 10_000))


@scenario(Hardware(), Hardware(speed=0.3), Hardware(speed=2))
def mixed_gpus(scene):
    scene.chats(400, 45)


@scenario(*[Hardware(max_num_seqs=16)] * 24)
def large_fleet(scene):
    scene.agents(500, 150, sessions=100)
    scene.chats(400, 500, prompt=(2500, 1, 30_000))


@scenario(*[Hardware(max_num_seqs=8)] * 2, max_queue=40)
def tenants_batches_and_deadlines(scene):
    kinds = [{"tenant": "a"}] * 3 + [{"tenant": "b", "timeout_s": 1}, {"priority": PRIORITY_BATCH}]
    scene.chats(500, 30, fields=lambda: scene.rng.choice(kinds))


@scenario(*[Hardware()] * 3, describe=lambda info: setattr(info, "weights", 1 + int(info.id) // 2))
def retries(scene):
    kinds = [{}, {}, {"avoid": [1], "waited_s": 0.5}, {"avoid": [3], "weights": 1, "waited_s": 5}]
    scene.agents(400, 40, sessions=30, fields=lambda: scene.rng.choice(kinds))


@scenario(*[Hardware()] * 4, describe=lambda info: setattr(info.rank, "group", str(int(info.id) // 2)))
def expert_parallel_groups(scene):
    scene.chats(300, 12, prompt=(4000, 1.2, 60_000))


def _with_adapters(info):
    info.adapters[:] = "xyz"[: 2 + int(info.id) % 2]
    info.models.extend(info.adapters)
    info.capacity.max_loras = 1


@scenario(*[Hardware()] * 4, describe=_with_adapters)
def adapters(scene):
    scene.chats(40, 10)
    scene.run(2)
    scene.chats(200, 5, fields=lambda: {"model": scene.rng.choice(["model", *"xyz"])})


@scenario(*[Hardware(max_num_seqs=8)] * 3, policy="round-robin")
def round_robin(scene):
    scene.agents(200, 25, sessions=20)


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: record() for name, record in SCENARIOS.items()}, indent=2) + "\n")
