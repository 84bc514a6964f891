"""One supervised process, with a script in place of a replica."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from dpmesh._lifecycle import CRASH_LOOP, FAILED, NEXT, READY, RESTARTING, STARTING
from dpmesh._process.child import Command, running
from dpmesh._process.log import Log
from dpmesh._process.slot import CRASH_LOOP_EXITS, DisplacedError, Slot
from dpmesh._tasks import background
from dpmesh.client._overview import state_name
from tests.support.waiting import until

SCRIPT = """
import os, sys, time
with open(sys.argv[1], "a") as starts:
    number = starts.tell()
    starts.write(".")
if number in eval(sys.argv[2]):
    os.write(int(os.environ["DPMESH_LIVENESS_FD"]), b"up")
raise RuntimeError(f"failure {number}")
"""


@pytest.fixture
def slot_for(tmp_path, monkeypatch):
    monkeypatch.setattr("dpmesh._process.slot._FIRST_PAUSE_S", 0.001)
    (tmp_path / "script.py").write_text(SCRIPT)

    def slot_for(starts_that_come_up, states):
        args = [str(tmp_path / "starts"), starts_that_come_up]
        command = Command("script", args, {"PYTHONPATH": str(tmp_path)})
        log = Log(tmp_path / "log")

        def note(slot):
            before = states[-1] if states else STARTING
            assert slot.state == before or state_name(slot.state) in NEXT[before]
            states.append(slot.state)

        return Slot("s", lambda _: running(command, log), log, note, attempts=3)

    return slot_for


async def test_one_that_has_worked_is_never_given_up_and_its_crash_loop_shows_the_first_error(slot_for):
    states = []
    slot = slot_for("[0]", states)
    async with background(slot.run()):
        await until(lambda: CRASH_LOOP in states)
    assert states[: states.index(CRASH_LOOP)].count(RESTARTING) == CRASH_LOOP_EXITS - 1
    assert slot.cause == "RuntimeError: failure 0"


async def test_one_that_never_worked_fails_and_starts_again_on_an_order(slot_for):
    states = []
    slot = slot_for("[3]", states)
    async with background(slot.run()):
        await until(lambda: slot.state == FAILED)
        assert (slot.restarts, slot.cause) == (2, "RuntimeError: failure 0")
        slot.restart()
        await until(lambda: READY in states)


async def test_one_that_loses_its_machine_at_each_load_is_given_up(monkeypatch, tmp_path):
    monkeypatch.setattr("dpmesh._process.slot._FIRST_PAUSE_S", 0.001)

    def start(waiting_for):
        raise DisplacedError("its node died")

    slot = Slot("s", start, Log(tmp_path / "log"), lambda slot: None, attempts=3)
    async with background(slot.run()):
        await until(lambda: slot.state == FAILED)
    assert (slot.restarts, slot.cause) == (2, "its node died")


@pytest.mark.parametrize("restarting", [False, True])
@pytest.mark.parametrize("cancels", [1, 2])
async def test_only_a_second_cancel_cuts_a_drain_short(tmp_path, restarting, cancels):
    log, draining, may_end, drained = Log(tmp_path / "log"), asyncio.Event(), asyncio.Event(), []

    @asynccontextmanager
    async def start(waiting_for):
        try:
            yield SimpleNamespace(
                log=log, announcement=lambda: asyncio.sleep(0, "up"), wait=lambda _: asyncio.Future()
            )
        finally:
            draining.set()
            drained.append(await may_end.wait())

    slot = Slot("s", start, log, lambda slot: None, attempts=3)
    task = asyncio.create_task(slot.run())
    await until(lambda: slot.state == READY)
    if restarting:
        slot.restart()
        await draining.wait()
    for _ in range(cancels):
        task.cancel()
        await asyncio.sleep(0)
        await draining.wait()
    may_end.set()
    await asyncio.wait([task])
    assert task.cancelled()
    assert (bool(drained), slot.restarts) == (cancels == 1, 0)


def test_a_log_is_read_in_whole_lines_and_again_from_the_top_after_rotation(tmp_path):
    log = Log(tmp_path / "log")
    log.path.write_bytes(b"one\n\xff two\nthr")
    text, offset = log.read(None)
    assert text == "one\n\ufffd two\n"
    log.path.write_bytes(b"one\n\xff two\nthree\n")
    text, offset = log.read(offset)
    assert text == "three\n"
    log.path.write_bytes(b"new\n")
    assert log.read(offset) == ("new\n", 4)


async def test_a_slot_outlasts_the_loss_of_its_log_folder_and_still_knows_why_it_died(tmp_path):
    (tmp_path / "script.py").write_text(
        "import shutil, sys\nshutil.rmtree(sys.argv[1])\nraise OSError('why')"
    )
    log = Log(tmp_path / "logs" / "log")
    command = Command("script", [str(log.path.parent)], {"PYTHONPATH": str(tmp_path)})
    slot = Slot("s", lambda _: running(command, log), log, lambda _: None, attempts=2)
    async with background(slot.run()) as task:
        await until(lambda: slot.state == FAILED or task.done())
    assert (slot.state, slot.restarts, slot.cause) == (FAILED, 1, "OSError: why")


async def test_a_process_starts_though_its_log_cannot_be_written(tmp_path, caplog):
    (tmp_path / "logs").touch()
    async with running(Command("this", []), Log(tmp_path / "logs" / "log")) as child:
        assert await child.wait() == 0
    assert "that log is lost" in caplog.text
