"""Follows the scheduler's directory, and keeps the last one while the scheduler is away."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net import transport
from dpmesh._net.credentials import Credentials
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.operations_pb2_grpc import OperationsStub

RECONNECT_PAUSE_S = 0.25


class Directory:
    def __init__(
        self,
        scheduler: str,
        credentials: Credentials,
        on_change: Callable[[pb.Directory], None] = lambda directory: None,
        replica_address: str = "",
    ) -> None:
        self._scheduler = scheduler
        self._credentials = credentials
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
        async with transport.channel(self._scheduler, self._credentials) as channel:
            await self.follow(channel)

    async def follow(self, channel: grpc.aio.Channel) -> None:
        stub = OperationsStub(channel)
        call: grpc.aio.UnaryStreamCall[Any, pb.Directory]
        while True:
            if self._replica_address:
                call = stub.WatchOwnRoute(pb.OwnRouteRequest(address=self._replica_address))
            else:
                call = stub.WatchDirectory(pb.DirectoryRequest())
            try:
                async for directory in call:
                    self._take(directory)
                self.error = _errors.no_scheduler(self._scheduler)
            except grpc.aio.AioRpcError as error:
                self.error = _errors.from_scheduler_rpc(error, self._scheduler)
            finally:
                call.cancel()
            self.tried.set()
            await asyncio.sleep(RECONNECT_PAUSE_S)

    def _take(self, directory: pb.Directory) -> None:
        kept = self._routes if directory.settling else {}
        self._routes = kept | {route.replica_id: route for route in directory.routes}
        self.models.update(model for route in directory.routes for model in route.models)
        self.quarantined = frozenset(directory.quarantined)
        self.error, self._settling = None, directory.settling
        self._on_change(directory)
        self.tried.set()
