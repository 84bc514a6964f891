"""A mesh of one model that belongs to this process: only it has the token, and the mesh dies with it."""

import asyncio
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, NoReturn

from dpmesh._errors import ERROR_PREFIX, StartError, UsageError, printable
from dpmesh._net.credentials import Credentials
from dpmesh._process.family import Family
from dpmesh._tasks import background, wait_up_to
from dpmesh.client._client import Client

EVENT_PREFIX = "dpmesh event: "
_DPCTL = "dpmesh._cli"
_OTHER_MESHES_KEYS = {"DPCTL_API_KEYS": "", "VLLM_API_KEY": ""}
_STALL_TIMEOUT_S = 300  # a first use of a feature can compile for a minute, and nobody is waiting on a token
_STOP_LIMIT_S = 5.0
_POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class Launch:
    model: str
    name: str | None
    engine: str
    replicas: int | None
    gpus: str | None
    flags: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    log_dir: str | None = None
    ray_address: str | None = None
    ray_resources: Mapping[str, float] | None = None

    def words(self) -> list[str]:
        given = {"name": self.name, "engine": self.engine, "replicas": self.replicas, "gpus": self.gpus}
        own = [f"--{name}={value}" for name, value in given.items() if value is not None]
        own += ["--private", "--drain-timeout=0"]
        if self.ray_address is not None:
            own.append(f"--ray-address={self.ray_address}")
            own.append(f"--ray-resources={json.dumps(dict(self.ray_resources or {}))}")
        elif self.ray_resources is not None:
            raise UsageError("Ray's resources need a Ray address, such as auto")
        else:
            own.append("--listen=127.0.0.1:0")
        command = ["up"] if self.ray_address is None else ["ray", "up"]
        return [*command, self.model, f"--stall-timeout={_STALL_TIMEOUT_S}", *self.flags, *own]


class PrivateMesh:
    """What the supervisor says: events for this class, its last error, and news for the user."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.client: Client
        self.scheduler = ""
        self.troubled = False  # some process has died, so the logs are worth keeping
        self._process = process
        self._ready = self._settled = False
        self._error = "the mesh stopped unexpectedly"
        self._changed = asyncio.Event()
        self.ended = asyncio.Event()

    async def wait_ready(self, *, all_replicas: bool) -> None:
        """With `all_replicas`, until each is either ready or given up on."""
        while not (self._settled if all_replicas else self._ready):
            if self.ended.is_set():
                await self.raise_at_end()
            self._changed.clear()
            await self._changed.wait()

    async def raise_at_end(self) -> NoReturn:
        await self.ended.wait()
        raise (UsageError if self._process.poll() == UsageError.exit_code else StartError)(self._error)

    async def listen(self, pipe: IO[bytes]) -> None:
        reader = asyncio.StreamReader(limit=1 << 20)
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
        try:
            async for line in reader:
                self._hear(line.decode(errors="replace").rstrip())
            while self._process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL_S)
            self.ended.set()
            self._changed.set()
        finally:
            transport.close()

    def _hear(self, line: str) -> None:
        if line.startswith(EVENT_PREFIX):
            event: dict[str, Any] = json.loads(line.removeprefix(EVENT_PREFIX))
            self.scheduler, self._ready, self._settled = event["scheduler"], event["ready"], event["settled"]
            self.troubled |= event["troubled"]
            self._changed.set()
        elif line.startswith(ERROR_PREFIX):
            self._error = line.removeprefix(ERROR_PREFIX).partition(" (see `dpctl ")[0]
        else:
            with suppress(OSError, ValueError):  # a closed stream
                print(printable(line), file=sys.stderr, flush=True)


@asynccontextmanager
async def private_mesh(launch: Launch, *, all_replicas: bool) -> AsyncIterator[PrivateMesh]:
    """Enters when a replica is ready, or all are. Leaving returns when every process is gone."""
    token, family, process = secrets.token_urlsafe(32), Family(), None
    log_dir = launch.log_dir or tempfile.mkdtemp(prefix="dpmesh-")
    keep_logs = bool(launch.log_dir)
    try:
        own = {**_OTHER_MESHES_KEYS, **Credentials(token).environment(), **family.environment}
        process = subprocess.Popen(  # noqa: ASYNC220  An event loop's own spawn can fork, which gRPC minds.
            [sys.executable, "-P", "-u", "-m", _DPCTL, *launch.words(), f"--log-dir={log_dir}"],
            env={**os.environ, **launch.env, **own},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C cancels a call, and must leave the model loaded
        )
        assert process.stdout
        mesh = PrivateMesh(process)
        async with background(mesh.listen(process.stdout)):
            try:
                await mesh.wait_ready(all_replicas=all_replicas)
                async with Client._with(mesh.scheduler, Credentials(token)) as mesh.client:
                    yield mesh
            finally:
                keep_logs |= mesh.troubled or process.poll() not in (None, UsageError.exit_code)
                process.terminate()
                await wait_up_to(mesh.ended, _STOP_LIMIT_S)
    finally:
        await family.end_and_wait(process)
        if not keep_logs:
            shutil.rmtree(log_dir, ignore_errors=True)
