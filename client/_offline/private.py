"""A mesh of one model that belongs to this process: only it has the token, and the mesh dies with it."""

import asyncio
import json
import pickle
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

from dpmesh._config.mesh import MeshConfig
from dpmesh._errors import MeshError, StartError, UsageError, printable
from dpmesh._net.credentials import Credentials
from dpmesh._process.child import Child, Command, running
from dpmesh._process.log import Log, log_folder
from dpmesh._tasks import background, first_of
from dpmesh.client._client import Client

_SUPERVISOR = "dpmesh._supervisor.private"  # which describes the events that it sends


class PrivateMesh:
    """The state of a private mesh, as its supervisor's events tell it."""

    client: Client

    def __init__(self, supervisor: Child, token: str) -> None:
        self.token = token
        self.scheduler = self.shim = ""  # it has a shim only if its config asks for one
        self.troubled = False  # some process has died, so the logs are worth keeping
        self._supervisor = supervisor
        self._ready = self._settled = False
        self._failure: StartError | None = None  # set once the supervisor has exited
        self._changed = asyncio.Event()

    async def wait_ready(self, *, all_replicas: bool) -> None:
        """With `all_replicas`, it waits until each is either ready or given up on."""
        while not (self._settled if all_replicas else self._ready):
            await self._next_change()

    async def while_up(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs the work, or raises StartError with the reason why the mesh ended."""
        try:
            await first_of(work, self._raise_at_end())
        except MeshError:
            if self._supervisor.process.poll() is None:
                raise
            await self._raise_at_end()  # a call can fail before `listen` has seen the exit

    async def _raise_at_end(self) -> NoReturn:
        while True:
            await self._next_change()

    async def _next_change(self) -> None:
        if self._failure:
            raise self._failure
        self._changed.clear()
        await self._changed.wait()

    async def listen(self) -> None:
        error = ""
        async for line in self._supervisor.lines():
            match json.loads(line):
                case ["replicas", *state]:
                    self.scheduler, self.shim, self._ready, self._settled, self.troubled = state
                    self._changed.set()
                case ["notice", text]:
                    with suppress(OSError, ValueError):  # a closed stream
                        print(printable(text), file=sys.stderr, flush=True)
                case ["error", text]:
                    error = text
        code, log = await self._supervisor.wait(), self._supervisor.log
        kind = UsageError if code == UsageError.exit_code else StartError
        self.troubled |= kind is StartError
        self._failure = kind(error or f"the mesh stopped unexpectedly: {log.cause(code)} (see {log.path})")
        self._changed.set()


@asynccontextmanager
async def private_mesh(
    config: MeshConfig, env: Mapping[str, str], *, all_replicas: bool
) -> AsyncIterator[PrivateMesh]:
    """Enters when a replica is ready, or all are. Leaving returns when every process is gone."""
    token, folder, mesh = secrets.token_urlsafe(32), log_folder(config.log_dir), None
    credentials = Credentials(token)
    try:
        async with AsyncExitStack() as stack:
            starting = running(Command(_SUPERVISOR, [], env), Log(folder / "supervisor.log"))
            mesh = PrivateMesh(supervisor := await stack.enter_async_context(starting), token)
            await supervisor.send(pickle.dumps(replace(config, credentials=credentials, log_dir=str(folder))))
            await stack.enter_async_context(background(mesh.listen()))
            await mesh.wait_ready(all_replicas=all_replicas)
            mesh.client = await stack.enter_async_context(Client._with(mesh.scheduler, credentials))
            yield mesh
    finally:
        if not (config.log_dir or (mesh and mesh.troubled)):
            shutil.rmtree(folder, ignore_errors=True)
