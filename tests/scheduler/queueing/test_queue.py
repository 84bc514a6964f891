"""The queue is fair between priorities and tenants, and keeps its limits and deadlines."""

from collections import Counter

import pytest

from dpmesh.scheduler._request import MAX_TENANT_CHARS
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest
from tests.scheduler.fleet import Fleet


def one_busy_slot(models=("m",), **settings):
    fleet = Fleet(**settings)
    fleet.join("a", models=models, slots=1, running=1)
    return fleet


def free_the_slot(fleet):
    """Returns the request that took it."""
    answered = len(fleet.answers)
    fleet.beat("a")
    assert len(fleet.answers) == answered + 1
    request = next(reversed(fleet.answers))
    fleet.beat("a", ack=[request], running=1)
    return request


def test_one_chat_takes_the_next_slot_from_a_queue_full_of_batch_rows():
    fleet = one_busy_slot()
    rows = [fleet.ask(priority=PRIORITY_BATCH) for _ in range(10_000)]
    assert fleet.refusal(fleet.ask(priority=PRIORITY_BATCH)).reason == reasons.QUEUE_FULL
    assert free_the_slot(fleet) == rows[0]
    chat = fleet.ask()
    assert [free_the_slot(fleet), free_the_slot(fleet)] == [chat, rows[1]]


@pytest.mark.parametrize("chat_model", ["m", "adapter"])
def test_a_batch_gets_a_tenth_under_endless_chat(chat_model):
    fleet = one_busy_slot(models=["m", "adapter"])
    rows = {fleet.ask(priority=PRIORITY_BATCH) for _ in range(100)}
    served = []
    for _ in range(200):
        fleet.ask(chat_model)
        served.append(free_the_slot(fleet))
    assert 18 <= len(rows.intersection(served)) <= 21


def test_tenants_get_equal_tokens_whatever_they_queue():
    fleet = one_busy_slot()
    sizes = {"many small": 1000, "few large": 8000}
    owners = {
        fleet.ask(tenant=tenant, tokens=sizes[tenant]): tenant
        for tenant, count in (("many small", 400), ("few large", 50))
        for _ in range(count)
    }
    tokens = Counter()
    for _ in range(150):
        tenant = owners[free_the_slot(fleet)]
        tokens[tenant] += sizes[tenant] + 256  # the output that is assumed until one is seen
    assert tokens["many small"] == pytest.approx(tokens["few large"], rel=0.1)


def test_a_tenant_that_sends_one_large_request_at_a_time_is_charged_for_each():
    fleet = one_busy_slot()
    for _ in range(100):
        fleet.ask(tenant="steady", tokens=1000)
    large, turns = fleet.ask(tenant="large", tokens=10_000), 0
    for _ in range(50):
        if free_the_slot(fleet) == large:
            large, turns = fleet.ask(tenant="large", tokens=10_000), turns + 1
    assert 4 <= turns <= 7


def test_a_tenant_that_fills_the_queue_is_the_one_refused():
    fleet = one_busy_slot(max_queue=5)
    flood = [fleet.ask(tenant="flood") for _ in range(5)]
    assert fleet.where(fleet.ask(tenant="other")) is None
    assert fleet.refusal(flood[-1]).reason == reasons.QUEUE_FULL
    assert fleet.refusal(fleet.ask(tenant="flood")).reason == reasons.QUEUE_FULL


def test_the_queue_is_bounded_in_tokens_but_takes_any_one_request():
    fleet = one_busy_slot(max_queue_tokens=1000)
    large = fleet.ask(tokens=5000)
    assert fleet.where(large) is None
    assert "1000 prompt tokens" in fleet.refusal(fleet.ask()).message
    fleet.release(large)
    assert [fleet.where(fleet.ask(tokens=500)) for _ in range(2)] == [None, None]
    assert fleet.refusal(fleet.ask()).reason == reasons.QUEUE_FULL


def test_a_deadline_ends_the_wait_at_the_time_that_the_core_names():
    fleet = one_busy_slot()
    patient, hasty = fleet.ask(timeout_s=5), fleet.ask(timeout_s=0.25)
    assert fleet.refusal(fleet.ask(timeout_s=0)).reason == reasons.TIMED_OUT
    assert fleet.core.wake_at == 0.25
    fleet.note(fleet.core.wake(0.25))
    assert (fleet.refusal(hasty).reason, fleet.core.wake_at) == (reasons.TIMED_OUT, 5)
    assert free_the_slot(fleet) == patient
    assert fleet.core.wake_at == float("inf")


@pytest.mark.parametrize("priority", [0, PRIORITY_BATCH])
def test_a_huge_prompt_lets_small_ones_pass_and_then_has_the_replica_kept_for_it(priority):
    fleet = Fleet()
    crowded = {"running": 5, "free_blocks": 500}
    fleet.join("a", **crowded)
    huge, passed_until = fleet.ask(tokens=30_000, priority=priority), 0
    while fleet.where(small := fleet.ask(priority=priority)):
        passed_until = fleet.now
        fleet.beat("a", ack=[small], ended=[small], **crowded)
        fleet.wait(0.5)
        assert fleet.now < 60
    assert passed_until > 1
    fleet.beat("a", running=1)
    assert fleet.where(huge) == "a"


def test_a_demand_that_contradicts_itself_and_an_endless_tenant_name_are_invalid():
    fleet = Fleet()
    fleet.join("a")
    assert "tenant" in fleet.refusal(fleet.ask(tenant="x" * (MAX_TENANT_CHARS + 1))).message
    assert "sequences" in fleet.refusal(fleet.ask(sequences=2**32 - 1)).message
    for ends in ([5], [6, 5], [5, 11]):
        demand = {"prompt_tokens": 10, "prefix_hashes": [1, 2], "prefix_ends": ends}
        (answer,) = fleet.core.request(AssignRequest(id=1, demand=demand), 0)
        assert answer.error.reason == reasons.INVALID_REQUEST
