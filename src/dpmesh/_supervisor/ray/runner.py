"""The actor that holds one bundle of a placement group, and runs one process on it."""

import asyncio
import os
import socket
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import ray

from dpmesh._net.address import Address, listening_socket
from dpmesh._process.child import Child, Command, running
from dpmesh._process.log import Log
from dpmesh._supervisor.local.gpus import VISIBLE, installed
from dpmesh._supervisor.local.shares import GpuShares
from dpmesh._supervisor.ray.requirements import Location
from dpmesh._tasks import first_of

_POLL_INTERVAL_S = 0.25


@dataclass(frozen=True)
class ProcessUpdate:
    """What an actor reports about its process: new output, readiness and its exit."""

    output: str = ""  # whole lines, since the last update
    offset: int = 0  # where they end
    announcement: str = ""
    fell_silent: bool = False
    exit_code: int | None = None  # set in the last update, once the process and its descendants are gone


def own_ip() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class Runner:
    """The Ray actor that runs one process on its node.

    The command comes in a call, since Ray keeps an actor's own arguments and shows its environment.
    """

    def __init__(self) -> None:
        self._update = ProcessUpdate()
        self._stopping = asyncio.Event()

    async def location(self) -> Location:
        ip, node_id = own_ip(), ray.get_runtime_context().get_node_id()
        with listening_socket(Address(ip, 0)) as probe:
            free = Address(ip, probe.getsockname()[1])
        return Location(node_id, socket.gethostname(), os.environ.get(VISIBLE, ""), free)

    async def start(self, command: Command | None, silence_limit_s: float | None, sharing: str) -> None:
        """With no command, it only keeps the bundle until it is stopped.

        `sharing` is the engine's name if others may use the same GPU, and so must not load at the same time.
        """
        self._folder = tempfile.TemporaryDirectory(prefix="dpmesh-")
        self._log = Log(Path(self._folder.name, "output"))
        work = self._run(command, silence_limit_s, sharing) if command else self._idle()
        self._task = asyncio.create_task(work)

    async def stop(self) -> None:
        self._stopping.set()

    async def update(self, last: ProcessUpdate) -> ProcessUpdate:
        """Waits until something has happened since `last`. A call whose answer was lost may be repeated."""
        while True:
            ended = self._task.done()
            output, offset = self._log.read(last.offset)
            if output or self._update.announcement != last.announcement:
                return replace(self._update, output=output, offset=offset)
            if ended:
                self._folder.cleanup()
                return replace(self._update, exit_code=self._task.result())
            await asyncio.wait([self._task], timeout=_POLL_INTERVAL_S)

    async def _idle(self) -> int:
        await self._stopping.wait()
        return 0

    async def _run(self, command: Command, silence_limit_s: float | None, sharing: str) -> int:
        async def watch(child: Child) -> int:
            self._update = ProcessUpdate(announcement=await child.announcement() or "")
            await turn.aclose()
            code = await child.wait(silence_limit_s)
            self._update = replace(self._update, fell_silent=child.fell_silent)
            return code

        async def take_turn() -> None:
            shares = GpuShares(sharing, installed())
            await turn.enter_async_context(shares.turn_to_load(os.environ.get(VISIBLE, "").split(",")))

        async with AsyncExitStack() as turn:
            if sharing:
                await first_of(take_turn(), self._stopping.wait())
            if self._stopping.is_set():
                return 0
            async with running(command, self._log) as child:
                return await first_of(watch(child), self._idle())
