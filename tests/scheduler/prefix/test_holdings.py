"""The index agrees with engines that report what they hold."""

import random

import pytest

from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.replica._engines.sim.host import Sharing
from dpmesh.scheduler._prefix import index as module
from tests.scheduler.fleet import Fleet
from tests.scheduler.prefix.test_prefixes import expected
from tests.scheduler.scene import Scene


@pytest.mark.parametrize("seed", range(8))
def test_each_tier_of_each_replica_is_known_exactly_under_eviction(seed):
    rng = random.Random(seed)
    scene = Scene(*[Hardware(kv_tokens=6000, sharing=Sharing(gib=rng.choice([0, 1, 2])))] * 3)
    chats, jobs, index = [[], [1], [2, 2]], [], scene.core.datastore.index
    for _ in range(150):
        blocks = [*rng.choice(chats[:3] + chats[-25:])[:16], *rng.choices(range(1000), k=rng.randint(1, 4))]
        chats.append(blocks)
        jobs.append(scene.send(128 * len(blocks), rng.randint(1, 40), blocks))
        scene.run(rng.expovariate(20))
    scene.run()
    found = set()
    for job in jobs:
        demand = scene.request_for(job).demand
        prompt = index.add(demand.prefix_hashes, demand.prefix_ends, job.prompt_tokens)
        for name, engine in enumerate(scene.engines):
            hit = index.match(prompt, job.prompt_tokens, 1).on(str(name))
            found.add(true := (engine.batcher.kv.lookup(job.pieces)[0], engine.in_host_memory(job)))
            assert ((hit.tokens, hit.host_tokens) if hit else (0, 0)) == true
        index.release(prompt)
    assert len(found) > 5
    for name in "012":
        index.forget(name)
    assert not index._root.children


def held(fleet, name, prefix, gpu, host=0, tokens=2048, cached=0):
    key = fleet.ask_on(name, tokens=tokens, prefix=prefix)
    fleet.beat(name, ack=[key], first=[(key, tokens, cached)], ended=[key], holdings=[(key, gpu, host)])
    return key


def test_reports_override_the_estimate_and_a_fresh_start_forgets_them():
    fleet = Fleet()
    fleet.join("a", afresh=True)
    key = held(fleet, "a", 1, 2048)
    fleet.beat("a", free_blocks=0, holdings=[(key, 1024, 0), (12345, 16, 16)])
    assert expected(fleet, tokens=3000, prefix=1) == 1024
    fleet.beat("a", afresh=True)
    assert not fleet.nodes()


def test_holdings_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(module, "INDEX_BYTES", 3000)
    fleet = Fleet()
    fleet.join("a", afresh=True)
    for prefix in range(3):
        held(fleet, "a", prefix, 2048)
    assert [expected(fleet, tokens=3000, prefix=prefix) for prefix in range(3)] == [0, 2048, 2048]


@pytest.mark.parametrize("sent_back", [True, False])
def test_it_learns_whether_next_turns_find_the_last_answer(sent_back):
    fleet = Fleet()
    fleet.join("a", afresh=True)
    for prefix in range(50):
        held(fleet, "a", prefix, 2048 + 512)
        held(fleet, "a", prefix, 4096, tokens=4096, cached=2048 + 512 * sent_back)
    held(fleet, "a", 99, 2048 + 512)
    assert expected(fleet, tokens=4096, prefix=99) == pytest.approx(2048 + 512 * sent_back, abs=16)
