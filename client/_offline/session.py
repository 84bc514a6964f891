"""An `LLM`'s connection to its mesh, private or shared. It lives on the bridge's event loop."""

import asyncio
import json
import logging
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

from dpmesh._config.mesh import MeshConfig
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._net.credentials import Tls
from dpmesh._routes import OFFLINE_MODEL
from dpmesh._tasks import first_of
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._batch.fleet import ready_models
from dpmesh.client._client import Client
from dpmesh.client._offline.model import ServedModel
from dpmesh.client._offline.private import PrivateMesh, private_mesh
from dpmesh.client._offline.translation import TokenTexts
from dpmesh.v1.error_pb2 import INVALID_REQUEST, MODEL_NOT_FOUND, NO_REPLICA

_log = logging.getLogger("dpmesh")


class Session:
    """An `LLM`'s open client, with its private mesh if it has one."""

    def __init__(
        self, stack: AsyncExitStack, client: Client, served: ServedModel, mesh: PrivateMesh | None
    ) -> None:
        self.client = client
        self.served = served
        self.translates = not served.description  # its requests go to the OpenAI routes
        self.token_texts = TokenTexts(client, served)
        self._stack = stack
        self._mesh = mesh
        self._closed = asyncio.Event()

    @classmethod
    async def start(cls, config: MeshConfig, env: Mapping[str, str]) -> Self:
        try:
            async with AsyncExitStack() as stack:
                all_replicas = config.ray_address is None  # a cluster may never have room for them all
                mesh = await stack.enter_async_context(private_mesh(config, env, all_replicas=all_replicas))
                served = await _served_model(mesh.client, "", private=True)
                return cls(stack.pop_all(), mesh.client, served, mesh)
        except StartError as error:
            raise (ValueError if isinstance(error, UsageError) else RuntimeError)(str(error)) from None

    @classmethod
    async def join(cls, model: str, scheduler: str | None, token: str | None, tls: Tls | None) -> Self:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(Client(scheduler, token=token, tls=tls))
            served = await _served_model(client, model, private=False)
            return cls(stack.pop_all(), client, served, None)

    async def close(self) -> None:
        self._closed.set()
        await self._stack.aclose()

    def begin_translating(self) -> None:
        """For a mesh in which only some replicas have the offline routes. Any of them may get a request."""
        if not self.translates:
            _log.warning("dpmesh: a replica is attached or older, so this LLM now uses the OpenAI routes")
        self.translates = True

    def check_open(self) -> None:
        if self._closed.is_set():
            raise RuntimeError(f"the LLM of {self.served.model!r} is closed")

    async def while_open(self, work: Coroutine[Any, Any, None]) -> None:
        """Cuts the work short if the LLM is closed, or its private mesh gives up."""
        try:
            await first_of(self._closing(), self._mesh.while_up(work) if self._mesh else work)
        except StartError as error:
            raise MeshError(NO_REPLICA, str(error)) from None

    async def _closing(self) -> None:
        await self._closed.wait()
        self.check_open()


async def _served_model(client: Client, name: str, *, private: bool) -> ServedModel:
    served = await ready_models(client, name)
    found = [model for model in served if not name or name in (model.model, *model.aliases)]
    if len(found) != 1:
        names = ", ".join(repr(model.model) for model in served) or "no model"
        problem = f"model {name!r} does not exist" if name else "name a model"
        raise MeshError(MODEL_NOT_FOUND, f"{problem}: the mesh serves {names}")
    model = ServedModel(name or found[0].model, found[0].max_model_len, loads_adapters=private)

    async def learn(_: None, reply: BatchReply) -> None:
        if not reply.error:
            model.description = json.loads(reply.body)
        elif reply.error.reason != INVALID_REQUEST:  # which a replica without the route gives
            raise reply.error

    await Dispatcher(client).run([BatchRequest(None, OFFLINE_MODEL.path, b"{}", model.model)], learn)
    return model
