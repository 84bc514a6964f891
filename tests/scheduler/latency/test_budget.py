"""Misses spend the error budget and successes earn it back. Once it is spent, harmful prefills are held."""

import pytest

from dpmesh._slo import Slo
from dpmesh.scheduler._latency.slo import ErrorBudget
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, PRIORITY_INTERACTIVE
from tests.scheduler.fleet import Fleet

EITHER_PRIORITY = pytest.mark.parametrize("priority", [PRIORITY_INTERACTIVE, PRIORITY_BATCH])


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.join("a")
    return fleet


def holds_a_harmful_prefill(fleet):
    fleet.streams("a", 1)
    return fleet.where(fleet.ask(tokens=30_000)) is None


@EITHER_PRIORITY
def test_slow_streams_spend_it_unless_they_are_batch_rows(fleet, priority):
    for _ in range(40):
        fleet.complete("a", decode_s=2, priority=priority)
    assert holds_a_harmful_prefill(fleet) == (priority == PRIORITY_INTERACTIVE)


@EITHER_PRIORITY
def test_requests_that_meet_the_slo_earn_it_back_unless_they_are_batch_rows(fleet, priority):
    fleet.spend_error_budget("a")
    for _ in range(600):
        fleet.complete("a", priority=priority)
    assert holds_a_harmful_prefill(fleet) == (priority == PRIORITY_BATCH)


@pytest.mark.timeout(30)  # if a late request were still held to its TTFT, the core would loop for ever
def test_a_few_late_starts_still_go_and_spend_it(fleet):
    for _ in range(15):
        fleet.complete("a", waited_s=5)
    assert holds_a_harmful_prefill(fleet)


def test_tokenizer_calls_behind_a_long_prefill_do_not_spend_it(fleet):
    fleet.beat("a", running=1, queued_tokens=60_000)
    for _ in range(15):
        fleet.release(fleet.ask(tokens=0, sequences=0))
    fleet.beat("a")
    assert not holds_a_harmful_prefill(fleet)


def test_harm_spends_it_in_advance_and_gives_it_back_if_the_streams_end_in_time(fleet):
    streams = fleet.streams("a", 2)
    for _ in range(300):
        goes = fleet.where(long := fleet.ask(tokens=30_000))
        fleet.release(long)
    assert not goes
    fleet.beat("a", ended=streams)
    fleet.streams("a", 2)
    assert fleet.where(fleet.ask(tokens=30_000)) == "a"


def test_neither_a_quiet_night_nor_a_bad_hour_is_remembered_for_long():
    def run(requests, decode_s):
        for _ in range(requests):
            budget.note_start(late=False, harm=0)
            budget.note_end(missed_tpot=Slo().misses_tpot(decode_s, 1), still_running=0)
        return budget.left

    budget = ErrorBudget(0.9)
    assert run(20_000, decode_s=0)
    assert not run(1000, decode_s=60)
    run(2000, decode_s=60)
    assert run(10_000, decode_s=0)


def test_a_stricter_share_earns_less_and_a_new_slo_starts_afresh(fleet):
    fleet.core.datastore.set_slos({"m": {"share": 0.99}})
    assert holds_a_harmful_prefill(fleet)
    fleet.core.datastore.set_slos({"m": {"share": 0.8}})
    assert fleet.where(fleet.ask(tokens=30_000)) == "a"
