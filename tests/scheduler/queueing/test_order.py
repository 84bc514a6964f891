"""The queue's order decides who gets room when it comes, and who is refused when the queue is full."""

import math

import pytest

from dpmesh.v1.error_pb2 import QUEUE_FULL, TIMED_OUT
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH
from tests.scheduler.fleet import Fleet


def one_busy_slot(*, budget_spent=False, **settings):
    fleet = Fleet(**settings)
    fleet.join("a", models=["m", "alias"], slots=1)
    if budget_spent:
        fleet.spend_error_budget("a")
    fleet.beat("a", running=1)
    return fleet


def next_served(fleet):
    fleet.beat("a", steps=1)
    request = next(reversed(fleet.answers))
    fleet.beat("a", ack=[request], running=1)
    return request


def test_a_short_prompt_passes_a_long_one_but_batch_rows_keep_their_order():
    fleet = one_busy_slot()
    _, short = fleet.ask(tokens=8000), fleet.ask()
    assert next_served(fleet) == short
    fleet = one_busy_slot()
    long, _ = (fleet.ask(tokens=tokens, priority=PRIORITY_BATCH) for tokens in (8000, 10))
    assert next_served(fleet) == long


def test_even_the_longest_prompt_is_passed_for_only_two_minutes():
    fleet = one_busy_slot()
    huge = fleet.ask(tokens=10**6)
    fleet.now += 121
    fleet.ask()
    assert next_served(fleet) == huge


@pytest.mark.parametrize(
    ("budget_spent", "waited_s", "later_s", "yields"),
    [(True, 0, 2, True), (True, 0, 4, False), (True, 0.1, 2, False), (False, 0, 2, False)],
    ids=["overload", "at its bound", "retry", "budget left"],
)
def test_a_late_request_yields_to_one_that_can_be_in_time(budget_spent, waited_s, later_s, yields):
    fleet = one_busy_slot(budget_spent=budget_spent)
    late = fleet.ask(waited_s=waited_s)
    fleet.now += later_s
    fresh = fleet.ask()
    assert next_served(fleet) == (fresh if yields else late)


@pytest.mark.parametrize(("one", "other"), [("m", "alias"), ("alias", "m")])
def test_a_models_names_share_one_order_by_priority_and_then_arrival(one, other):
    fleet = one_busy_slot()
    row = fleet.ask(one, priority=PRIORITY_BATCH, tokens=8000)
    fleet.now += 0.01
    first = fleet.ask(other)
    assert next_served(fleet) == first
    second, third = fleet.ask(one), fleet.ask(other)
    assert [next_served(fleet) for _ in range(3)] == [second, third, row]


def test_a_batch_row_that_is_owed_its_turn_goes_despite_the_streams_that_it_stalls():
    fleet = Fleet()
    fleet.join("a")
    fleet.streams("a", 5)
    row, passed = fleet.ask(tokens=30_000, priority=PRIORITY_BATCH), 0
    while fleet.where(chat := fleet.ask(tokens=1000)):
        passed += 1
        fleet.beat("a", ack=[chat], ended=[chat], running=5)
        assert passed < 300
    assert passed > 100
    fleet.wait(0.2)
    assert fleet.where(row) == "a"


def test_a_tenant_is_charged_for_output_as_well_as_for_prompts():
    fleet = one_busy_slot()
    for _ in range(40):
        fleet.ask(tenant="terse", max_tokens=10)
    wordy = {fleet.ask(tenant="wordy") for _ in range(40)}
    assert sum(next_served(fleet) in wordy for _ in range(40)) <= 5


def test_the_lowest_order_goes_first():
    fleet = one_busy_slot()
    last, usual, first = (fleet.ask(order=order) for order in (9, 0, -9))
    assert [next_served(fleet) for _ in range(3)] == [first, usual, last]


@pytest.mark.parametrize("name", ["m", "alias"])
def test_an_order_takes_no_other_tenants_turn_and_lifts_no_batch_row(name):
    fleet = one_busy_slot()
    fleet.ask(name, priority=PRIORITY_BATCH, order=-9)
    modest = fleet.ask(tenant="modest")
    for _ in range(20):
        fleet.ask(name, tenant="pushy", order=-9)
    assert next_served(fleet) == modest


def test_a_new_tenant_has_earned_no_credit_by_its_absence():
    fleet = one_busy_slot()
    for _ in range(60):
        fleet.ask(tenant="old")
    for _ in range(30):
        next_served(fleet)
    new = {fleet.ask(tenant="new") for _ in range(20)}
    assert sum(next_served(fleet) in new for _ in range(20)) == pytest.approx(10, abs=1)


def test_a_tenant_whose_request_does_not_fit_holds_up_no_other():
    fleet = Fleet()
    fleet.join("a", running=1, free_blocks=100)
    large, small = fleet.ask(tenant="first", tokens=8000), fleet.ask(tenant="second")
    assert (fleet.where(large), fleet.where(small)) == (None, "a")


def test_the_tenant_with_the_most_tokens_waiting_is_the_one_refused():
    fleet = one_busy_slot(max_queue_tokens=1000)
    flood = [fleet.ask(tenant="flood", tokens=500, order=order) for order in (9, 0)]
    assert fleet.where(fleet.ask(tenant="other")) is None
    assert fleet.refusal(flood[-1]).reason == QUEUE_FULL


def test_a_timeout_that_is_not_a_number_disturbs_no_deadline():
    fleet = one_busy_slot()
    odd, hasty = fleet.ask(timeout_s=math.nan), fleet.ask(timeout_s=1)
    fleet.wait(2)
    assert (fleet.where(odd), fleet.refusal(hasty).reason) == (None, TIMED_OUT)
