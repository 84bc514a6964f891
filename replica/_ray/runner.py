"""The actor that holds one bundle of a placement group, and runs one process on it."""

import asyncio
import os
import socket
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from dpmesh._address import Address, listening_socket
from dpmesh._tasks import first_of
from dpmesh.replica._ray.unit import Site
from dpmesh.replica._supervisor.child import Child, Command, running
from dpmesh.replica._supervisor.gpus import VISIBLE
from dpmesh.replica._supervisor.log import Log

_POLL_INTERVAL_S = 0.25


@dataclass(frozen=True)
class News:
    output: str = ""  # whole lines, since the last news
    announcement: str = ""
    fell_silent: bool = False
    exit_code: int | None = None  # set in the last news, once the process and its descendants are gone


def own_ip() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class Runner:
    """The command comes in a call, since Ray keeps an actor's own arguments and shows its environment."""

    def __init__(self) -> None:
        self._news = self._told = News()
        self._stopping = asyncio.Event()
        self._offset = 0

    async def site(self) -> Site:
        ip, node_id = own_ip(), ray.get_runtime_context().get_node_id()
        with listening_socket(Address(ip, 0)) as probe:
            free = Address(ip, probe.getsockname()[1])
        return Site(node_id, socket.gethostname(), os.environ.get(VISIBLE, ""), free)

    async def start(self, command: Command | None, silence_limit_s: float | None) -> None:
        """With no command, it only keeps the bundle until it is stopped."""
        self._folder = tempfile.TemporaryDirectory(prefix="dpmesh-")
        self._log = Log(Path(self._folder.name, "output"))
        self._task = asyncio.create_task(self._run(command, silence_limit_s) if command else self._idle())

    async def stop(self) -> None:
        self._stopping.set()

    async def news(self) -> News:
        """Waits until there is some."""
        while True:
            ended = self._task.done()
            output, self._offset = self._log.read(self._offset)
            if output or self._news != self._told:
                self._told = self._news
                return replace(self._news, output=output)
            if ended:
                self._folder.cleanup()
                return replace(self._news, exit_code=self._task.result())
            await asyncio.wait([self._task], timeout=_POLL_INTERVAL_S)

    async def _idle(self) -> int:
        await self._stopping.wait()
        return 0

    async def _run(self, command: Command, silence_limit_s: float | None) -> int:
        async def watch(child: Child) -> int:
            self._news = News(announcement=await child.announcement() or "")
            code = await child.wait(silence_limit_s)
            self._news = replace(self._news, fell_silent=child.fell_silent)
            return code

        async with running(command, self._log) as child:
            return await first_of(watch(child), self._idle())
