"""The scheduler's core counts each lease once, and refuses what nothing can serve."""

from collections import Counter

import pytest

from dpmesh.scheduler._core import LEASE_LIFETIME_S
from dpmesh.scheduler._fleet.datastore import REPORT_LIFETIME_S, SILENCE_LIMIT_S
from dpmesh.scheduler._monitoring.status import model_statuses, replica_statuses
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import fleet_pb2 as pb
from dpmesh.v1.operations_pb2 import SupervisorReport
from tests.scheduler.fleet import Fleet


@pytest.mark.parametrize("burden", [{"queued_tokens": 4000}, {"free_blocks": 2000}, {"running": 200}])
def test_each_load_signal_steers_requests_away(burden):
    for busy, free in ("ab", "ba"):
        fleet = Fleet()
        for name in "ab":
            fleet.join(name, running=1)
        fleet.beat(busy, **{"running": 1, **burden})
        assert [fleet.where(fleet.ask()) for _ in range(3)] == [free] * 3


@pytest.mark.parametrize("burden", [{"queued_tokens": 2 * 8192}, {"free_blocks": 5}, {"running": 256}])
def test_a_request_waits_centrally_until_a_replica_has_room(burden):
    fleet = Fleet()
    for name in "ab":
        fleet.join(name, **{"running": 1, **burden})
    request = fleet.ask(tokens=1000)
    assert fleet.where(request) is None
    fleet.beat("b")
    assert fleet.where(request) == "b"


def test_round_robin_takes_replicas_in_turn_whatever_their_load():
    fleet = Fleet(policy="round-robin")
    fleet.join("a", running=200)
    fleet.join("b")
    assert [fleet.where(fleet.ask()) for _ in range(4)] == list("abab")


def test_a_burst_between_heartbeats_is_spread_evenly_despite_a_stale_idle_one():
    fleet = Fleet()
    for name in "abcd":
        fleet.join(name)
    requests = []
    for index in range(400):
        fleet.now += 0.0005
        requests.append(fleet.ask(tokens=50))
        if index == 100:
            mine = [request for request in requests if fleet.where(request) == "a"]
            fleet.beat("a", sequence=1001, ack=mine, running=len(mine), queued_tokens=50 * len(mine))
        if index == 200:
            fleet.beat("a", sequence=1000)  # older than the one above
            fleet.beat("b")  # new, but taken before any lease arrived
    shares = Counter(map(fleet.where, requests))
    assert shares.keys() == set("abcd")
    assert all(90 <= share <= 110 for share in shares.values()), shares


def test_a_lease_long_after_the_last_heartbeat_still_counts_as_a_wait_for_the_next():
    fleet = Fleet()
    fleet.join("a", running=1)
    fleet.now += 0.5
    fleet.ask(tokens=4000, request_id="first")
    fleet.ask(request_id="second")
    first, second = (
        fleet.core.log.explain(name, fleet.now).attempts[0].candidates[0] for name in ("first", "second")
    )
    assert first.wait_s == 0
    assert second.wait_s == pytest.approx(first.prefill_s, rel=0.05)


def test_an_acknowledgement_replaces_the_estimate_with_the_true_size():
    fleet = Fleet()
    fleet.join("a")
    request = fleet.ask(tokens=500, sequences=4)
    assert (fleet.load("a").queued_tokens, fleet.load("a").seq_headroom) == (500, 252)
    fleet.beat("a", ack=[request], waiting=4, queued_tokens=320)
    assert (fleet.load("a").queued_tokens, fleet.load("a").seq_headroom) == (320, 252)


def test_an_unused_lease_expires_and_frees_its_room():
    fleet = Fleet()
    fleet.join("a", slots=1)
    fleet.ask()
    second = fleet.ask()
    fleet.wait(LEASE_LIFETIME_S - 1)
    fleet.beat("a")
    assert fleet.where(second) is None
    fleet.wait(1)
    assert fleet.where(second) == "a"


def test_a_restarted_replica_does_not_inherit_leases():
    fleet = Fleet()
    before = fleet.join("a")
    request = fleet.ask()
    after = fleet.join("a")
    fleet.release(request)
    assert fleet.answers[request].lease.incarnation == before.incarnation != after.incarnation
    assert (fleet.load("a").waiting, fleet.load("a").seq_headroom) == (0, 256)


