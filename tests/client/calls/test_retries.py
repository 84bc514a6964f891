"""Each kind of failure decides whether a call is tried again, where, how soon and how often."""

import asyncio
from dataclasses import replace

import pytest

from dpmesh._limits import MAX_MODEL_NAME_CHARS
from dpmesh._requests import QUARANTINE_S
from dpmesh.client._calls.retries import MAX_FAULTS, MAX_LOSSES, PATIENCE_S
from dpmesh.v1 import error_pb2 as reasons
from tests.client.calls.stage import (
    DEATH_ALONE,
    DEATH_AMONG_OTHERS,
    FAULT,
    LOST,
    REFUSED,
    UNREACHABLE,
    WEIGHTS,
    Outcome,
    staged,
)
from tests.support.waiting import until


@pytest.fixture
async def stage():
    async with staged() as stage:
        yield stage


@pytest.mark.parametrize("failure", [REFUSED, UNREACHABLE, LOST, FAULT, DEATH_ALONE, DEATH_AMONG_OTHERS])
async def test_a_failed_attempt_gives_back_its_lease_is_reported_and_is_made_elsewhere(stage, failure):
    assert (await stage.call(failure), stage.tried) == ("ok", "ab")
    assert stage.released == [stage.starts[0].lease.id]
    assert stage.reports == [("a", failure.reason)]


@pytest.mark.parametrize("reason", [reasons.INVALID_REQUEST, reasons.TOO_LARGE, reasons.READER_TOO_SLOW])
async def test_a_callers_own_fault_is_neither_retried_nor_held_against_the_replica(stage, reason):
    assert (await stage.call(Outcome(reason)), stage.tried, stage.reports) == (reason, "a", [])


@pytest.mark.parametrize(("failure", "limit"), [(LOST, MAX_LOSSES), (FAULT, MAX_FAULTS)])
async def test_losses_and_faults_are_retried_up_to_their_limits(stage, failure, limit):
    assert await stage.call(*[failure] * (limit - 1)) == "ok"
    assert await stage.call(*[failure] * limit) == failure.reason


@pytest.mark.parametrize("failure", [REFUSED, UNREACHABLE])
async def test_a_call_that_no_replica_starts_backs_off_and_in_the_end_says_that_there_is_none(stage, failure):
    assert await stage.call(*[failure] * 200) == reasons.NO_REPLICA
    assert stage.now == pytest.approx(PATIENCE_S, abs=1)
    assert stage.pauses_s[0] < 0.05 < max(stage.pauses_s) <= 1


async def test_a_replica_that_is_only_full_uses_up_no_patience_and_is_not_reported(stage):
    assert (await stage.call(*[replace(REFUSED, full=True)] * 200), stage.reports) == ("ok", [])


@pytest.mark.parametrize("setbacks", [[LOST] * (MAX_LOSSES - 2), [REFUSED] * 100], ids=["lost", "refused"])
async def test_a_stream_that_advances_starts_afresh_with_its_limits(stage, setbacks):
    assert await stage.call(*setbacks, replace(LOST, tokens=1), *setbacks) == "ok"


async def test_a_retry_tells_the_scheduler_how_long_it_has_waited_and_how_long_it_has_left(stage):
    assert await stage.call(REFUSED, REFUSED, timeout_s=600) == "ok"
    first, *_, last = stage.asks
    assert (first.waited_s, first.timeout_s) == (0, 600)
    assert last.waited_s == pytest.approx(stage.now)
    assert last.timeout_s == pytest.approx(600 - stage.now)


async def test_a_stream_asks_to_continue_on_its_own_weights_with_room_for_its_output_so_far(stage):
    assert await stage.call(replace(LOST, tokens=500)) == "ok"
    first, second = stage.asks
    assert (first.weights, second.weights) == (0, WEIGHTS)
    assert second.demand.prompt_tokens == first.demand.prompt_tokens + 500


async def test_a_stream_that_cannot_be_continued_is_not_sent_again(stage):
    assert await stage.call(replace(LOST, tokens=1, can_continue=False)) == reasons.REPLICA_LOST
    assert stage.tried == "a"


@pytest.mark.parametrize("tokens", [0, 1])
async def test_a_time_limit_ends_a_call_whose_replica_is_silent(stage, tokens):
    async with asyncio.timeout(10):
        assert await stage.call(Outcome(tokens=tokens, hangs=True), timeout_s=0.001) == reasons.TIMED_OUT


async def test_a_time_limit_ends_a_call_whose_scheduler_is_silent(stage):
    stage.take = lambda *_: asyncio.Future()
    async with asyncio.timeout(10):
        assert await stage.call(timeout_s=0.001) == reasons.TIMED_OUT


async def test_a_call_on_a_replica_that_the_scheduler_evicts_moves_to_another(stage):
    call = asyncio.create_task(stage.call(Outcome(tokens=1, hangs=True)))
    await until(lambda: stage.starts)
    await stage.publish("bc", evicted=["a"])
    assert (await asyncio.wait_for(call, 10), stage.tried) == ("ok", "ab")


async def test_a_client_that_closes_says_so_and_blames_no_replica(stage):
    call = asyncio.create_task(stage.call(Outcome(tokens=1, can_continue=False, hangs=True)))
    await until(lambda: stage.starts)
    await stage.router.close()
    assert (await call, stage.reports) == (reasons.SHUTTING_DOWN, [])
    assert await stage.call() == reasons.SHUTTING_DOWN


async def test_a_client_refuses_to_work_in_a_forked_process(stage, monkeypatch):
    with monkeypatch.context() as child:
        child.setattr("os.getpid", lambda: -1)
        with pytest.raises(RuntimeError, match="does not survive a fork"):
            await stage.call()


async def test_an_endless_model_name_is_not_sent_to_the_scheduler(stage):
    assert await stage.call(model="m" * (MAX_MODEL_NAME_CHARS + 1)) == reasons.MODEL_NOT_FOUND
    assert not stage.asks


@pytest.mark.parametrize("deaths", [[DEATH_ALONE], [DEATH_AMONG_OTHERS] * 2], ids=["alone", "among others"])
async def test_a_suspect_is_tried_in_isolation_and_quarantined_if_the_engine_dies_of_it(stage, deaths):
    assert await stage.call(*deaths, DEATH_ALONE) == reasons.QUARANTINED
    assert [start.isolate for start in stage.starts] == [False] * len(deaths) + [True]
    assert (await stage.call(), stage.tried) == (reasons.QUARANTINED, "")
    assert await stage.call(prompt="another") == "ok"


async def test_a_request_that_only_ever_died_among_others_fails_but_is_not_quarantined(stage):
    assert await stage.call(*[DEATH_AMONG_OTHERS] * 3) == reasons.REPLICA_LOST
    assert await stage.call() == "ok"


async def test_without_the_scheduler_a_client_keeps_its_own_verdict_for_an_hour(stage):
    stage.lose_scheduler()
    assert await stage.call(DEATH_ALONE, DEATH_ALONE) == reasons.QUARANTINED
    stage.now += QUARANTINE_S - 1
    assert await stage.call() == reasons.QUARANTINED
    stage.now += 2
    assert await stage.call() == "ok"


async def test_a_verdict_that_the_scheduler_has_taken_lasts_until_the_scheduler_drops_it(stage):
    assert await stage.call(DEATH_ALONE, DEATH_ALONE) == reasons.QUARANTINED
    stage.now += 60
    assert await stage.call() == reasons.QUARANTINED
    await stage.publish()
    assert await stage.call() == "ok"
