"""What the scheduler remembers of the fleet, and the words that the overview puts it in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh.client import _overview
from dpmesh.client._health import Sight
from dpmesh.scheduler._monitoring.activity import MAX_SAMPLES, WINDOW_LOOKS, Activity
from dpmesh.scheduler._monitoring.events import MAX_EVENTS, MAX_NAMED_REPLICAS, QUEUE_LOOKS, EventLog
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import monitor_pb2 as pb
from tests.support.heartbeats import crashed, large, ready
from tests.support.local import FAST
from tests.support.waiting import until


def describe(overview):
    return _overview.describe(Sight(overview))


def texts(events):
    return [event["text"] for event in describe(pb.Overview(events=events.recent))["events"]]


def changed(replica, state=None, **fields):
    replica.MergeFrom(fleet.ReplicaStatus(state=state and f"REPLICA_STATE_{state}", **fields))
    return replica


def watched(name, state=None, **fields):
    return changed(ready(name), state, supervised=True, **fields)


def test_a_replica_that_rejoins_before_its_supervisor_has_not_crashed_again():
    events = EventLog(0)
    events.look([ready("a")], (), 1)
    events.look([watched("a", restarts=1, last_error="long ago")], (), 2)
    assert texts(events) == ["the scheduler started", "a: ready"]


def test_a_cause_that_comes_after_the_exit_is_still_told():
    events = EventLog(0)
    events.look([watched("a", "RESTARTING")], (), 1)
    events.look([watched("a", "RESTARTING", last_error="bang")], (), 2)
    events.look([watched("a", "STARTING", restarts=1, last_error="bang")], (), 3)
    assert texts(events)[1:3] == ["a: restarting", "a: launched again (bang)"]


def test_events_tell_of_a_crash_even_if_the_replica_was_back_before_the_next_look():
    events = EventLog(0)
    events.look([watched("a"), watched("b")], (), 1)
    events.look([watched("a"), watched("b", restarts=1, last_error="boom\nthe log")], (), 2)
    events.look([watched("a", "RESTARTING", last_error="bang")], (), 3)
    events.look([watched("a", restarts=1, last_error="bang")], (), 4)
    assert texts(events) == [
        "the scheduler started",
        "2 replicas of m: ready",
        "b: launched again (boom)",
        "a: restarting (bang)",
        "b: left the mesh",
        "a: launched again",
        "a: ready",
    ]


def test_a_large_fleets_start_does_not_bury_the_one_that_failed():
    events = EventLog(0)
    events.look(large(), (), 1)
    assert texts(events)[1:] == [
        "199 replicas of m: ready",
        "gpu-node-018-9f3c-6: crash loop (CUDA out of memory)",
    ]
    assert len(events.recent[1].replica_ids) == MAX_NAMED_REPLICAS


def test_only_a_queue_that_lasts_is_an_event():
    events = EventLog(0)
    for queued in [["m"], []] * 10 + [["m"]] * QUEUE_LOOKS + [[], ["m"]] * 10:
        events.look([], queued, 1)
    assert texts(events)[1:] == ["requests for m began to wait"]
    for _ in range(10):
        events.look([], [], 2)
    assert texts(events)[2:] == ["requests for m no longer wait"]


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["READY", "LOADING", "FAILED"]))))
def test_replaying_the_events_gives_the_fleet(looks):
    events, replayed = EventLog(0), {}
    for second, states in enumerate(looks):
        events.look([changed(ready(name), state) for name, state in states.items()], (), second)
    for event in events.recent:
        replayed |= dict.fromkeys(event.replica_ids, fleet.ReplicaState.Name(event.state).split("_")[-1])
    assert {name: state for name, state in replayed.items() if state != "UNSPECIFIED"} == [{}, *looks][-1]


def test_the_history_is_bounded():
    events, activity = EventLog(0), Activity(0)
    for second in range(1, 1000):
        events.look([ready(f"r{second}")], (), 10 * second)
        activity.look([ready(f"r{second}")], [], second)
    assert (len(events.recent), len(activity.samples), len(activity._tracks)) == (MAX_EVENTS, MAX_SAMPLES, 1)


def test_rates_ignore_what_a_replica_did_before_it_was_seen_and_survive_its_restart():
    activity, old = Activity(0), 10**9
    for n in range(1, WINDOW_LOOKS + 2):
        replica = ready("a", decoded_tokens=old + 200 * n, prefilled_tokens=20 * n, cached_tokens=60 * n)
        sample = activity.look([replica], [0.1] * 9 + [3.0], 2 * n)
        assert sample.output_tokens_per_s <= 100
    assert (sample.output_tokens_per_s, sample.prefilled_tokens_per_s) == (100, 10)
    assert (sample.first_token_p50_s, sample.first_token_p95_s) == (0.1, 3.0)
    assert activity.of(replica).output_tokens_per_s == 100
    assert activity.of(replica).cache_hit_percent == pytest.approx(75)

    replica = changed(ready("a", decoded_tokens=5), info={"incarnation": 2})
    assert not activity.of(replica).HasField("cache_hit_percent")
    rates = [activity.look([replica], [], 2 * (n + 1 + later)).output_tokens_per_s for later in range(5)]
    assert rates == [80, 60, 40, 20, 0]
    assert not activity.samples[-1].HasField("first_token_p50_s")


@pytest.mark.parametrize(
    ("model", "replicas", "health", "summary"),
    [
        ({}, [], "waiting", "No replica is running"),
        ({"ready_replicas": 1}, [ready("a")], "ok", "Healthy, with room to spare"),
        (
            {"ready_replicas": 1, "full": True, "queued_requests": 12},
            [ready("a")],
            "full",
            "Full, 12 waiting",
        ),
        ({"full": True}, [changed(ready("a"), "LOADING")], "waiting", "No replica is ready"),
        ({"full": True}, [crashed("a", "x")], "down", "No replica is ready. 1 replica broken (crash loop)"),
        (
            {"ready_replicas": 1},
            [ready("a"), changed(ready("b"), "LOADING", last_error="x")],
            "waiting",
            "1 replica starting again after an error",
        ),
        (
            {"ready_replicas": 1, "full": True},
            [ready("a"), changed(ready("b"), "PENDING", waiting_for="a free GPU")],
            "full",
            "Full. 1 replica pending: a free GPU",
        ),
    ],
)
def test_the_summary_leads_with_the_worst(model, replicas, health, summary):
    models = [fleet.ModelStatus(model="m", replicas=len(replicas), **model)]
    view = describe(pb.Overview(models=models, replicas=[{"status": replica} for replica in replicas]))
    assert (view["health"], view["summary"]) == (health, summary)


def test_a_newer_schedulers_states_and_events_are_shown_by_number():
    replica = ready("a")
    replica.state = 99
    view = describe(pb.Overview(replicas=[{"status": replica}], events=[{"kind": 98}]))
    assert (view["replicas"][0]["state"], view["events"][0]["text"]) == ("99", "event 98")


async def test_the_overview_follows_real_requests(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.monitor.LOOK_INTERVAL_S", 0.02)
    caller = await mesh.start(*FAST)

    async def all_measured():
        await caller.text("Once upon a time " * 50, max_tokens=8)
        overview = await caller.client.overview()
        return overview.replicas[0].cache_hit_percent > 0 and any(
            sample.output_tokens_per_s and sample.requests_per_s and sample.first_token_p50_s
            for sample in overview.samples
        )

    await until(all_measured)
    assert "r0: ready" in [event["text"] for event in describe(await caller.client.overview())["events"]]
