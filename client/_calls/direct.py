"""Sends an HTTP request to particular replicas, with no scheduler and no second try."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh._headers import Headers
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import HttpRequest, Start


class HttpAnswer(NamedTuple):
    """One replica's whole HTTP reply."""

    status: int
    content_type: str
    headers: Headers
    body: bytes


async def ask(router: Router, replica: Route, start: Start, limit_s: float | None) -> HttpAnswer:
    """The request takes no slot of the replica's, and does not wait for one."""
    start.request_id = start.request_id or _requests.new_request_id()
    start.demand.CopyFrom(Demand(sequences=0))
    async with calling(router, "", start, limit_s, only=replica) as call:
        return HttpAnswer(
            call.status, call.content_type, call.headers, b"".join([part async for part in call])
        )


async def ask_each(
    router: Router, requests: Iterable[tuple[Route, HttpRequest]], limit_s: float | None, at_once: int
) -> list[HttpAnswer | MeshError]:
    turns = asyncio.Semaphore(at_once)

    async def one(replica: Route, request: HttpRequest) -> HttpAnswer | MeshError:
        try:
            async with turns:
                return await ask(router, replica, Start(http=request), limit_s)
        except MeshError as error:
            return error

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(one(*pair)) for pair in requests]
    return [task.result() for task in tasks]
