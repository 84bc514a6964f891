"""`dpctl top`, in a terminal and in a pipe."""

import asyncio
import json
import os
import pty
import re
import subprocess
import termios
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from dpmesh._cli.screen import Screen
from dpmesh.client._health import Sight
from dpmesh.client._overview import describe
from dpmesh.scheduler._monitoring.events import EventLog
from dpmesh.v1.monitor_pb2 import Overview
from tests.support.heartbeats import HOSTILE, HOSTILE_AS_TEXT, MARKUP, crashed, large, posing, ready
from tests.support.processes import THIS_BIN, dpctl, environment
from tests.support.waiting import until

OWN_CODES = re.compile(r"\x1b\[[\d;?]*[mhlH]")  # colours, the cursor and the alternate screen


def screen_of(replicas):
    events = EventLog(0)
    events.look(replicas, (), 1)
    models = [{"model": name} for name in sorted({replica.info.models[0] for replica in replicas})]
    activity = [{"status": replica, "output_tokens_per_s": 12345} for replica in replicas]
    return Screen(describe(Sight(Overview(models=models, replicas=activity, events=events.recent))))


def lines_of(screen, width, height):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(screen.fitted(width, height))
    return captured.get().splitlines()


def test_200_replicas_fit_80_by_24_with_the_broken_one_first_and_every_row_in_reach():
    screen, seen = screen_of(large()), set()
    lines = lines_of(screen, 80, 24)
    assert len(lines) == 24
    assert "1 replica broken (crash loop)" in lines[0]
    assert len("".join(lines[2:5])) == 200
    first = next(number for number, line in enumerate(lines) if line.startswith("REPLICA")) + 1
    assert lines[first].split()[:2] == ["gpu-node-018-9f3c-6", "crash_loop"]
    assert lines[first + 1].split() == [
        "gpu-node-000-9f3c-0",
        "ready",
        "0%",
        "0",
        "100",
        "1234",
        "0%",
        "12k",
        "-",
        "0",
    ]
    assert "gpu-node-018-9f3c-6  CUDA out of memory" in lines
    for _ in range(200 // screen.shown_rows + 1):
        seen |= {line.split()[0] for line in lines_of(screen, 80, 24)[first : first + screen.shown_rows]}
        screen.first_row += screen.shown_rows
    assert len(seen) == 200


@settings(max_examples=25)
@given(
    st.lists(st.text(min_size=1) | st.just(HOSTILE), max_size=30, unique=True),
    st.integers(80, 200),
    st.integers(12, 60),
)
def test_no_name_or_error_breaks_the_layout_or_reaches_the_terminal(names, width, height):
    replicas = [crashed(name, name, model=name) if n % 2 else ready(name) for n, name in enumerate(names)]
    lines = lines_of(screen_of(replicas), width, height)
    assert len(lines) == height
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)


@pytest.mark.slow
async def test_markup_and_escapes_are_plain_text_in_a_pipe_and_in_the_tables(mesh):
    await mesh.start(replicas=0)
    commands = [["top"], ["replicas", "list"], ["status"], ["top", "-o", "json"]]
    async with posing(mesh, [ready("a", model=HOSTILE), crashed("b", f"boom {HOSTILE}", model=HOSTILE)]):
        runs = [asyncio.to_thread(dpctl, *words, "--scheduler", mesh.scheduler) for words in commands]
        top, replicas, status, as_json = (result.stdout for result in await asyncio.gather(*runs))
    for output in (top, replicas, status):
        assert re.search(rf"(^|  ){re.escape(HOSTILE_AS_TEXT)}  ", output, re.M)
        assert output.replace("\n", "").isprintable()
    for output in (top, replicas):
        assert f"boom {HOSTILE_AS_TEXT}" in output
    assert [(r["id"], r["broken"]) for r in json.loads(as_json)["replicas"]] == [("a", False), ("b", True)]


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (24, 80))
        os.set_blocking(self.keyboard, False)
        self.written = b""

    def text(self):
        with suppress(BlockingIOError):
            while True:
                self.written += os.read(self.keyboard, 1 << 16)
        return OWN_CODES.sub("", self.written.decode(errors="ignore"))

    async def shows(self, text, after=""):
        os.write(self.keyboard, after.encode())
        await until(lambda: text in self.text())


@contextmanager
def top_in(terminal, scheduler):
    env = environment(TERM="xterm", COLUMNS="", LINES="", DPCTL_SCHEDULER=str(scheduler))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    with subprocess.Popen([THIS_BIN / "dpctl", "top"], env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()
            os.close(terminal.keyboard)
            os.close(terminal.device)


@pytest.mark.slow
async def test_in_a_terminal_it_takes_keys_outlives_the_scheduler_and_cleans_up(mesh):
    await mesh.start(replicas=0)
    terminal, replicas = Terminal(), [*large()[140:180], crashed("evil", HOSTILE)]
    before = termios.tcgetattr(terminal.device)
    with top_in(terminal, mesh.scheduler) as top:
        async with posing(mesh, replicas):
            await terminal.shows("of 41, by id")
            await terminal.shows(f"evil  {HOSTILE_AS_TEXT}")
            await terminal.shows("Replicas 3-", after="j\x1b[B")
            assert not re.search("gpu-node-021-9f3c-2 +ready", terminal.text())
            await terminal.shows("busiest first", after="s")
            assert re.search("gpu-node-021-9f3c-2 +ready +100%", terminal.text())
        await mesh.scheduler_part.aclose()
        await terminal.shows("Out of date: no scheduler answers")
        await mesh.start_scheduler()
        await mesh.add_replica(replica_id="newcomer")
        await terminal.shows("newcomer")
        os.write(terminal.keyboard, b"q")
        await until(lambda: terminal.text() and top.poll() is not None)
        assert top.returncode == 0
        assert termios.tcgetattr(terminal.device) == before
        assert os.get_blocking(terminal.device)
        assert MARKUP in terminal.text()
        assert re.sub("[\r\n]", "", terminal.text()).isprintable()
        assert b"\x1b[?1049l" in terminal.written
