"""The scheduler's core at work on sim engines, in virtual time."""

import json
import random
from itertools import pairwise

import pytest

from dpmesh._simulator.fleet import NEVER, ClockedEngine
from dpmesh._simulator.traffic import Arrival
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_LOADING, ReplicaInfo
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, HeartbeatRequest
from tests.scheduler.scene import Scene, homes
from tests.support.caller import CHAT, COMPLETIONS
from tests.support.demands import demand_of


@pytest.mark.parametrize(("speed", "gap_s"), [(1, 0), (1, 0.05), (1, 1), (0.05, 0), (20, 0)])
def test_sessions_on_one_system_prompt_spread_out_and_return_to_their_replicas(speed, gap_s):
    scene, rng = Scene(*[Hardware(speed=speed)] * 4), random.Random(1)
    sessions, turns = [list(range(64)) for _ in range(64)], []
    for _ in range(4):
        turns.append([])
        for blocks in sessions:
            blocks += [rng.getrandbits(32) for _ in range(3)]
            turns[-1].append(scene.send(128 * len(blocks), rng.randint(10, 30), blocks))
            scene.run(gap_s)
        scene.finish(turns[-1])
    jobs = [job for turn in turns for job in turn]
    assert max(homes(jobs).values()) <= 1.5 * len(jobs) / 4
    returned = [
        before.lease.replica_id == job.lease.replica_id for before, job in zip(jobs, jobs[64:], strict=False)
    ]
    assert sum(returned) >= 0.9 * len(returned)
    later = jobs[64:]
    assert sum(job.lease.cached_tokens for job in later) == pytest.approx(
        sum(job.cached_tokens for job in later), rel=0.02
    )


def test_sessions_that_keep_the_fleet_busy_still_return():
    scene, rng = Scene(*[Hardware()] * 4), random.Random(1)
    sessions = [(list(range(62)), []) for _ in range(64)]
    while any(len(turns) < 3 or not turns[-1].settled for _, turns in sessions):
        for blocks, turns in sessions:
            if len(turns) < 3 and (not turns or turns[-1].settled):
                blocks += [rng.getrandbits(32) for _ in range(8)]
                turns.append(scene.send(128 * len(blocks), 20, blocks))
        scene.run(0.003)
    assert sum(len(homes(turns)) == 1 for _, turns in sessions) >= 0.9 * 64


@pytest.mark.parametrize("door", ["chat", "text", "token ids"])
@pytest.mark.slow
def test_sessions_spread_out_and_return_with_the_hashes_that_each_kind_of_prompt_gets(door):
    def job(texts):
        messages = [{"role": "user", "content": text} for text in texts]
        prompt = "".join(texts) if door == "text" else list("".join(texts)[2::4].encode())
        path, body = (CHAT, {"messages": messages}) if door == "chat" else (COMPLETIONS, {"prompt": prompt})
        demand = demand_of(path, json.dumps(body).encode())
        sizes = [end - start for start, end in pairwise([0, *demand.prefix_ends])]
        parts = list(zip(demand.prefix_hashes, sizes, strict=True))
        return scene.send_request(Arrival(scene.clock.now, demand.prompt_tokens, 20, parts))

    def words(count):
        return "".join(rng.choices([" sea", " sky", " sun", " fog"], k=count))

    scene, rng = Scene(*[Hardware()] * 4), random.Random(5)
    system = words(8000)
    sessions, jobs = [[system] for _ in range(64)], []
    for _ in range(3):
        for texts in sessions:
            texts.append(words(1000))
        jobs += map(job, sessions)
        scene.finish(jobs)
    assert max(homes(jobs).values()) <= 1.5 * len(jobs) / 4
    returned = [
        one.lease.replica_id == two.lease.replica_id for one, two in zip(jobs, jobs[64:], strict=False)
    ]
    assert sum(returned) >= 0.9 * len(returned)


