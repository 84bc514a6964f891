"""A client steers round broken replicas, and chooses for itself only while the scheduler cannot."""

import pytest

from dpmesh.client._calls.retries import PATIENCE_S
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.replica_pb2 import Start
from dpmesh.v1.scheduler_pb2 import AssignRequest
from tests.client.calls.stage import INCARNATIONS, LOST, REFUSED, UNREACHABLE, staged


@pytest.fixture
async def stage():
    async with staged() as stage:
        yield stage


async def first_choices(stage, calls):
    chosen = []
    for _ in range(calls):
        assert await stage.call() == "ok"
        chosen.append(stage.tried)
    return sorted(chosen)


async def test_other_calls_keep_away_from_a_broken_connection_for_a_while(stage):
    await stage.call(LOST)
    assert await first_choices(stage, 1) == ["b"]
    stage.now += 60
    assert await first_choices(stage, 1) == ["a"]


async def test_a_replica_that_only_refused_one_call_still_gets_the_next(stage):
    await stage.call(REFUSED)
    assert await first_choices(stage, 1) == ["a"]


async def test_without_the_scheduler_replicas_take_turns_and_nothing_waits_to_dial_it(stage):
    stage.lose_scheduler()
    assert await first_choices(stage, 6) == list("aabbcc")
    assert not stage.asks


async def test_without_the_scheduler_a_broken_replica_misses_its_turns(stage):
    stage.lose_scheduler()
    await stage.call(UNREACHABLE)
    assert await first_choices(stage, 4) == list("bbcc")


async def test_without_the_scheduler_a_retry_goes_to_a_replica_that_has_not_failed_it(stage):
    await stage.publish("ab")
    stage.lose_scheduler()
    retry = AssignRequest(model="m", avoid=[INCARNATIONS["a"]])
    for _ in range(2):
        (await stage.router.send(retry, Start())).close()
    assert stage.tried == "bb"


async def test_without_the_scheduler_the_only_replica_is_tried_again_at_once(stage):
    await stage.publish("a")
    stage.lose_scheduler()
    assert (await stage.call(LOST), stage.tried, stage.now) == ("ok", "aa", 0)


@pytest.mark.parametrize("model", ["m", ""])
async def test_a_call_goes_on_when_it_is_the_first_to_find_the_scheduler_gone(stage, model):
    stage.refusal = reasons.NO_SCHEDULER
    assert await stage.call(model=model) == "ok"


@pytest.mark.parametrize("reason", [reasons.NO_REPLICA, reasons.MODEL_NOT_FOUND])
async def test_a_scheduler_that_knows_of_no_replica_is_believed_only_once_it_has_settled(stage, reason):
    stage.refusal = reason
    assert (await stage.call(), len(stage.asks), stage.tried) == (reason, 1, "")
    stage.lose_scheduler()
    await stage.publish("", settling=True)
    assert await stage.call() == "ok"


async def test_a_model_that_a_new_scheduler_has_yet_to_hear_of_is_asked_for_again(stage):
    await stage.publish("", settling=True)
    stage.refusal = reasons.MODEL_NOT_FOUND
    assert await stage.call(model="other") == reasons.MODEL_NOT_FOUND
    assert stage.now == pytest.approx(PATIENCE_S, abs=1)


async def test_a_full_queue_is_believed_even_from_a_new_scheduler(stage):
    await stage.publish(settling=True)
    stage.refusal = reasons.QUEUE_FULL
    assert (await stage.call(), len(stage.asks), stage.tried) == (reasons.QUEUE_FULL, 1, "")


async def test_without_the_scheduler_a_model_that_was_never_served_fails_at_once(stage):
    stage.lose_scheduler()
    assert (await stage.call(model="other"), stage.now) == (reasons.NO_SCHEDULER, 0)
