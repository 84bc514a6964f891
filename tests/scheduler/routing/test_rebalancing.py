"""The scheduler moves running requests when that pays, and judges each request once however it moves."""

import random
from dataclasses import replace

import pytest

from dpmesh._simulator.replay import Scenario, replay
from dpmesh._simulator.traffic import Arrival, Traffic
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.error_pb2 import NO_REPLICA
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_DRAINING
from dpmesh.v1.lease_pb2 import MOVE_REASON_DRAIN, MOVE_REASON_KV_CACHE, Move
from tests.scheduler.fleet import Fleet
from tests.scheduler.scene import Scene


def reasoning(seed, requests=400):
    rng, at_s, arrivals = random.Random(seed), 0.0, []
    for _ in range(requests):
        arrivals.append(Arrival(at_s, 200, min(20_000, round(2000 * rng.lognormvariate(0, 0.7)))))
        at_s += rng.expovariate(1)
    return Traffic(arrivals)


@pytest.mark.slow
@pytest.mark.parametrize("rate_rps", [3.2, 3.5])  # at 3.7 the whole fleet runs out, and no move can help
def test_it_halves_the_longest_stalls_when_outputs_fill_the_cache(rate_rps):
    scenario = Scenario([Hardware(kv_tokens=50_000)] * 4)
    on, off = (replay(reasoning(1), replace(scenario, rebalance=flag), rate_rps) for flag in (True, False))
    assert off.stall_p99_s > max(1, 2 * on.stall_p99_s)
    assert (on.within_target >= off.within_target, off.moves) == (True, 0)
    assert 0 < on.moves < on.requests


def test_short_answers_are_never_moved_between_unequal_replicas():
    scene, rng, jobs = Scene(Hardware(), Hardware(speed=0.3)), random.Random(1), []
    for _ in range(300):
        jobs.append(scene.send(2000, 100))
        scene.run(rng.expovariate(18))
    scene.finish(jobs)
    assert not any(job.moves for job in jobs)


def test_a_request_that_moves_is_judged_once_and_by_its_whole_life():
    fleet = Fleet()
    fleet.join("a")
    fleet.join("b")
    (first,) = fleet.streams("a", 1)
    fleet.now += 30  # far too long for its 100 tokens
    move = Move(reason=MOVE_REASON_DRAIN, lease_id=first, replica_id="a")
    second = fleet.ask(tokens=100, output_tokens=90, move=move)
    fleet.beat("a", ended=[first], outputs=[90], steps=90)
    fleet.beat("b", ack=[second], first=[(second, 100, 0)], ended=[second], outputs=[10])
    assert fleet.core.outcomes.verdicts == {("m", "missed_tpot"): 1}
    assert fleet.core.datastore.served("m").history.mean_output(10) == 100


def test_a_move_that_waits_is_refused_when_only_an_unfit_replica_is_left():
    fleet = Fleet()
    for name, context in {"a": 32_768, "full": 32_768, "short": 1000}.items():
        fleet.join(name, context=context, slots=1, running=int(name == "full"))
    fleet.beat("a", state=REPLICA_STATE_DRAINING, running=1)
    move = fleet.ask(move=Move(reason=MOVE_REASON_DRAIN, replica_id="a"))
    assert fleet.where(move) is None
    fleet.leave("full")
    assert (fleet.refusal(move).reason, fleet.core.outcomes.verdicts) == (NO_REPLICA, {})


def test_a_client_cannot_jump_the_queue_by_calling_its_request_a_rebalancing():
    fleet = Fleet()
    fleet.join("a")
    fleet.join("b")
    (running,) = fleet.streams("a", 1)
    move = fleet.ask(move=Move(reason=MOVE_REASON_KV_CACHE, lease_id=running, replica_id="a"))
    assert fleet.refusal(move).reason == NO_REPLICA
