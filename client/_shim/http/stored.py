"""Finds the replica that holds a stored response."""

import re

from dpmesh._errors import MeshError
from dpmesh._routes import STORED_RESPONSE
from dpmesh.client._calls.direct import HttpAnswer, ask_each
from dpmesh.client._calls.router import Router
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import HttpRequest

MAX_REMEMBERED = 100_000  # stored responses, by one shim worker; it looks for the others
LOOKUP_LIMIT_S = 10.0
_AT_ONCE = 64
_RESPONSE_ID = re.compile(r"[^/\ud800-\udfff]{1,256}")
_FIRST_ID = re.compile(rb'"id":"([^"\\]{1,256})"')


class StoredResponses:
    """Finds the replica that holds a response of the Responses API, whichever shim first carried it."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._holders: dict[str, tuple[str, str]] = {}  # id and address, by response id, oldest first

    def saw(self, first_part: bytes, lease: Lease) -> None:
        if found := _FIRST_ID.search(first_part, 0, 1024):
            self._remember(found[1].decode(errors="replace"), lease)

    def _remember(self, response_id: str, holder: Lease | Route) -> None:
        self._holders[response_id] = holder.replica_id, holder.address
        if len(self._holders) > MAX_REMEMBERED:
            self._holders = dict(list(self._holders.items())[MAX_REMEMBERED // 10 :])

    async def holder(self, response_id: object, like: HttpRequest) -> Route | None:
        """None if no replica has it, so that any may say so. The search bears the headers of `like`."""
        if not isinstance(response_id, str) or not _RESPONSE_ID.fullmatch(response_id):
            return None
        listed = self._router.directory.routes()
        known_id, address = self._holders.get(response_id, ("", ""))
        if found := [replica for replica in listed if replica.replica_id == known_id]:
            return found[0]
        # The directory leaves out a replica that is draining, and for a moment one that has just joined.
        replicas = [*listed, Route(replica_id=known_id, address=address)] if known_id else listed
        path = STORED_RESPONSE.path.format(response_id=response_id)
        lookup = HttpRequest(path=path, headers=like.headers, client=like.client, https=like.https)
        answers = await ask_each(
            self._router, ((each, lookup) for each in replicas), LOOKUP_LIMIT_S, _AT_ONCE
        )
        for replica, answer in zip(replicas, answers, strict=True):
            if isinstance(answer, HttpAnswer) and answer.status == 200:
                self._remember(response_id, replica)
                return replica
        self._holders.pop(response_id, None)
        for answer in answers[: len(listed)]:
            if isinstance(answer, MeshError) and answer.retryable:
                raise answer  # the holder may be the one that did not answer
        return None
