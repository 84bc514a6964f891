"""Keeps one process running: restarts it after a pause, and gives up on one that cannot start."""

import asyncio
import time
from collections.abc import Callable
from enum import Enum, auto

from dpmesh._errors import UsageError
from dpmesh.replica._supervisor.child import Command, running
from dpmesh.replica._supervisor.log import Log

START_ATTEMPTS = 3
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
_STABLE_AFTER_S = 60.0


class State(Enum):
    """STARTING leads to any other state, UP to RESTARTING, and RESTARTING to STARTING. FAILED is final."""

    STARTING = auto()
    UP = auto()
    RESTARTING = auto()
    FAILED = auto()


class Slot:
    def __init__(
        self, name: str, command: Command, log: Log, on_change: Callable[["Slot"], None], attempts: int
    ) -> None:
        self.name = name
        self.command = command
        self.log = log
        self.attempts = attempts  # failed starts in a row before it gives up
        self.state = State.STARTING
        self.started_at = time.monotonic()
        self.announcement = ""
        self.restarts = 0
        self.exit_code = 0
        self.cause = ""
        self.last_lines = ""
        self._on_change = on_change

    async def run(self) -> None:
        """Returns when it has failed."""
        failed_starts, pause_s = 0, _FIRST_PAUSE_S
        while True:
            async with running(self.command, self.log) as child:
                announcement = await child.announcement()
                if announcement:
                    self.announcement = announcement
                    self._enter(State.UP)
                up_at = time.monotonic()
                self.exit_code = await child.wait()
            self.cause, self.last_lines = self.log.cause(self.exit_code), self.log.last_lines()
            failed_starts = 0 if announcement else failed_starts + 1
            if failed_starts >= self.attempts or (failed_starts and self.exit_code == UsageError.exit_code):
                return self._enter(State.FAILED)
            if announcement and time.monotonic() - up_at > _STABLE_AFTER_S:
                pause_s = _FIRST_PAUSE_S
            self._enter(State.RESTARTING)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            self.restarts += 1
            self.started_at = time.monotonic()
            self._enter(State.STARTING)

    def _enter(self, state: State) -> None:
        self.state = state
        self._on_change(self)
