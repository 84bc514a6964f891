"""Runs one shim as several processes. Each serves both ports, and the kernel spreads the connections."""

import asyncio
import fcntl
import json
import logging
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._net.address import Address
from dpmesh._net.keys import KeyFile, checked_copy
from dpmesh._net.reloading import Reloading
from dpmesh._process.child import Command, spawned
from dpmesh._tasks import background, cancel_and_wait, first_of
from dpmesh.client._shim import listeners
from dpmesh.client._shim.counters import SharedCounters, cell_files

_log = logging.getLogger(__name__)
_VARIABLE = "DPMESH_SHIM_WORKER"
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it, in either case, when imported
_POLL_INTERVAL_S = 0.1
_START_LIMIT_S = 120.0
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0


@dataclass(frozen=True)
class WorkerConfig:
    """What one worker process of a shim is told by its parent."""

    parent: int
    folder: str  # for their metrics
    cell_files: Sequence[int]
    grpc: str
    index: int = 0

    @classmethod
    def own(cls) -> "WorkerConfig | None":
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def counters(self) -> SharedCounters:
        return SharedCounters(self.cell_files, self.index)

    async def die_with_parent(self) -> None:
        """Keeps the shared folder in being. If the parent is killed, it removes it and ends this worker."""
        while os.getppid() == self.parent:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            await asyncio.sleep(_POLL_INTERVAL_S)
        shutil.rmtree(self.folder, ignore_errors=True)
        signal.raise_signal(signal.SIGKILL)  # as a lone shim would be, which frees the ports


async def told_to_stop() -> None:
    """A second SIGTERM must not cut a worker's drain short: systemd sends one, and then the parent does."""
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
    await told.wait()


async def _keep_running(command: Command, config: WorkerConfig, is_up: asyncio.Event) -> int:
    """Runs one worker. Returns the exit code if its first start fails, and restarts it after that."""
    env = {**command.env, _VARIABLE: json.dumps(asdict(config)), METRICS_VARIABLE: config.folder}
    pause_s = _FIRST_PAUSE_S
    while True:
        os.makedirs(config.folder, 0o700, exist_ok=True)  # a cleaner may have taken it
        async with spawned(replace(command, env=env)) as child:
            if served := await first_of(child.announcement(), asyncio.sleep(_START_LIMIT_S)):
                is_up.set()
            else:
                child.process.kill()
            code = await child.wait(STALL_TIMEOUT_S)
        if not is_up.is_set():
            return code
        config.counters().forget()
        _log.warning("shim worker %d ended with code %d; starting it again", config.index, code)
        pause_s = _FIRST_PAUSE_S if served else min(2 * pause_s, _LONGEST_PAUSE_S)
        await asyncio.sleep(pause_s)


@asynccontextmanager
async def running(
    size: int, http: Sequence[socket.socket], grpc: Address, command: Command, keys: Reloading[KeyFile]
) -> AsyncIterator[SharedCounters]:
    """Enters when `size` copies of the command serve. Leaving drains them."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dpmesh-shim-"))
        stack.callback(os.close, held := os.open(folder, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_SH)  # or systemd's cleaner would take the older files in time
        # Bound and not listening, this keeps the port and gets no connections.
        holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in grpc.host else socket.AF_INET))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(grpc)
        config = WorkerConfig(os.getpid(), folder, stack.enter_context(cell_files(size)), str(grpc))
        if keys.value.text:  # the file itself may be a pipe
            copy = stack.enter_context(checked_copy(keys))
            await stack.enter_async_context(background(copy.follow(_log.warning)))
            command = replace(command, args=[*command.args, copy.flag], fds=[copy.fd])

        def worker(index: int) -> Coroutine[Any, Any, int]:
            own = http[index::size] or [http[index % len(http)]]  # another shim may have opened them
            env, fds = {**command.env, **listeners.environment(own)}, [each.fileno() for each in own]
            its_command = replace(command, env=env, fds=[*command.fds, *config.cell_files, *fds])
            return _keep_running(its_command, replace(config, index=index), are_up[index])

        are_up = [asyncio.Event() for _ in range(size)]
        tasks: list[asyncio.Task[int]] = []
        try:
            for indices in (range(1), range(1, size)):  # so that a mistake in the flags is reported once
                tasks += [asyncio.create_task(worker(index)) for index in indices]
                while not all(are_up[i].is_set() for i in indices):
                    for failed in (await asyncio.wait(tasks, timeout=_POLL_INTERVAL_S))[0]:
                        raise WorkerFailedError(failed.result())
            yield config.counters()
        finally:
            await cancel_and_wait(*tasks)


class WorkerFailedError(Exception):
    """A worker's first start failed. The argument is its exit code, and it has printed the cause."""