def test_in_a_large_fleet_the_one_free_replica_is_found_and_a_departed_one_is_not():
    fleet = Fleet()
    for name in range(100):
        fleet.join(str(name), slots=1, running=1)
    fleet.beat("77")
    first, second = fleet.ask(), fleet.ask()
    fleet.leave("77")
    fleet.release(first)
    assert (fleet.where(first), fleet.where(second)) == ("77", None)


def test_the_queue_is_bounded_for_each_model():
    fleet = Fleet(max_queue=2)
    fleet.join("a", models=["x"], slots=1, running=1)
    fleet.join("b", models=["y"])
    first, second, third = (fleet.ask("x") for _ in range(3))
    assert (fleet.where(first), fleet.where(second)) == (None, None)
    assert fleet.refusal(third).reason == reasons.QUEUE_FULL
    assert fleet.where(fleet.ask("y")) == "b"


def test_a_retry_keeps_its_place_and_avoids_the_replica_that_failed_it():
    fleet = Fleet()
    failed = fleet.join("a", slots=1, running=1)
    fleet.join("b", slots=1, running=1)
    fleet.now = 5
    newer, retry = fleet.ask(), fleet.ask(waited_s=2, avoid=[failed.incarnation])
    fleet.beat("b")
    assert (fleet.where(retry), fleet.where(newer)) == ("b", None)


def test_an_oversized_request_and_a_tokenizer_call_are_not_stuck():
    fleet = Fleet()
    fleet.join("a", slots=4)
    assert fleet.where(fleet.ask(tokens=10**9, sequences=100)) == "a"
    assert fleet.where(fleet.ask()) is None
    assert fleet.where(fleet.ask(tokens=0, sequences=0)) == "a"


def test_unknown_down_and_unnamed_models_are_told_apart():
    fleet = Fleet()
    assert fleet.refusal(fleet.ask()).reason == reasons.NO_REPLICA
    fleet.join("a", models=["m", "alias"])
    assert fleet.where(fleet.ask("")) == fleet.where(fleet.ask("alias")) == "a"
    unknown = fleet.refusal(fleet.ask("mm"))
    assert (unknown.reason, "'mm'" in unknown.message, "'m'" in unknown.message) == (
        reasons.MODEL_NOT_FOUND,
        True,
        True,
    )
    fleet.join("b", models=["other"])
    assert fleet.refusal(fleet.ask("")).reason == reasons.INVALID_REQUEST
    fleet.beat("a", state=pb.REPLICA_STATE_DRAINING)
    fleet.leave("a")
    assert fleet.refusal(fleet.ask("m")).reason == reasons.NO_REPLICA


def test_requests_wait_for_a_replica_on_its_way_and_fail_when_it_is_given_up():
    def report(state):
        replica = pb.ReplicaStatus(info=pb.ReplicaInfo(id="a", models=["m"]), state=state)
        fleet.note(fleet.core.supervisor_report(SupervisorReport(replicas=[replica]), fleet.now))

    fleet = Fleet()
    report(pb.REPLICA_STATE_RESTARTING)
    request = fleet.ask()
    assert fleet.where(request) is None
    report(pb.REPLICA_STATE_FAILED)
    assert fleet.refusal(request).reason == reasons.NO_REPLICA
    fleet.wait(REPORT_LIFETIME_S + 1)
    assert replica_statuses(fleet.core.datastore) == []


def test_a_silent_replica_gets_nothing_until_it_is_heard_again():
    fleet = Fleet()
    fleet.join("a")
    fleet.wait(SILENCE_LIMIT_S + 1)
    request = fleet.ask()
    assert fleet.where(request) is None
    fleet.beat("a")
    assert fleet.where(request) == "a"


def test_status_names_the_limiting_resource_and_says_when_it_is_full():
    fleet = Fleet()
    fleet.join("a", slots=4, running=1, free_blocks=2000)
    fleet.join("b", slots=4, running=2, free_blocks=4000, queued_tokens=100)
    (status,) = model_statuses(fleet.core.datastore, fleet.core.queues)
    assert (status.utilization, status.limiting_resource, status.full) == (70, pb.RESOURCE_KV_CACHE, False)
    for name in "ab":
        fleet.beat(name, running=4, queued_tokens=100)
    fleet.ask(tokens=50)
    (status,) = model_statuses(fleet.core.datastore, fleet.core.queues)
    assert (status.utilization, status.limiting_resource, status.full) == (100, pb.RESOURCE_SEQUENCES, True)
    assert (status.queued_requests, status.queued_tokens) == (1, 250)
