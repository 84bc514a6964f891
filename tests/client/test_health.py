"""The one verdict on a fleet's health, and the facts that it rests on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._lifecycle import DOZING, DRAINING, LOADING, NEXT, READY, RESTARTING, UNRESPONSIVE
from dpmesh.client._health import HEALTHS, Sight, is_broken, judge
from dpmesh.client._weights import mixed_weights
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._monitoring.losses import REMEMBERED_FOR_S, Losses
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus
from dpmesh.v1.monitor_pb2 import Overview
from tests.support.heartbeats import HOSTILE, crashed, ready


def having(replica, **fields):
    replica.MergeFrom(ReplicaStatus(**fields))
    return replica


def overview_of(*replicas, **fields):
    models = {}
    for replica in replicas:
        model = models.setdefault(replica.info.models[0], ModelStatus(model=replica.info.models[0]))
        model.replicas += 1
        model.ready_replicas += replica.state == READY
        model.dozing_replicas += replica.state == DOZING
    return Overview(models=models.values(), replicas=[{"status": each} for each in replicas], **fields)


WELL = overview_of(ready("a"))
ASLEEP = Overview(models=[{"model": "m", "max_replicas": 2}])
ORDERED = having(ready("b"), state=RESTARTING, restart_ordered=True, last_error="an order")
CASES = [
    (Sight(WELL, reaches_replica=True), "ok", True, "Healthy, with room to spare"),
    (Sight(None, "gone"), "unknown", False, "Unknown: gone"),
    (Sight(WELL, "gone", reaches_replica=True), "stale", True, "Out of date: gone"),
    (Sight(WELL, "gone"), "stale", False, "Out of date: gone"),
    (
        Sight(WELL, "gone", reaches_replica=False),
        "down",
        False,
        "No replica answers this shim. Out of date: gone",
    ),
    (Sight(WELL, reaches_replica=False), "down", False, "No replica answers this shim"),
    (Sight(WELL, draining=True), "draining", False, "This shim is draining"),
    (Sight(ASLEEP, reaches_replica=False), "waiting", True, "No replica is running"),
    (Sight(overview_of(ready("a"), ORDERED)), "waiting", True, "1 replica restarting, as ordered"),
    (Sight(overview_of(ready("a"), lost=[ready("b").info])), "broken", True, "1 replica lost on h"),
    (Sight(overview_of(lost=[ready("b").info])), "down", False, "No replica is ready. 1 replica lost on h"),
]


@pytest.mark.parametrize(("sight", "health", "serves", "summary"), CASES, ids=[case[3] for case in CASES])
def test_the_verdict(sight, health, serves, summary):
    verdict = judge(sight)
    assert (verdict.health, verdict.serves, verdict.summary) == (health, serves, summary)


def test_a_scheduler_that_has_just_started_accuses_nobody():
    overview = overview_of(having(ready("a"), state=UNRESPONSIVE), settling=True)
    assert [problem.reason for problem in judge(Sight(overview)).problems] == ["scheduler_settling"]


def test_one_models_trouble_is_not_anothers():
    verdict = judge(Sight(overview_of(ready("a"), crashed("b", "boom", model="n"))))
    assert (verdict.health, verdict.of("m").health, verdict.of("n").health) == ("down", "ok", "down")


@given(
    st.lists(
        st.tuples(st.sampled_from(["m", HOSTILE]), st.sampled_from(list(NEXT)), st.booleans()), max_size=5
    ),
    st.sampled_from(["", "gone"]),
    st.booleans(),
    st.none() | st.booleans(),
)
def test_ok_is_said_only_of_a_fleet_that_is_seen_to_be_well(fleet, unheard, draining, reaches):
    replicas = [
        having(ready(f"r{n}", model=model), state=state, restart_ordered=ordered)
        for n, (model, state, ordered) in enumerate(fleet)
    ]
    verdict = judge(Sight(overview_of(*replicas), unheard, draining, reaches))
    ranks = [HEALTHS.index(problem.health) for problem in verdict.problems]
    assert ranks == sorted(ranks)
    assert verdict.summary.isprintable()
    can_wake = any(state == DOZING for _, state, _ in fleet)
    assert not (verdict.serves and (draining or (reaches is False and not can_wake)))
    if verdict.health == "ok":
        assert verdict.serves
        assert not unheard
        assert not any(map(is_broken, replicas))


def weighing(name, weights, source, engine="vllm"):
    return having(ready(name), info={"weights": weights, "source": source, "engine": engine})


def test_different_weights_under_one_name_are_named_except_in_a_rollout():
    replicas = weighing("a", 1, "org/old"), weighing("b", 2, "org/new"), weighing("c", 2, "/copy/new")
    (words,) = mixed_weights(overview_of(*replicas)).values()
    assert words == "model 'm' is served by different weights: org/new on b and 1 more, org/old on a"
    assert judge(Sight(overview_of(*replicas))).health == "mixed"
    assert judge(Sight(overview_of(*replicas, rolling_out=["m"]))).health == "ok"
    assert not mixed_weights(overview_of(replicas[0], weighing("loading", 0, "org/new")))
    assert mixed_weights(overview_of(replicas[0], weighing("edited", 3, "org/old")))


@pytest.mark.parametrize(
    ("source", "mixed"),
    [
        ("org/Big", False),
        ("/data/big/", False),
        ("/hub/models--org--Big/snapshots/0a1b", False),
        ("org/Small", True),
    ],
)
def test_an_attached_server_is_compared_by_the_name_of_its_weights(source, mixed):
    replicas = weighing("a", 9, source, "attached"), weighing("b", 1, "org/Big")
    assert bool(mixed_weights(overview_of(*replicas))) == mixed


class Watched:
    def __init__(self, *names):
        self.losses, self.endpoints = Losses(), {}
        self.join(*names)

    def join(self, *names, now=0):
        for name in names:
            self.endpoints[name] = Endpoint(ready(name).info)
            self.endpoints[name].state = READY
        self.losses.look([ready(name) for name in self.endpoints], self.endpoints, now)
        return [info.id for info in self.losses.lost]

    def leave(self, name, last_word=READY):
        self.endpoints.pop(name).state = last_word
        return self.join()


@pytest.mark.parametrize(("last_word", "lost"), [(READY, 1), (RESTARTING, 1), (DRAINING, 0), (LOADING, 0)])
def test_a_replica_is_lost_unless_its_last_heartbeat_excuses_it(last_word, lost):
    assert len(Watched("a", "b").leave("a", last_word)) == lost


def test_a_loss_ends_with_a_return_a_replacement_or_time():
    fleet = Watched("a", "b", "c")
    assert [fleet.leave(name) for name in "abc"][-1] == ["a", "b", "c"]
    assert fleet.join("b") == ["a", "c"]
    assert fleet.join("new") == ["c"]
    assert fleet.join(now=REMEMBERED_FOR_S) == []
