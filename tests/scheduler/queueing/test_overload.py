"""With a stated TTFT, an overloaded model refuses at arrival what it would serve late."""

import random

import pytest

from dpmesh._simulator.replay import Scenario
from dpmesh._slo import Slo, Verdict
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.error_pb2 import QUEUE_FULL
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH
from tests.scheduler.fleet import Fleet
from tests.scheduler.scene import Scene


def flooded(stated=None, *, known=True):
    """One busy slot, and requests that would each hold it for half a second."""
    fleet = Fleet()
    fleet.core.datastore.set_slos({"m": {"ttft_s": 1} if stated is None else stated})
    fleet.join("a", slots=1)
    if known:
        fleet.complete("a", tokens=10, output_tokens=100, priority=PRIORITY_BATCH)
    fleet.answers.clear()
    fleet.beat("a", running=1)
    return fleet, [fleet.ask(max_tokens=100) for _ in range(20)]


def test_a_burst_is_queued_until_it_is_too_long_and_the_rest_is_refused_with_the_reason():
    fleet, flood = flooded()
    assert [each in fleet.answers for each in flood] == [False] * 5 + [True] * 15
    error = fleet.refusal(flood[-1])
    assert (error.reason, "TTFT limit is 1 s" in error.message) == (QUEUE_FULL, True)
    assert fleet.core.outcomes.verdicts == {("m", Verdict.REFUSED): 15}


@pytest.mark.parametrize("stated", [{}, {"tpot_s": 0.05}])
def test_without_a_stated_ttft_every_request_waits(stated):
    assert not flooded(stated)[0].answers


@pytest.mark.parametrize(
    "terms",
    [
        {"priority": PRIORITY_BATCH},
        {"waited_s": 0.1},
        {"tenant": "other"},
        {"order": -1},
        {"later_slice": True},
    ],
    ids=str,
)
def test_batch_rows_retries_and_those_that_would_pass_the_flood_are_not_refused(terms):
    fleet, _ = flooded()
    assert fleet.where(fleet.ask(max_tokens=10, **terms)) is None


def test_nothing_is_refused_on_a_mere_guess_at_the_outputs():
    assert not flooded(known=False)[0].answers


def test_waiting_batch_rows_get_no_interactive_request_refused():
    fleet, _ = flooded()
    for each in list(fleet.core._waiting):
        fleet.release(each)
    fleet.ask(priority=PRIORITY_BATCH)
    fleet.wait(8)
    assert fleet.where(fleet.ask()) is None


@pytest.mark.parametrize(
    ("waited_s", "terms", "misses"),
    [(0.5, {}, 0), (2, {}, 1), (0.5, {"timeout_s": 0.501}, 1), (2, {"priority": PRIORITY_BATCH}, 0)],
)
def test_a_caller_who_leaves_the_queue_is_a_miss_only_if_it_was_out_of_time(waited_s, terms, misses):
    fleet = Fleet()
    fleet.join("a", slots=1, running=1)
    request = fleet.ask(**terms)
    fleet.now += waited_s
    fleet.release(request)
    assert fleet.core.outcomes.verdicts["m", Verdict.REFUSED] == misses


def test_requests_wait_for_a_model_that_has_no_ready_replica():
    fleet = Fleet()
    fleet.core.datastore.set_slos({"m": {"ttft_s": 1}})
    fleet.join("a", state="REPLICA_STATE_LOADING")
    for _ in range(50):
        fleet.ask()
        fleet.wait(0.1)
    assert not fleet.answers


def test_a_short_queue_that_does_not_move_takes_no_more():
    fleet = Fleet()
    fleet.core.datastore.set_slos({"m": {"ttft_s": 1}})
    fleet.join("a", slots=64, running=64)
    first = fleet.ask(max_tokens=1)
    fleet.wait(4)
    assert (fleet.refusal(fleet.ask(max_tokens=1)).reason, fleet.where(first)) == (QUEUE_FULL, None)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_overload_costs_no_goodput_keeps_the_tail_bounded_and_ends(seed):
    def offer(rate_rps, seconds):
        jobs, until = [], scene.clock.now + seconds
        while scene.clock.now < until:
            jobs.append(scene.send(rng.randint(1000, 9000), rng.randint(10, 60)))
            scene.run(rng.expovariate(rate_rps))
        return jobs

    rng, scene, setup = random.Random(seed), Scene(Hardware()), Scenario([Hardware()], slo=Slo())
    scene.core.datastore.set_slos({"model": {"ttft_s": 1, "tpot_s": 0.05}})
    calm, storm, after = offer(5, 20), offer(20, 30), offer(5, 20)
    scene.run()
    assert not any(job.refused for job in calm + after[25:])
    assert sum(map(setup.met, storm)) / 30 > sum(map(setup.met, calm)) / 20
    assert all(job.refused_at - job.arrived_at < 0.01 or setup.within_bound(job) for job in storm)


@pytest.mark.parametrize("rate_rps", [18.5, 50], ids=["just too much", "three times too much"])
@pytest.mark.slow
def test_answers_of_one_length_keep_their_tpot_in_overload(rate_rps):
    scene, setup, jobs = Scene(Hardware()), Scenario([Hardware()]), []
    scene.core.datastore.set_slos({"model": {"ttft_s": 1, "tpot_s": 0.05}})
    while scene.clock.now < 70:
        jobs.append(scene.send(2000, 100))
        scene.run(1 / rate_rps)
    scene.run()
    most_rps = 16.9  # at which the mean step is the TPOT
    assert sum(setup.met(job) for job in jobs if job.arrived_at > 40) / 30 > 0.7 * most_rps
