"""Answers /v1/models for the whole mesh."""

import time
from typing import Any

from aiohttp import web

from dpmesh._errors import MeshError
from dpmesh._net.directory import Directory
from dpmesh.client._control import Control
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND
from dpmesh.v1.fleet_pb2 import ModelStatus

_ALLOWED = ("sampling", "logprobs", "view")  # what vLLM's model card says of every model
_NOT_ALLOWED = ("create_engine", "search_indices", "fine_tuning")


async def known_models(control: Control, directory: Directory) -> list[ModelStatus]:
    """The scheduler's word, or while it is away or new, the replicas that were last known."""
    try:
        if directory.error:
            raise MeshError(directory.error.reason, directory.error.message)
        if (status := await control.status()) or directory.is_current:
            return status
    except MeshError:
        if not directory.routes():
            raise
    names = {route.models[0]: route.models[1:] for route in directory.routes()}
    return [ModelStatus(model=name, aliases=names[name], ready_replicas=1) for name in sorted(names)]


class ModelRoutes:
    """The handlers that list every name that the mesh serves."""

    def __init__(self, control: Control, directory: Directory) -> None:
        self._control = control
        self._directory = directory
        self._started_at = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/models", self._models), web.get("/v1/models/{name:.+}", self._model)]

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": await self._cards()})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        for card in await self._cards():
            if card["id"] == name:
                return web.json_response(card)
        raise MeshError(MODEL_NOT_FOUND, f"model {name!r} does not exist")

    async def _cards(self) -> list[dict[str, Any]]:
        permission = {"id": "modelperm-dpmesh", "object": "model_permission", "created": self._started_at}
        permission |= {f"allow_{use}": use in _ALLOWED for use in (*_ALLOWED, *_NOT_ALLOWED)}
        permission |= {"organization": "*", "group": None, "is_blocking": False}
        common = {"object": "model", "created": self._started_at, "owned_by": "dpmesh", "parent": None}
        common |= {"permission": [permission]}
        return [
            {"id": name, **common, "root": status.model, "max_model_len": status.max_model_len or None}
            for status in await known_models(self._control, self._directory)
            for name in (status.model, *status.aliases)
        ]
