"""A request starts only where there is room for it, and may wait for a better replica to have some."""

import pytest

from dpmesh.v1.fleet_pb2 import REPLICA_STATE_LOADING
from tests.scheduler.fleet import Fleet


@pytest.mark.parametrize(("running", "chosen"), [(1, "a"), (100, None)])
def test_kv_room_is_kept_for_the_next_tokens_of_running_requests(running, chosen):
    fleet = Fleet()
    fleet.join("a", running=running, free_blocks=220)
    assert fleet.where(fleet.ask(tokens=1000)) == chosen


def test_a_burst_is_not_promised_the_same_kv_room_twice():
    fleet = Fleet()
    fleet.join("a", running=1, free_blocks=300)
    assert [fleet.where(fleet.ask(tokens=3000)) for _ in range(2)] == ["a", None]


def test_a_prefix_that_a_running_request_holds_needs_no_more_kv_room():
    fleet = Fleet()
    fleet.join("a")
    fleet.streams("a", 1, tokens=8192, prefix=1)
    fleet.beat("a", running=1, free_blocks=100)
    assert [fleet.where(fleet.ask(tokens=8500, prefix=prefix)) for prefix in (1, 2)] == ["a", None]


@pytest.mark.parametrize(("blocks", "free_blocks"), [(2000, 1200), (10_000, 3000)])
def test_an_estimate_that_may_be_far_too_high_does_not_wait_for_an_empty_replica(blocks, free_blocks):
    fleet = Fleet()
    fleet.join("a", blocks=blocks, running=1, free_blocks=free_blocks)
    assert fleet.where(fleet.ask(tokens=10**6)) == "a"


@pytest.mark.parametrize(("others", "chosen"), [(0, None), (400, "a")])
def test_a_replica_is_given_enough_prefill_to_last_until_its_next_heartbeat(others, chosen):
    fleet = Fleet()
    for name in range(others):
        fleet.join(str(name), models=["other"])
    fleet.join("a")
    fleet.show_speed("a")
    fleet.wait(0)
    fleet.beat("a", running=1, queued_tokens=2 * 8192)
    assert fleet.where(fleet.ask()) == chosen


def test_a_tokenizer_call_that_waited_for_a_replica_needs_no_room_on_it():
    fleet = Fleet()
    fleet.join("a", state=REPLICA_STATE_LOADING)
    call = fleet.ask(tokens=0, sequences=0)
    fleet.beat("a", running=1, queued_tokens=3 * 8192)
    assert fleet.where(call) == "a"


@pytest.mark.parametrize(("lack", "chosen"), [({"slots": 64}, "b"), ({"free_blocks": 100}, None)])
def test_a_request_may_wait_briefly_for_kv_room_but_not_for_a_slot_while_another_has_one(lack, chosen):
    fleet = Fleet()
    fleet.join("a", blocks=1000, running=64, **lack)
    fleet.join("b", running=1, queued_tokens=8000)
    assert fleet.where(fleet.ask()) == chosen


def with_a_full_home(tokens, **other):
    """Replica "a" has the prompt whose prefix is 1, and will have a slot soon."""
    fleet = Fleet()
    fleet.join("a", slots=64)
    fleet.serve(fleet.ask(tokens=tokens, prefix=1), tokens)
    fleet.beat("a", running=64)
    fleet.join("b", **other)
    return fleet


def test_seven_requests_may_wait_for_the_replica_with_their_prefix_and_the_next_goes_elsewhere():
    fleet = with_a_full_home(8192, running=1)
    requests = [fleet.ask(tokens=8192, prefix=1) for _ in range(8)]
    assert list(map(fleet.where, requests)) == [None] * 7 + ["b"]
    fleet.beat("a", running=63)
    assert fleet.where(requests[0]) == "a"


@pytest.mark.parametrize(("tokens", "chosen"), [(512, "b"), (8192, None)])
def test_a_conversation_goes_to_an_idle_replica_only_if_that_is_sooner(tokens, chosen):
    fleet = with_a_full_home(tokens)
    assert fleet.where(fleet.ask(tokens=tokens, prefix=1)) == chosen


def test_a_conversation_waits_for_its_replica_no_longer_than_an_idle_one_would_take():
    fleet = with_a_full_home(8192)
    request = fleet.ask(tokens=8192, prefix=1)
    fleet.wait(0.5)
    assert fleet.where(request) == "b"


@pytest.mark.parametrize("policy", ["least-loaded", "round-robin"])
@pytest.mark.parametrize("others", [1, 100])
def test_a_retry_avoids_even_the_best_replica_if_that_one_failed_it(policy, others):
    fleet = Fleet(policy=policy)
    failed = fleet.join("failed")
    for name in range(others):
        fleet.join(str(name), running=20)
    assert fleet.where(fleet.ask(avoid=[failed.incarnation])) not in ("failed", None)


def test_a_stream_returns_to_a_replica_that_failed_it_rather_than_change_weights():
    fleet = Fleet()
    fleet.join("new", about={"weights": 7})
    failed = fleet.join("old", about={"weights": 5}, running=20)
    assert fleet.where(fleet.ask(weights=5, avoid=[failed.incarnation])) == "old"


def test_round_robin_skips_a_full_replica_and_lets_no_small_request_take_a_large_ones_turn():
    fleet = Fleet(policy="round-robin")
    fleet.join("a", slots=1, running=1)
    fleet.join("b", running=1, free_blocks=100)
    assert fleet.where(fleet.ask()) == "b"
    fleet.leave("a")
    large = fleet.ask(tokens=2000)
    fleet.now += 0.5
    small = fleet.ask()
    assert (fleet.where(large), fleet.where(small)) == (None, None)


def with_short_replicas(count, policy="least-loaded"):
    fleet = Fleet(policy=policy)
    for name in range(count):
        fleet.join(f"short{name}", context=512)
    fleet.join("long", running=20)
    return fleet


@pytest.mark.parametrize("policy", ["least-loaded", "round-robin"])
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize(
    "size",
    [{"tokens": 1500, "max_tokens": 8}, {"max_tokens": 600}, {}],
    ids=["long prompt", "long output", "unlimited output"],
)
def test_a_request_never_goes_to_a_replica_whose_context_is_too_short(size, count, policy):
    fleet = with_short_replicas(count, policy)
    assert {fleet.where(fleet.ask(**size)) for _ in range(5)} == {"long"}


def test_a_short_replica_takes_what_fits_it_and_everything_once_it_is_alone():
    fleet = with_short_replicas(1)
    fleet.beat("long", running=256)
    long, *_ = (fleet.ask(tokens=1500) for _ in range(20))
    fleet.wait(0.5)
    short = fleet.ask(tokens=400, max_tokens=100)
    assert (fleet.where(long), fleet.where(short)) == (None, "short0")
    fleet.leave("long")
    assert fleet.where(long) == "short0"  # which refuses it in vLLM's words


@pytest.mark.parametrize(("running", "at_once"), [(1, True), (7, False)])
def test_a_wide_request_waits_for_no_empty_replica_and_holds_up_no_small_one(running, at_once):
    fleet = Fleet()
    for name in "abcd":
        fleet.join(name, slots=8, running=running)
    wide, small = fleet.ask(sequences=8), fleet.ask()
    assert (bool(fleet.where(wide)), bool(fleet.where(small))) == (at_once, True)
    fleet.wait(1)
    assert fleet.where(wide)
