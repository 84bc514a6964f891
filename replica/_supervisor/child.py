"""One child process in a process group of its own, which never outlives this object's block."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import psutil

from dpmesh._lifeline import FD_VARIABLE
from dpmesh.replica._supervisor.log import Log

_POLL_INTERVAL_S = 0.05
_KILL_LIMIT_S = 10.0


@dataclass(frozen=True)
class Command:
    module: str
    args: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    stop_limit_s: float = 5.0


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]", lifeline: socket.socket, log: Log) -> None:
        self._process = process
        self._lifeline = lifeline
        self._log = log

    async def announcement(self) -> str | None:
        """What the child says once it is up, or None if it exits first."""
        with suppress(ConnectionError):
            return (
                await asyncio.get_running_loop().sock_recv(self._lifeline, 65536)
            ).decode().strip() or None
        return None

    async def wait(self) -> int:
        while (code := self._process.poll()) is None:
            self._log.rotate_if_large()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return code


@asynccontextmanager
async def running(command: Command, log: Log) -> AsyncIterator[Child]:
    """Leaving sends SIGTERM, and SIGKILL to the whole group after the limit or a second cancel."""
    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        with theirs, log.open_for_child() as output:
            # Popen uses vfork. An event loop's own spawn forks, which runs gRPC's fork handlers.
            process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", "-u", "-m", command.module, *command.args],
                env={**os.environ, **command.env, FD_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops things in order
            )
        child = Child(process, ours, log)
        try:
            yield child
        finally:
            try:
                process.terminate()
                with suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), command.stop_limit_s)
            finally:
                await _kill_group(process.pid)
                process.poll()


async def _kill_group(group: int) -> None:
    """Returns once its processes are gone, and with them their GPU memory."""
    with suppress(ProcessLookupError, TimeoutError):
        async with asyncio.timeout(_KILL_LIMIT_S):
            os.killpg(group, signal.SIGKILL)
            while any(_alive_in(group, pid) for pid in psutil.pids()):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL_S)


def _alive_in(group: int, pid: int) -> bool:
    with suppress(OSError, psutil.Error):
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
