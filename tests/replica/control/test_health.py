"""A frozen engine is told from a slow one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._tasks import background
from dpmesh.replica._control.health import Stall
from dpmesh.v1.fleet_pb2 import Load
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until


def seconds_until_frozen(stall, **load):
    return next((s for s in range(1, 10_000) if stall.is_frozen(Load(**load), 1)), None)


def after_steps_of(step_s):
    stall = Stall(25, 8192)
    assert not stall.is_frozen(Load(steps=2, busy_s=2 * step_s), 1)
    return stall, {"steps": 2, "busy_s": 2 * step_s}


def test_a_gpu_engine_is_given_up_within_30_seconds_whatever_it_has_queued():
    stall, counters = after_steps_of(0.006)
    assert seconds_until_frozen(stall, running=1000, queued_tokens=1_000_000, **counters) == 26


def test_an_idle_engine_is_never_frozen():
    stall, counters = after_steps_of(0.006)
    assert seconds_until_frozen(stall, **counters) is None


def test_a_slow_engine_gets_time_for_a_long_prefill():
    stall, counters = after_steps_of(0.1)
    counters["steps"] += 1  # an empty step, which takes no time
    assert 50 < seconds_until_frozen(stall, waiting=1, queued_tokens=8192, **counters) < 60


def test_callers_who_give_up_early_do_not_hide_a_freeze():
    stall, counters = after_steps_of(0.006)
    assert any(stall.is_frozen(Load(waiting=second % 2, **counters), 1) for second in range(60))


@given(st.lists(st.floats(0, 3.9), max_size=6))
def test_steps_that_grow_less_than_fourfold_are_never_a_freeze(growths):
    stall, step_s = Stall(25, 8192), 20
    for steps, growth in enumerate([1, *growths], 1):
        assert not stall.is_frozen(Load(running=1, steps=steps), 0)
        assert not stall.is_frozen(Load(running=1, steps=steps), step_s := step_s * growth)


@pytest.mark.slow
async def test_a_freeze_while_idle_is_found_by_the_probe(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.replica._control.health.IDLE_PROBE_INTERVAL_S", 0.05)
    await mesh.start(replicas=0)
    replica = await mesh.add_replica(stall_timeout_s=1)
    steps = replica.engine.load().steps
    await until(lambda: replica.engine.load().steps > steps + 4)
    assert replica.admission.heartbeat().load.served == 0
    replica.engine._frozen = True
    assert "froze" in await replica.task


async def test_an_engine_that_keeps_failing_its_probe_is_given_up(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.replica._control.health.IDLE_PROBE_INTERVAL_S", 0.05)
    await mesh.start(replicas=0)
    engine = ScriptedEngine(None)
    replica = await mesh.add_replica(open_engine=engine.open, stall_timeout_s=0.2)
    engine.broken = True
    assert "keeps failing: RuntimeError('broken')" in await replica.task


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["its reason ends", "the limit is reached"])
async def test_a_silence_with_a_reason_is_no_freeze_until(ending, mesh, monkeypatch):
    await mesh.start(replicas=0)
    replica, looks = await mesh.add_replica("--sim-freeze-on", "ice", stall_timeout_s=0.3), []

    async def explain():
        looks.append(None)
        return "it compiles"

    silent = replica.engine.explain_silence
    replica.engine.explain_silence = explain
    async with background(mesh.caller.text("ice")):
        await until(lambda: len(looks) > 8 or replica.task.done())
        assert not replica.task.done()
        if ending == "its reason ends":
            replica.engine.explain_silence = silent
        else:
            monkeypatch.setattr("dpmesh.replica._control.health.EXCUSE_LIMIT_S", 1)
        assert "froze" in await replica.task