@pytest.mark.parametrize(("prompt_tokens", "output_tokens"), [(300, 100), (300, 1000), (8000, 200)])
@pytest.mark.parametrize("gap_s", [0, 0.002])
@pytest.mark.slow
def test_copies_of_one_prompt_end_about_as_soon_as_if_spread_evenly(prompt_tokens, output_tokens, gap_s):
    def seconds(replicas):
        scene, jobs = Scene(*[Hardware()] * replicas), []
        for _ in range(64 * replicas):
            jobs.append(scene.send(prompt_tokens, output_tokens, range(100)))
            scene.run(gap_s * 4 / replicas)
        scene.run()
        return max(job.ended_at for job in jobs)

    assert seconds(4) <= 1.15 * seconds(1)


def test_a_new_replica_gets_nothing_until_warm_then_its_share_and_never_more_than_its_slots():
    hardware, rng = Hardware(max_num_seqs=16), random.Random(1)
    scene = Scene(*[hardware] * 3)
    jobs = [scene.send(500, rng.randint(100, 200)) for _ in range(48 + 500)]
    loading = HeartbeatRequest(
        sequence=1, state=REPLICA_STATE_LOADING, info=ReplicaInfo(id="3", incarnation=1, models=["model"])
    )
    scene.hear("3", loading)
    scene.run(2)
    queued = [job for job in jobs if not job.lease]
    assert "3" not in homes(job for job in jobs if job.lease)
    scene.join(new := ClockedEngine(scene.clock, hardware, False))
    while not all(job.lease for job in queued):
        scene.run(0.005)
        assert len(new.batcher) <= 16
    assert scene.clock.now < 30
    assert homes(queued)["3"] == pytest.approx(len(queued) / 4, rel=0.15)


def test_a_fast_replica_is_never_idle_while_work_waits_for_a_slow_one():
    scene = Scene(Hardware(max_num_seqs=4, speed=0.1), Hardware(max_num_seqs=4))
    jobs = [scene.send(200, 40 + index % 7) for index in range(80)]
    busy = []
    while not all(job.lease for job in jobs):
        scene.run(0.01)
        busy.append(len(scene.engines[1].batcher))
    assert sum(busy) / len(busy) > 3.7
    assert homes(jobs)["1"] > 65


def test_slower_replicas_get_less_with_no_weights():
    scene, rng = Scene(Hardware(), Hardware(speed=0.4)), random.Random(1)
    jobs = []
    for _ in range(400):
        jobs.append(scene.send(2000, 100))
        scene.run(rng.expovariate(18))
    scene.finish(jobs)
    assert 0.1 < homes(jobs[100:])["1"] / 300 < 0.35


@pytest.mark.parametrize("plans_ahead", [False, True])
@pytest.mark.parametrize("output_tokens", [1, 30])
def test_batch_rows_keep_every_replica_prefilling(output_tokens, plans_ahead):
    scene = Scene(*[Hardware()] * 4, plans_ahead=plans_ahead)
    rows = [
        scene.send(2048, output_tokens, [*range(4), *[row] * 12], priority=PRIORITY_BATCH)
        for row in range(600)
    ]
    scene.finish(rows)
    busy_s = [engine.batcher.load().busy_s for engine in scene.engines]
    assert min(busy_s) > 0.9 * max(row.ended_at for row in rows)


def test_a_long_prefill_stays_away_from_a_batch_of_running_requests():
    scene = Scene(Hardware())
    crowd = [scene.send(4096, 300, range(32)) for _ in range(6)]
    scene.run(0.1)
    (crowded,) = homes(crowd)
    scene.join(ClockedEngine(scene.clock, Hardware(), False))
    scene.run(0.1)
    long = scene.send(60_000, 1, range(469))
    scene.run(0.1)
    assert long.lease.replica_id != crowded


def test_every_request_finishes_after_an_overload_and_the_books_empty():
    scene, rng = Scene(*[Hardware(kv_tokens=100_000)] * 2), random.Random(1)
    jobs = []
    for _ in range(300):
        jobs.append(scene.send(rng.choice([100, 3000, 40_000]), rng.randint(1, 60), range(rng.randint(0, 8))))
        scene.run(0.05)
    scene.run()
    assert all(job.ended_at < NEVER for job in jobs)
    assert not scene.core.queues
    assert not any(
        each.load.leased or each.load.prefilling or each.load.decoding
        for each in scene.core.datastore.endpoints.values()
    )
