"""What ties a request to replicas besides its prefix: weights, adapters, and ranks that step together."""

import pytest

from dpmesh.scheduler._request import Request
from dpmesh.v1.error_pb2 import NO_REPLICA
from tests.scheduler.fleet import Fleet


@pytest.mark.parametrize("replicas", [3, 100])
def test_a_stream_continues_only_on_its_own_weights(replicas):
    fleet = Fleet()
    for name in range(replicas):
        fleet.join(str(name), about={"weights": 7})
    fleet.join("old", about={"weights": 5}, running=100)
    assert fleet.where(fleet.ask(weights=5)) == "old"
    fleet.leave("old")
    assert fleet.refusal(fleet.ask(weights=5)).reason == NO_REPLICA


@pytest.mark.parametrize("replicas", [3, 100])
def test_streams_that_wait_for_their_weights_hold_up_no_others_and_fail_when_those_are_gone(replicas):
    fleet = Fleet()
    for name in range(replicas):
        fleet.join(str(name), about={"weights": 7}, running=256)
    fleet.join("old", about={"weights": 5}, running=256)
    streams = [fleet.ask(weights=5, waited_s=9) for _ in range(20)]
    fresh = fleet.ask()
    fleet.beat("0", running=255)
    assert fleet.where(fresh) == "0"
    assert not any(map(fleet.where, streams))
    fleet.leave("old")
    assert {fleet.refusal(stream).reason for stream in streams} == {NO_REPLICA}


def with_adapters(replicas):
    fleet = Fleet()
    for name in range(replicas):
        fleet.join(str(name), models=["m", "x", "y", "z"], about={"adapters": "xyz"}, max_loras=1)
    return fleet


@pytest.mark.parametrize("replicas", [3, 100])
def test_an_adapters_requests_go_where_it_is_loaded(replicas):
    fleet = with_adapters(replicas)
    places = {name: {fleet.where(fleet.ask(name)) for _ in range(6)} for name in "xy"}
    assert len(places["x"]) == len(places["y"]) == 1
    assert places["x"] != places["y"]


def test_an_idle_replica_keeps_its_adapters_requests():
    fleet, places = with_adapters(3), set()
    for _ in range(6):
        fleet.serve(request := fleet.ask("x"), 10)
        places.add(fleet.where(request))
    assert len(places) == 1


def test_a_new_adapter_costs_its_model_nothing_that_was_learned():
    fleet = Fleet()
    info = fleet.join("a")
    fleet.serve(fleet.ask(tokens=1000), 2000)
    info.models.append("x")
    fleet.beat("a", info=info)
    assert fleet.core.datastore.served("m").history.token_scale(Request()) > 1.5
    assert fleet.where(fleet.ask("x")) == "a"


def test_an_adapter_spreads_when_its_replica_is_loaded():
    fleet = with_adapters(2)
    assert len({fleet.where(fleet.ask("x", tokens=4000)) for _ in range(5)}) == 2


def test_a_third_adapter_waits_centrally_for_a_slot_and_holds_up_no_other_request():
    fleet = with_adapters(2)
    x, y, z, base = map(fleet.ask, "xyzm")
    assert fleet.where(z) is None
    assert fleet.where(base)
    fleet.release(base)
    fleet.serve(y, 10)
    assert fleet.where(z) == fleet.where(y) != fleet.where(x)


def test_a_long_prefill_avoids_an_empty_rank_whose_group_is_decoding():
    fleet = Fleet()
    for group in "ab":
        fleet.join(f"{group}0", about={"rank": {"group": group, "index": 0, "size": 2}})
        if group == "a":
            running = [fleet.ask() for _ in range(40)]
            fleet.beat("a0", ack=running, first=[(each, 10, 0) for each in running], running=40)
        fleet.join(f"{group}1", about={"rank": {"group": group, "index": 1, "size": 2}})
    assert fleet.where(fleet.ask(tokens=30_000)) in ("b0", "b1")
