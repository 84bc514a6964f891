"""Runs one shim as several processes. Each binds both ports, and the kernel spreads connections over them."""

import asyncio
import fcntl
import json
import logging
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._net.address import Address, listening_socket
from dpmesh._net.gate import Gate
from dpmesh._process.child import Command, spawned
from dpmesh._tasks import cancel_and_wait, first_of
from dpmesh.client._shim.counters import SharedCounters
from dpmesh.v1.operations_pb2 import ApiKey, Directory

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
    folder: str
    size: int
    host: str
    ports: Sequence[int]
    index: int = 0

    @classmethod
    def own(cls) -> "WorkerConfig | None":
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def counters(self) -> SharedCounters:
        return SharedCounters(Path(self.folder), self.size, self.index)

    def keys(self) -> Sequence[ApiKey]:
        """The API keys. The parent has read them for all workers, since its file may be a pipe."""
        return Directory.FromString(Path(self.folder, "keys").read_bytes()).keys

    async def die_with_parent(self) -> None:
        """Ends this worker, and removes the shared folder, if the parent is killed."""
        while os.getppid() == self.parent:  # noqa: ASYNC110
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
        async with spawned(replace(command, env=env)) as child:
            if served := await first_of(child.announcement(), asyncio.sleep(_START_LIMIT_S)):
                is_up.set()
            else:
                child.process.kill()
            code = await child.wait(STALL_TIMEOUT_S)
        if not is_up.is_set():
            return code
        with closing(config.counters()) as counters:
            counters.forget()
        _log.warning("shim worker %d ended with code %d; starting it again", config.index, code)
        pause_s = _FIRST_PAUSE_S if served else min(2 * pause_s, _LONGEST_PAUSE_S)
        await asyncio.sleep(pause_s)


@asynccontextmanager
async def running(
    size: int, listen: Sequence[Address], command: Command, gate: Gate
) -> AsyncIterator[list[Address]]:
    """Enters, with the bound addresses, when `size` copies of the command serve. Leaving drains them."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dpmesh-shim-"))
        stack.callback(os.close, held := os.open(folder, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_SH)  # or systemd's cleaner would take the older files in time
        with listening_socket(listen[0]) as first, listening_socket(listen[1]) as second:
            found = [(probe.family, probe.getsockname()) for probe in (first, second)]
        for family, address in found:  # bound and not listening, these keep the ports and get no connections
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            holder.bind(address)
        config = WorkerConfig(os.getpid(), folder, size, found[0][1][0], [address[1] for _, address in found])
        Path(folder, "keys").write_bytes(Directory(keys=gate.keys.values()).SerializeToString())  # noqa: ASYNC240
        are_up = [asyncio.Event() for _ in range(size)]
        tasks: list[asyncio.Task[int]] = []
        try:
            for indices in (range(1), range(1, size)):  # so that a mistake in the flags is reported once
                workers = (_keep_running(command, replace(config, index=i), are_up[i]) for i in indices)
                tasks += map(asyncio.create_task, workers)
                while not all(are_up[i].is_set() for i in indices):
                    for failed in (await asyncio.wait(tasks, timeout=_POLL_INTERVAL_S))[0]:
                        raise WorkerFailedError(failed.result())
            yield [address._replace(port=port) for address, port in zip(listen, config.ports, strict=True)]
        finally:
            await cancel_and_wait(*tasks)


class WorkerFailedError(Exception):
    """A worker's first start failed. The argument is its exit code, and it has printed the cause."""
