"""Makes sure that no process outlives its owner, since an orphaned engine would keep its GPU.

A guardian process watches the owner. It finds the owner's descendants by a variable in their environment,
which they keep through a change of parent, group or session.
"""

import os
import secrets
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_POLL_INTERVAL_S = 0.1
_TIDY_LIMIT_S = 2.0
_KILL_LIMIT_S = 30.0  # a process that is freeing a large GPU takes a while to go


class ProcessTree:
    """All the processes that inherit `environment`. They are killed on `end`, or when this process dies."""

    def __init__(self) -> None:
        mark = f"DPMESH_FAMILY_{secrets.token_hex(8)}"
        # Without SPT_NOENV, vLLM's process titles would overwrite the environment that other processes see.
        self.environment = {mark: "1", "SPT_NOENV": "1"}
        self._owner = os.getpid()
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", __file__, mark, str(self._owner)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def end(self) -> None:
        """Starts the killing. It does nothing in a fork of the owner."""
        assert self._guardian.stdin
        if os.getpid() == self._owner and not self._guardian.stdin.closed:
            with suppress(BrokenPipeError), self._guardian.stdin as pipe:
                pipe.write(b"\n")

    async def end_and_wait(self, child: "subprocess.Popen[bytes] | None") -> None:
        """Returns once every member is gone. `child` is the owner's own, which only it can reap."""
        import asyncio  # not at the top, which each guardian runs too

        self.end()
        if child:
            child.kill()
        while self._guardian.poll() is None or (child and child.poll() is None):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S / 10)


def _members(mark: str, owner: int) -> list[tuple[psutil.Process, bool]]:
    """The marked processes, and whether each is Python's resource tracker, which frees shared memory."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != owner and mark in process.environ():
                found.append((process, "resource_tracker" in " ".join(process.cmdline())))
    return found


def _guard(mark: str, owner: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A fork of the owner may hold the pipe open, so its end is not enough to go by.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], 5 * _POLL_INTERVAL_S)[0]:
        pass
    began, killed = time.monotonic(), set[psutil.Process]()
    while (age_s := time.monotonic() - began) < _KILL_LIMIT_S:
        members = _members(mark, owner)
        if not members and not any(map(_holds_memory, killed)):
            return
        for process, tidies in members:
            if not tidies or age_s > _TIDY_LIMIT_S:
                killed.add(process)
                with suppress(psutil.Error):
                    process.kill()
        time.sleep(_POLL_INTERVAL_S / 2)


def _holds_memory(process: psutil.Process) -> bool:
    """A dying process loses its environment before it closes its devices."""
    with suppress(psutil.Error):
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


if __name__ == "__main__":
    _guard(sys.argv[1], int(sys.argv[2]))
