"""Asks particular replicas: the one that holds a stored response, or all of them for an operator."""

import asyncio
import re
from collections.abc import Sequence
from typing import NamedTuple

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh._headers import Headers
from dpmesh._routes import STORED_RESPONSE
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import HttpRequest, Start

MAX_REMEMBERED = 100_000  # stored responses, by one shim worker; it looks for the others
LOOKUP_LIMIT_S = 10.0
_AT_ONCE = 64
_RESPONSE_ID = re.compile(r"[^/\ud800-\udfff]{1,256}")
_FIRST_ID = re.compile(rb'"id":"([^"\\]{1,256})"')


class Answer(NamedTuple):
    """One replica's whole HTTP reply."""

    status: int
    content_type: str
    headers: Headers
    body: bytes


async def ask(router: Router, replica: Route, start: Start, limit_s: float | None) -> Answer:
    """The request takes no slot of the replica's, and does not wait for one."""
    start.request_id = start.request_id or _requests.new_request_id()
    start.demand.CopyFrom(Demand(sequences=0))
    async with calling(router, "", start, limit_s, only=replica) as call:
        return Answer(call.status, call.content_type, call.headers, b"".join([part async for part in call]))


async def ask_each(
    router: Router, replicas: Sequence[Route], request: HttpRequest, limit_s: float | None
) -> list[Answer | MeshError]:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def one(replica: Route) -> Answer | MeshError:
        try:
            async with turns:
                return await ask(router, replica, Start(http=request), limit_s)
        except MeshError as error:
            return error

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(one(replica)) for replica in replicas]
    return [task.result() for task in tasks]


class StoredResponses:
    """Finds the replica that holds a response of the Responses API, whichever shim first carried it."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._holders: dict[str, str] = {}  # replica ids, by response id, oldest first

    def saw(self, first_part: bytes, replica_id: str) -> None:
        if found := _FIRST_ID.search(first_part, 0, 1024):
            self._remember(found[1].decode(errors="replace"), replica_id)

    def _remember(self, response_id: str, replica_id: str) -> None:
        self._holders[response_id] = replica_id
        if len(self._holders) > MAX_REMEMBERED:
            self._holders = dict(list(self._holders.items())[MAX_REMEMBERED // 10 :])

    async def holder(self, response_id: object, like: HttpRequest) -> Route | None:
        """None if no replica has it, so that any may say so. The search bears the headers of `like`."""
        if not isinstance(response_id, str) or not _RESPONSE_ID.fullmatch(response_id):
            return None
        replicas, known = self._router.directory.routes(), self._holders.get(response_id)
        if found := [replica for replica in replicas if replica.replica_id == known]:
            return found[0]
        path = STORED_RESPONSE.path.format(response_id=response_id)
        lookup = HttpRequest(path=path, headers=like.headers, client=like.client, https=like.https)
        answers = await ask_each(self._router, replicas, lookup, LOOKUP_LIMIT_S)
        for replica, answer in zip(replicas, answers, strict=True):
            if isinstance(answer, Answer) and answer.status == 200:
                self._remember(response_id, replica.replica_id)
                return replica
        for answer in answers:
            if isinstance(answer, MeshError) and answer.retryable:
                raise answer  # the holder may be the one that did not answer
        return None
