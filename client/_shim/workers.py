"""Runs one shim as several processes. Each binds both ports, and the kernel spreads connections over them."""

import asyncio
import fcntl
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from dpmesh._net.address import Address, listening_socket
from dpmesh._net.gate import Gate
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._shim.counters import PULSES, SharedCounters
from dpmesh.v1.operations_pb2 import ApiKey, Directory

_log = logging.getLogger(__name__)
_VARIABLE = "DPMESH_SHIM_WORKER"
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it, in either case, when imported
_POLL_INTERVAL_S = 0.1
_SILENCE_LIMIT_S = 25.0
_START_LIMIT_S = 120.0
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 10.0


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker is told by its parent."""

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
        """The parent has read them for all, since its file may be a pipe."""
        return Directory.FromString(Path(self.folder, "keys").read_bytes()).keys

    async def pulse(self, counters: SharedCounters) -> None:
        """Tells the parent that this worker serves, and ends the worker if the parent is killed."""
        while os.getppid() == self.parent:
            counters.add(PULSES, 1)
            await asyncio.sleep(_POLL_INTERVAL_S)
        shutil.rmtree(self.folder, ignore_errors=True)
        signal.raise_signal(signal.SIGKILL)  # as a lone shim would be, which frees the ports


async def told_to_stop() -> None:
    """A second SIGTERM must not cut a worker's drain short: systemd sends one, and then the parent does."""
    told = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
    await told.wait()


class _Worker:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], config: WorkerConfig) -> None:
        self.is_up = asyncio.Event()
        self._command, self._env, self._config = command, env, config

    async def run(self) -> int:
        """Returns the exit code if the first start fails. Every later exit leads to a restart."""
        pause_s = _FIRST_PAUSE_S
        with closing(self._config.counters()) as counters:
            while True:
                code = await self._run_once(counters)
                if not self.is_up.is_set():
                    return code
                pause_s = _FIRST_PAUSE_S if counters.pulses() else min(2 * pause_s, _LONGEST_PAUSE_S)
                counters.forget()
                _log.warning("shim worker %d ended with code %d; starting it again", self._config.index, code)
                await asyncio.sleep(pause_s)

    async def _run_once(self, counters: SharedCounters) -> int:
        config = self._config
        env = {**self._env, _VARIABLE: json.dumps(asdict(config)), METRICS_VARIABLE: config.folder}
        # Popen uses vfork; an event loop's spawn would run gRPC's fork handlers. Only the parent gets Ctrl-C.
        process = subprocess.Popen(self._command, env=env, start_new_session=True)  # noqa: ASYNC220
        try:
            return await self._watch(process, counters)
        except asyncio.CancelledError:
            process.terminate()
            await self._watch(process, counters)  # it drains, unless a second signal cancels this too
            raise
        finally:
            process.kill()
            process.wait()

    async def _watch(self, process: "subprocess.Popen[bytes]", counters: SharedCounters) -> int:
        pulses, silent_s = 0, 0.0  # counted in turns of this loop, so that a pause here is not the worker's
        while (code := process.poll()) is None:
            await asyncio.sleep(_POLL_INTERVAL_S)
            silent_s += _POLL_INTERVAL_S
            if (heard := counters.pulses()) != pulses:
                pulses, silent_s = heard, 0.0
                self.is_up.set()
            elif silent_s > (_SILENCE_LIMIT_S if pulses else _START_LIMIT_S):
                process.kill()
        return code


@asynccontextmanager
async def running(
    size: int, listen: Sequence[Address], words: Sequence[str], gate: Gate
) -> AsyncIterator[list[Address]]:
    """Enters, with the bound addresses, when `size` copies of `python WORDS` serve. Leaving drains them."""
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
        env = {**os.environ, **gate.credentials.environment()}
        workers = [
            _Worker([sys.executable, *words], env, replace(config, index=index)) for index in range(size)
        ]
        tasks: list[asyncio.Task[int]] = []
        try:
            for batch in (workers[:1], workers[1:]):  # so that a mistake in the flags is reported once
                tasks += [asyncio.create_task(worker.run()) for worker in batch]
                while not all(worker.is_up.is_set() for worker in batch):
                    for failed in (await asyncio.wait(tasks, timeout=_POLL_INTERVAL_S))[0]:
                        raise WorkerFailedError(failed.result())
            yield [address._replace(port=port) for address, port in zip(listen, config.ports, strict=True)]
        finally:
            await cancel_and_wait(*tasks)


class WorkerFailedError(Exception):
    """Its argument is the worker's exit code. The worker has said why."""
