"""A model has one pool, whatever names its replicas answer to."""

from collections import Counter

from dpmesh._lifecycle import LOADING
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND
from tests.scheduler.fleet import Fleet


def test_aliases_share_the_error_budget_and_keep_their_own_output_lengths():
    fleet = Fleet()
    fleet.join("a", models=("m", "alias"))
    own, alias = map(fleet.core.datastore.served, ("m", "alias"))
    before, lengths = own.pool.budget.left, list(own.history.outputs(10))
    slow = fleet.ask("alias")
    fleet.beat("a", ack=[slow], first=[(slow, 10, 0)], running=1)
    fleet.now += 5
    fleet.beat("a", ended=[slow])
    assert own.pool.budget.left < before
    assert own.history.outputs(10) == lengths != alias.history.outputs(10)


def test_in_a_large_pool_a_name_reaches_all_the_replicas_that_have_it_and_no_others():
    fleet = Fleet()
    for number in range(60):
        fleet.join(f"r{number}", models=("m", "some")[: 1 + number % 2], slots=1)
    places = [fleet.where(fleet.ask("some")) for _ in range(31)]
    assert Counter(places) == Counter([None, *(f"r{number}" for number in range(1, 60, 2))])


def test_an_alias_that_two_models_share_uses_both_and_outlasts_either():
    fleet = Fleet()
    for number in range(40):
        fleet.join(f"r{number}", models=(f"m{number // 20}", "alias"), slots=2)
    assert len({fleet.where(fleet.ask("alias")) for _ in range(80)} - {None}) == 40
    for number in range(20):
        fleet.leave(f"r{number}")
    assert fleet.core.datastore.served("alias").pool is fleet.core.datastore.pools["m1"]


def test_a_replica_that_learns_its_models_name_as_it_loads_moves_to_that_pool():
    fleet = Fleet()
    info = fleet.join("a", models=("/weights",), state=LOADING)
    info.models[:] = ["m", "/weights"]
    fleet.beat("a", info=info)
    assert list(fleet.core.datastore.pools) == ["m"]
    assert [fleet.where(fleet.ask(name)) for name in ("m", "/weights", "")] == ["a"] * 3
    assert fleet.refusal(fleet.ask("other")).reason == MODEL_NOT_FOUND
