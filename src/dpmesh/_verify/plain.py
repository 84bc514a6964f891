"""Runs plain `vllm serve` as the reference, with one replica's flags and on its devices."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import dropwhile

import psutil

from dpmesh._net.address import Address, listening_socket
from dpmesh._process.child import Command, running
from dpmesh._process.log import Log
from dpmesh._verify.check import CannotRun
from dpmesh._verify.completions import Completions
from dpmesh.v1.fleet_pb2 import ReplicaInfo

_SERVER = "vllm.entrypoints.launchers.api_server.entry"  # what `vllm serve` runs for one engine
_POLL_INTERVAL_S = 0.25
_STOP_LIMIT_S = 20.0


class PlainVllm:
    """Make it while the replica runs, and start it once the replica has freed its devices."""

    def __init__(self, model: str, replica: ReplicaInfo) -> None:
        process, self._name = psutil.Process(replica.pid), replica.models[0]
        _, *flags = dropwhile(lambda word: not word.startswith("--name="), process.cmdline())
        self._words = [f"--model={model}", *flags, "--served-model-name", self._name]
        self._env = {k: v for k, v in process.environ().items() if not k.startswith(("DPMESH_", "DPCTL_"))}

    @asynccontextmanager
    async def serving(self, log: Log, limit_s: float) -> AsyncIterator[Completions]:
        with listening_socket(Address("127.0.0.1", 0)) as free:
            address, key = Address(*free.getsockname()), secrets.token_urlsafe(32)
        words = [*self._words, f"--host={address.host}", f"--port={address.port}"]
        command = Command(_SERVER, words, self._env | {"VLLM_API_KEY": key}, _STOP_LIMIT_S)
        async with running(command, log) as child, Completions.at(str(address), key, self._name) as server:
            for _ in range(int(limit_s / _POLL_INTERVAL_S)):
                if (code := child.process.poll()) is not None:
                    raise CannotRun(f"plain vLLM cannot start: {log.cause(code)}")
                if await server.is_up():
                    break
                await asyncio.sleep(_POLL_INTERVAL_S)
            else:
                raise CannotRun(f"plain vLLM was not ready within {limit_s:.0f} s")
            yield server
