"""Follows the scheduler's directory, and keeps the last one while the scheduler is away."""

import asyncio
from collections.abc import AsyncIterable, Callable
from typing import Any

import grpc

from dpmesh._errors import MeshError
from dpmesh._net.connection import SchedulerConnection
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.operations_pb2_grpc import OperationsStub


class Directory:
    """A local copy of the scheduler's list of ready replicas and quarantined requests."""

    def __init__(
        self,
        scheduler: SchedulerConnection,
        on_change: Callable[[pb.Directory], None],
        replica_address: str = "",
    ) -> None:
        self._scheduler = scheduler
        self._on_change = on_change
        self._replica_address = replica_address
        self._routes: dict[str, pb.Route] = {}
        self._settling = False
        self.tried = asyncio.Event()  # the first attempt has succeeded or failed
        self.error: MeshError | None = None  # why the scheduler is not being heard now
        self.models: set[str] = set()  # all that it has seen served
        self.quarantined: frozenset[int] = frozenset()

    @property
    def is_current(self) -> bool:
        """Whether a replica that the scheduler does not list is really gone."""
        return not self.error and not self._settling

    def routes(self, model: str | None = None) -> list[pb.Route]:
        if model == "" and len({route.models[0] for route in self._routes.values()}) == 1:
            model = None
        return [route for route in self._routes.values() if model is None or model in route.models]

    async def run(self) -> None:
        await self._scheduler.keep_calling(self._watch, self._follow, self._lose)

    def _watch(self, channel: grpc.aio.Channel) -> "grpc.aio.UnaryStreamCall[Any, pb.Directory]":
        if self._replica_address:
            return OperationsStub(channel).WatchOwnRoute(pb.OwnRouteRequest(address=self._replica_address))
        return OperationsStub(channel).WatchDirectory(pb.DirectoryRequest())

    def _lose(self, error: MeshError) -> None:
        self.error = error
        self.tried.set()

    async def _follow(self, directories: AsyncIterable[pb.Directory]) -> None:
        async for directory in directories:
            kept = self._routes if directory.settling else {}
            self._routes = kept | {route.replica_id: route for route in directory.routes}
            self.models.update(model for route in directory.routes for model in route.models)
            self.quarantined = frozenset(directory.quarantined)
            self.error, self._settling = None, directory.settling
            self._on_change(directory)
            self.tried.set()
