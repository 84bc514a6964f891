"""Keeps a process or a group running: restarts it after a pause, and gives up if it has never started."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol

from dpmesh._errors import UsageError
from dpmesh._lifecycle import CRASH_LOOP, FAILED, PENDING, READY, RESTARTING, STARTING, State
from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._process.log import Log
from dpmesh._tasks import first_of, wait_up_to

START_ATTEMPTS = 3
CRASH_LOOP_EXITS = 5  # in a row, each within _STABLE_AFTER_S of its start
ORDERED_CAUSE = "an operator ordered a restart"
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 30.0
_STABLE_AFTER_S = 60.0


class Process(Protocol):
    """What a slot watches: one process, or a group of them that lives and dies together."""

    log: Log  # where to look for the cause of its exit
    fell_silent: bool

    async def announcement(self) -> str | None:
        """What it says once it is up, or None if it exits first."""

    async def wait(self, silence_limit_s: float | None = None) -> int:
        """Its exit code. Kills it if its pulse stops for that long."""


class DisplacedError(Exception):
    """A process lost its machine. The message says how."""


# Entering waits for room, and passes what it waits for to the function. Leaving stops the process gracefully.
Start = Callable[[Callable[[str], None]], AbstractAsyncContextManager[Process]]


class Slot:
    """One supervised process or group, with its state and its history across restarts."""

    def __init__(
        self,
        name: str,
        start: Start,
        log: Log,
        on_change: Callable[["Slot"], None],
        attempts: int,
        silence_limit_s: float = STALL_TIMEOUT_S,
    ) -> None:
        self.name = name
        self.log = log
        self.state = STARTING
        self.started_at = time.monotonic()
        self.announcement = ""
        self.waiting_for = ""
        self.restarts = 0
        self.exit_code = 0
        self.cause = ""  # of its last exit, but not of a failed start after one, which is often a consequence
        self.last_lines = ""
        self.exits_in_a_row = 0
        self.last_launch_came_up = False
        self._start = start
        self._attempts = attempts
        self._silence_limit_s = silence_limit_s
        self._on_change = on_change
        self._ordered = asyncio.Event()

    def restart(self) -> None:
        """Stops the process gracefully, and starts it again without a pause."""
        self._ordered.set()

    @property
    def is_draining(self) -> bool:
        """Whether it is finishing its requests before a restart that was ordered."""
        return self.state == RESTARTING and self._ordered.is_set()

    async def run(self) -> None:
        while True:
            once = asyncio.create_task(self._run_once())
            try:
                await asyncio.shield(once)
            except asyncio.CancelledError:
                if not self.is_draining:  # or the process would take it for a second cancel, and be killed
                    once.cancel()
                with suppress(DisplacedError):
                    await once
                raise
            except DisplacedError as error:
                self.cause, self.last_lines = str(error), ""
                self.exits_in_a_row += self.state == STARTING  # its load may be what killed the machine
                self.last_launch_came_up &= self.state != STARTING
            if not self._ordered.is_set():
                await self._pause()
            if self._ordered.is_set():
                self._ordered.clear()
                self.exits_in_a_row = 0
            self.restarts += 1
            self.waiting_for = ""
            self.started_at = time.monotonic()
            self._enter(STARTING)

    async def _run_once(self) -> None:
        async with self._start(self._wait_for) as child:
            self._ordered.clear()  # an order that came while it waited is carried out by this start
            self.log, self.started_at = child.log, time.monotonic()
            self._wait_for("")
            await first_of(self._ordered.wait(), self._until_exit(child))
            if self._ordered.is_set():
                self.cause, self.last_lines = ORDERED_CAUSE, ""
                self._enter(RESTARTING)  # so that requests wait for it, even while it drains

    def _wait_for(self, what: str) -> None:
        if what != self.waiting_for or not what:
            self.waiting_for = what
            self._enter(PENDING if what else STARTING)

    async def _until_exit(self, child: Process) -> None:
        if announcement := await child.announcement():
            self.announcement = announcement
            self._enter(READY)
        up_at = time.monotonic()
        self.exit_code = await child.wait(self._silence_limit_s)
        if time.monotonic() - up_at > _STABLE_AFTER_S:
            self.exits_in_a_row = 0
        if announcement or not self.exits_in_a_row:
            silence = f"it gave no sign of life for {self._silence_limit_s:g} s"
            self.cause = silence if child.fell_silent else child.log.cause(self.exit_code)
            self.last_lines = child.log.last_lines()
        self.exits_in_a_row += 1
        self.last_launch_came_up = bool(announcement)

    async def _pause(self) -> None:
        hopeless = self.exits_in_a_row >= self._attempts or self.exit_code == UsageError.exit_code
        if hopeless and not self.announcement:
            self._enter(FAILED)
            await self._ordered.wait()
        else:
            self._enter(CRASH_LOOP if self.exits_in_a_row >= CRASH_LOOP_EXITS else RESTARTING)
            pause_s = _FIRST_PAUSE_S * 2 ** min(self.exits_in_a_row - 1, 10)
            await wait_up_to(self._ordered, min(pause_s, _LONGEST_PAUSE_S))

    def _enter(self, state: State) -> None:
        self.state = state
        self._on_change(self)
