"""A long prefill is steered away from running streams, or held back, so that they keep their TPOT."""

import pytest

from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._request import Request
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH
from tests.scheduler.fleet import Fleet
from tests.scheduler.scene import Scene

LONG = 30_000  # tokens: over a second of prefill
BATCH = {"priority": PRIORITY_BATCH}


def without_budget(name="a", **about):
    fleet = Fleet()
    fleet.join(name, **about)
    fleet.spend_error_budget(name)
    return fleet


def rank(group, index, size):
    return {"about": {"rank": {"group": group, "index": index, "size": size}}}


@pytest.mark.parametrize("protected", [True, False])
def test_streams_meet_their_tpot_only_because_a_long_prefill_is_held_back(protected, monkeypatch):
    if not protected:
        monkeypatch.setattr(LatencyPredictor, "harm", lambda *_: 0.0)
    scene = Scene(Hardware())
    scene.finish([scene.send(2000, 20)])  # from which the scheduler learns the speed
    streams = [scene.send(100, 30) for _ in range(60)]
    while any(stream.first_token_at > scene.clock.now for stream in streams):
        scene.run(0.001)
    long = scene.send(40_000, 1)
    scene.run(0.02)
    assert (long.lease is None) == protected
    scene.finish([*streams, long])
    slo = scene.core.datastore.served("model").pool.slo
    assert {(each.ended_at - each.first_token_at) / 29 <= slo.tpot_s for each in streams} == {protected}
    allowed_s = slo.ttft_s + slo.prefill_factor * Hardware().cold_prefill_s(40_000)
    assert long.first_token_at - long.arrived_at <= allowed_s


def test_a_long_prefill_prefers_a_busier_replica_whose_requests_it_cannot_harm():
    fleet = Fleet()
    for name in "ab":
        fleet.join(name)
    fleet.streams("a", 5)
    fleet.streams("b", 10, **BATCH)
    assert fleet.where(fleet.ask(tokens=LONG)) == "b"


@pytest.mark.parametrize(("terms", "chosen"), [({}, None), (BATCH, "a")], ids=["interactive", "batch"])
@pytest.mark.parametrize("begun", [True, False], ids=["decoding", "prefilling"])
def test_only_interactive_requests_are_protected_even_before_their_first_tokens(begun, terms, chosen):
    fleet = without_budget()
    if begun:
        fleet.streams("a", 5, **terms)
    else:
        assert all(fleet.where(fleet.ask(**terms)) for _ in range(5))
    assert fleet.where(fleet.ask(tokens=LONG)) == chosen


def test_a_held_prefill_lets_short_prompts_pass_and_goes_once_the_streams_are_ahead():
    fleet = without_budget()
    fleet.streams("a", 5)
    long, short = fleet.ask(tokens=LONG), fleet.ask(**BATCH)
    assert (fleet.where(long), fleet.where(short)) == (None, "a")
    fleet.now += 0.5
    fleet.beat("a", running=5, steps=100)
    assert fleet.where(long) == "a"


@pytest.mark.parametrize(("max_tokens", "chosen"), [(0, None), (4, "a")])
def test_streams_that_must_end_within_a_few_tokens_need_no_protection(max_tokens, chosen):
    fleet = without_budget()
    fleet.streams("a", 5, max_tokens=max_tokens)
    assert fleet.where(fleet.ask(tokens=15_000)) == chosen


def test_nothing_is_held_for_streams_that_will_miss_their_tpot_anyway():
    fleet = without_budget()
    fleet.streams("a", 5)
    fleet.now += 100
    fleet.beat("a", running=5, steps=1)
    assert fleet.where(fleet.ask(tokens=LONG)) == "a"


@pytest.mark.parametrize(("terms", "chosen"), [({}, "a"), (BATCH, None)], ids=["interactive", "batch"])
def test_only_an_interactive_request_may_spend_error_budget_on_harm(terms, chosen):
    fleet = Fleet()
    fleet.join("a")
    fleet.streams("a", 1)
    assert fleet.where(fleet.ask(tokens=LONG, **terms)) == chosen


def test_a_batch_row_does_not_become_urgent_by_waiting():
    fleet = Fleet()
    fleet.join("a")
    fleet.streams("a", 5)
    assert fleet.where(fleet.ask(tokens=LONG, waited_s=60, **BATCH)) is None


@pytest.mark.parametrize("terms", [{}, BATCH], ids=["interactive", "batch"])
def test_a_remote_chance_of_harm_holds_nothing_back(terms):
    fleet = Fleet()
    fleet.join("a")
    for output_tokens in [2000] * 255 + [30]:
        fleet.complete("a", tokens=10, output_tokens=output_tokens, **BATCH)
    fleet.spend_error_budget("a")
    fleet.streams("a", 1)
    assert fleet.where(fleet.ask(tokens=LONG, **terms)) == "a"


@pytest.mark.parametrize(("waited_s", "chosen"), [(0, None), (1.8, "a")])
def test_a_request_may_do_more_harm_as_its_own_time_runs_out(waited_s, chosen):
    fleet = without_budget()
    fleet.streams("a", 1)
    assert fleet.where(fleet.ask(tokens=20_000, waited_s=waited_s)) == chosen


def test_a_late_request_spares_streams_but_goes_within_the_bound_on_its_ttft():
    fleet = Fleet()
    fleet.join("a")
    fleet.spend_error_budget("a", misses=100)
    streams = fleet.streams("a", 50, order=-1)
    long, asked_at, steps = fleet.ask(tokens=LONG), fleet.now, 0
    for turn in range(1, 600):
        steps += 2000 if turn % 3 else 30  # so a third of the streams are too short to recover from a stall
        streams = fleet.streams("a", 50, replacing=streams, steps=steps, order=-1)
        fleet.wait(0.1)
        if fleet.where(long):
            break
    limit_s = fleet.core.datastore.served("m").ttft_limit_s(Request(prompt_tokens=LONG))
    assert limit_s < fleet.now - asked_at < 4.5 * limit_s


@pytest.mark.parametrize(("stated", "chosen"), [({}, None), ({"tpot_s": 0.2}, "a"), ({"tpot_s": 0.002}, "a")])
def test_streams_are_protected_only_as_far_as_the_stated_tpot_needs(stated, chosen):
    fleet = Fleet()
    fleet.core.datastore.set_slos({"m": stated})
    fleet.join("a")
    fleet.streams("a", 5)
    assert fleet.where(fleet.ask(tokens=LONG)) == chosen


@pytest.mark.parametrize(("queued_tokens", "goes"), [(0, False), (LONG, True)])
def test_a_prefill_does_no_more_harm_beside_one_that_already_stalls_the_group(queued_tokens, goes):
    fleet = without_budget("0", **rank("g", 0, 3))
    fleet.streams("0", 5)
    fleet.join("1", running=1, queued_tokens=queued_tokens, **rank("g", 1, 3))
    fleet.join("2", **rank("g", 2, 3))
    assert bool(fleet.where(fleet.ask(tokens=LONG))) == goes


def test_a_long_prefill_goes_to_the_group_with_fewer_ranks_to_stall():
    fleet = Fleet()
    fleet.core.datastore.set_slos({"m": {"share": 0.5}})  # a budget that lets it go at once
    for group, size in (("a", 9), ("b", 5)):
        for index in range(size):
            fleet.join(f"{group}{index}", **rank(group, index, size))
            fleet.streams(f"{group}{index}", 1)
    assert fleet.where(fleet.ask(tokens=LONG)).startswith("b")
