"""Starts child processes, hears their signs of life, and stops them when their block ends."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dpmesh._process.liveness import FD_VARIABLE
from dpmesh._process.log import Log
from dpmesh._process.tree import ProcessTree
from dpmesh._tasks import first_of

_POLL_INTERVAL_S = 0.05


@dataclass(frozen=True)
class Command:
    """A Python module to run as a child process, and how long it gets to stop."""

    module: str
    args: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    stop_limit_s: float = 5.0
    fds: Sequence[int] = ()  # of this process, for the child to inherit


class Child:
    """A running child process, and the parent's end of its liveness socket."""

    def __init__(self, process: "subprocess.Popen[bytes]", liveness: socket.socket, log: Log) -> None:
        self.process = process
        self._liveness = liveness
        self.log = log
        self._terminated = False
        self.fell_silent = False
        self.on_notice: Callable[[str], None] = lambda line: None  # for each line after its announcement

    async def announcement(self) -> str | None:
        """What the child says once it is up, or None if it exits first."""
        while True:
            exited = self.process.poll() is not None
            if (heard := self._listen()) or exited:
                return heard.decode().strip() or None
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def wait(self, silence_limit_s: float | None = None) -> int:
        """Kills a child whose pulse stops for that long."""
        silent_s = 0.0  # counted in turns of this loop, so that a pause of this process is not the child's
        while (code := self.process.poll()) is None:
            silent_s = 0.0 if (heard := self._listen()) else silent_s + _POLL_INTERVAL_S
            if notice := heard.strip():
                self.on_notice(notice.decode(errors="replace"))
            if silence_limit_s and silent_s > silence_limit_s:
                self.fell_silent = True
                self.process.kill()
            self.log.rotate_if_large()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return code

    async def send(self, data: bytes) -> None:
        with suppress(ConnectionError):  # it has exited, which whoever listens will find
            await asyncio.get_running_loop().sock_sendall(self._liveness, data)

    async def lines(self) -> AsyncIterator[bytes]:
        """Each line that it sends until it exits, for a child that has more to say than that it is up."""
        unfinished = b""
        while True:
            exited, heard = self.process.poll() is not None, self._listen()
            *lines, unfinished = (unfinished + heard).split(b"\n")
            for line in lines:
                yield line
            if exited and not heard:
                return
            await asyncio.sleep(_POLL_INTERVAL_S)

    def terminate(self) -> None:
        if not self._terminated:  # a second signal would cut its drain short
            self._terminated = True
            self.process.terminate()

    def _listen(self) -> bytes:
        with suppress(BlockingIOError, ConnectionError):
            return self._liveness.recv(65536)
        return b""


@asynccontextmanager
async def spawned(command: Command, log: Log | None = None) -> AsyncIterator[Child]:
    """Starts a child that needs no guardian. Leaving sends SIGTERM, and SIGKILL after the limit or a cancel.

    Without a log, it shares this process's output.
    """
    ours, theirs = socket.socketpair()
    with ours:
        ours.setblocking(False)
        with theirs, log.open_for_child() if log else nullcontext() as output:
            # Popen uses vfork. An event loop's own spawn forks, which runs gRPC's fork handlers.
            process = subprocess.Popen(  # noqa: ASYNC220
                [sys.executable, "-P", "-u", "-m", command.module, *command.args],
                env={**os.environ, **command.env, FD_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno(), *command.fds],
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops things in order
            )
        child = Child(process, ours, log or Log(Path(os.devnull)))
        try:
            yield child
        finally:
            child.terminate()
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), command.stop_limit_s)
            finally:
                process.kill()


@asynccontextmanager
async def running(command: Command, log: Log) -> AsyncIterator[Child]:
    """Like `spawned`, and it ends only once all descendants are gone too, and with them their GPU memory."""
    tree, child = ProcessTree(), None
    try:
        async with spawned(replace(command, env={**command.env, **tree.environment}), log) as child:
            yield child
    finally:
        await tree.end_and_wait(child.process if child else None)


class Children:
    """A group of child processes, which is up when all are and has exited when the first has."""

    def __init__(self, children: Sequence[Child], on_up: Callable[[], Awaitable[object]]) -> None:
        self._children = children
        self._on_up = on_up
        self.log, self.fell_silent = children[0].log, False

    async def announcement(self) -> str | None:
        heard: list[str] = []

        async def listen(child: Child) -> None:
            if announcement := await child.announcement():
                heard.append(announcement)
                if len(heard) < len(self._children):
                    await child.wait()

        await first_of(*map(listen, self._children))
        if len(heard) < len(self._children):
            return None
        await self._on_up()
        return " ".join(heard)

    async def wait(self, silence_limit_s: float | None = None) -> int:
        async def end(child: Child) -> tuple[int, Child]:
            return await child.wait(silence_limit_s), child

        code, first = await first_of(*map(end, self._children))
        self.log, self.fell_silent = first.log, first.fell_silent
        return code


@asynccontextmanager
async def running_together(
    commands: Sequence[tuple[Command, Log]], on_up: Callable[[], Awaitable[object]]
) -> AsyncIterator[Children]:
    """Like `running`, and all are told to stop at the same moment."""
    async with AsyncExitStack() as stack:
        children = [await stack.enter_async_context(running(*each)) for each in commands]
        try:
            yield Children(children, on_up)
        finally:
            for child in children:
                child.terminate()
