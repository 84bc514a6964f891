"""Each term of the score decides between two replicas, of which "a" would win without that term."""

import pytest

from tests.scheduler.fleet import Fleet


def with_a_conversation(tokens, **capacity):
    """Replica "a" has the first `tokens` of the prompts whose prefix is 1."""
    fleet = Fleet()
    fleet.join("a", **capacity)
    fleet.serve(fleet.ask(tokens=tokens, prefix=1), tokens)
    return fleet


def test_a_request_avoids_waiting_behind_a_prefill():
    fleet = Fleet()
    fleet.join("a", running=1, queued_tokens=4000)
    fleet.join("b", running=1)
    assert fleet.where(fleet.ask()) == "b"


def test_a_request_goes_to_a_busier_replica_rather_than_wait_long_for_room():
    fleet = Fleet()
    fleet.join("a", blocks=100, running=1, free_blocks=0)
    fleet.join("b", running=20)
    assert fleet.where(fleet.ask()) == "b"


def test_prompts_go_to_the_idle_replica_that_prefills_faster():
    fleet = Fleet()
    for name, token_s in (("a", 100e-6), ("b", 25e-6)):
        fleet.join(name)
        fleet.show_speed(name, token_s=token_s)
    for _ in range(3):
        request = fleet.ask(tokens=4000)
        assert fleet.where(request) == "b"
        fleet.release(request)


def test_a_prefill_goes_where_it_holds_up_fewer_sequences():
    fleet = Fleet()
    fleet.join("a", running=40)
    fleet.join("b", running=1, free_blocks=7500)
    assert fleet.where(fleet.ask(tokens=4000)) == "b"


def test_a_prompt_waits_a_little_longer_rather_than_share_its_step_with_another():
    fleet = Fleet()
    fleet.join("a", running=1)
    fleet.beat("a", running=1, queued_tokens=2000)  # they came after its step began
    fleet.join("b", running=1, queued_tokens=3000)
    assert fleet.where(fleet.ask(tokens=4000)) == "b"


@pytest.mark.parametrize(
    ("tokens", "budget_spent", "chosen"),
    [(10, False, "soon"), (10, True, "light"), (9000, False, "light")],
    ids=["short", "short with no budget", "long"],
)
def test_only_a_short_prompt_with_error_budget_puts_a_quick_start_before_quick_steps(
    tokens, budget_spent, chosen
):
    fleet = Fleet()
    fleet.join("soon", blocks=50_000)
    if budget_spent:
        fleet.spend_error_budget("soon")
    fleet.beat("soon", running=1, free_blocks=25_000)
    fleet.join("light", running=1, queued_tokens=3000)
    assert fleet.where(fleet.ask(tokens=tokens)) == chosen


@pytest.mark.parametrize(("queued_tokens", "chosen"), [(8000, "a"), (32_000, "b")])
def test_a_conversation_leaves_its_replica_when_it_would_miss_its_ttft_there(queued_tokens, chosen):
    fleet = with_a_conversation(512)
    fleet.beat("a", running=1, queued_tokens=queued_tokens)
    fleet.join("b", running=1)
    assert fleet.where(fleet.ask(tokens=512, prefix=1)) == chosen


def test_a_long_prompt_is_not_late_for_the_time_that_its_own_prefill_takes():
    fleet = Fleet()
    fleet.join("a")
    fleet.ask(tokens=30_000, request_id="long")
    assert not fleet.core.log.explain("long", fleet.now).attempts[0].late


def test_a_conversation_counts_the_prefills_that_wait_for_its_replica_ahead_of_it():
    fleet = with_a_conversation(4096, slots=64)
    fleet.beat("a", running=64)
    fleet.join("b", running=1)
    first, *later = (fleet.ask(tokens=12_000, prefix=1) for _ in range(6))
    assert fleet.where(first) is None
    assert "b" in map(fleet.where, later)


@pytest.mark.parametrize("others", [1, 100])
@pytest.mark.parametrize(("cached_tokens", "stays"), [(2048, True), (128, False)])
def test_only_a_sizeable_match_ties_a_prompt_to_a_busy_replica(cached_tokens, stays, others):
    fleet = with_a_conversation(cached_tokens)
    fleet.beat("a", running=1, queued_tokens=8000)
    for name in range(others):
        fleet.join(str(name), running=1)
    assert (fleet.where(fleet.ask(tokens=8000, prefix=1)) == "a") == stays


@pytest.mark.parametrize(("running", "chosen"), [(1, "b"), (0, "a")])
def test_a_replica_whose_steps_are_near_the_tpot_objective_is_spared_until_it_empties(running, chosen):
    fleet = Fleet()
    fleet.join("a")
    fleet.beat("a", running=running, steps=128, prefilled_tokens=128 * 1400, busy_s=128 * 0.04)
    fleet.join("b", running=10)
    assert fleet.where(fleet.ask()) == chosen


@pytest.mark.parametrize("running", [1, 0], ids=["busy", "idle"])
def test_equal_replicas_take_turns(running):
    fleet, chosen = Fleet(), []
    for name in "ab":
        fleet.join(name, running=running)
    for _ in range(4):
        chosen.append(fleet.where(request := fleet.ask()))
        fleet.release(request)
    assert chosen == list("abab")


def test_idle_replicas_take_turns_despite_a_slight_difference_in_speed():
    fleet, chosen = Fleet(), []
    for name, step_s in (("a", 0.005), ("b", 0.0052)):
        fleet.join(name)
        fleet.show_speed(name, step_s=step_s)
    for _ in range(4):
        chosen.append(fleet.where(request := fleet.ask()))
        fleet.release(request)
    assert sorted(chosen) == list("aabb")


def test_even_a_small_match_comes_before_the_turns_of_idle_replicas():
    fleet = with_a_conversation(128)
    fleet.join("b")
    assert fleet.where(fleet.ask(tokens=30_000, prefix=1)) == "a"
