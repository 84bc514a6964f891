"""In a large pool the scheduler looks at few replicas for each request, and still finds a good one."""

import pytest

from dpmesh.scheduler._routing.candidate import RoutingContext
from dpmesh.scheduler._routing.filters import MAX_CANDIDATES
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_DRAINING
from tests.scheduler.fleet import Fleet

NO_KV_ROOM = {"running": 1, "free_blocks": 0}


@pytest.fixture
def looked_at(monkeypatch):
    """The replicas that have been assessed, which is what a request costs the scheduler."""
    names, assess = [], RoutingContext.assess
    monkeypatch.setattr(RoutingContext, "assess", lambda self, it: names.append(it.id) or assess(self, it))
    return names


def grow(fleet, names, **load):
    for name in names:
        fleet.join(str(name), **load)
    return fleet


def with_a_home(**capacity):
    fleet = Fleet()
    fleet.join("home", **capacity)
    fleet.serve(fleet.ask(tokens=8192, prefix=1), 8192)
    return grow(fleet, range(100), running=1)


def test_in_a_small_pool_the_best_replica_is_always_found():
    fleet = grow(Fleet(), range(MAX_CANDIDATES - 1), running=20)
    fleet.join("best", running=1)
    assert fleet.where(fleet.ask()) == "best"


def test_a_short_prompt_costs_two_looks_and_one_that_finds_no_room_a_bounded_number(looked_at):
    fleet = grow(Fleet(), range(100), running=1, free_blocks=100)
    assert fleet.where(fleet.ask())
    assert len(looked_at) == 2
    assert fleet.where(fleet.ask(tokens=4000)) is None
    assert len(looked_at) <= 2 + MAX_CANDIDATES


def test_a_long_prompt_is_offered_more_replicas():
    fleet = grow(Fleet(), range(6), running=20)
    fleet.join("best", running=1)
    grow(fleet, range(6, 100), running=20)
    assert fleet.where(fleet.ask(tokens=8000)) == "best"


@pytest.mark.parametrize("flaw", ["no room", "too late", "harm"])
def test_the_search_widens_while_the_first_replicas_are_poor(flaw):
    fleet = Fleet()
    for name in map(str, range(10)):
        fleet.join(name)
        if flaw == "harm":
            fleet.streams(name, 5)
    fleet.now += 0.35
    load = {"no room": NO_KV_ROOM, "too late": {"running": 1, "queued_tokens": 8000}, "harm": {"running": 5}}
    for name in map(str, range(10)):
        fleet.beat(name, steps=1, **load[flaw])
    grow(fleet, range(10, 100), running=5)
    request = fleet.ask(waited_s=0.7) if flaw == "too late" else fleet.ask(tokens=7000)
    assert int(fleet.where(request)) >= 10


def test_a_conversation_goes_straight_to_its_replica(looked_at):
    fleet = with_a_home()
    looked_at.clear()
    assert fleet.where(fleet.ask(tokens=8300, prefix=1)) == "home"
    assert looked_at == ["home"]


def test_a_conversation_does_not_go_to_its_replica_once_that_drains():
    fleet = with_a_home()
    fleet.beat("home", state=REPLICA_STATE_DRAINING)
    assert fleet.where(fleet.ask(tokens=8300, prefix=1)) not in ("home", None)


def test_a_conversation_that_waits_for_its_replica_costs_no_search_for_another(looked_at):
    fleet = with_a_home(slots=64)
    fleet.beat("home", running=64)
    request = fleet.ask(tokens=1024, prefix=1)
    assert len(set(looked_at)) < MAX_CANDIDATES / 2
    fleet.beat("50", running=2)
    looked_at.clear()
    fleet.beat("50", running=1)
    assert (fleet.where(request), looked_at) == (None, [])


def test_a_waiting_request_goes_to_the_one_replica_that_gains_room():
    fleet = grow(Fleet(), range(100), **NO_KV_ROOM)
    request = fleet.ask()
    fleet.beat("77", running=1)
    assert fleet.where(request) == "77"


def test_a_held_request_keeps_sight_of_the_replica_that_it_is_held_for():
    fleet = Fleet()
    fleet.join("a")
    fleet.spend_error_budget("a")
    fleet.streams("a", 5)
    grow(fleet, range(100), running=1, free_blocks=0, blocks=50_000)
    long = fleet.ask(tokens=30_000)
    assert fleet.where(long) is None
    fleet.now += 0.5
    fleet.beat("a", running=5, steps=100)
    assert fleet.where(long) == "a"
