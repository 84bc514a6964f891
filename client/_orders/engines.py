"""Sends one of vLLM's administrative routes to every replica that has a model loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh._errors import MeshError
from dpmesh._lifecycle import HOLDS_WEIGHTS
from dpmesh.client._calls.direct import HttpAnswer, ask_each
from dpmesh.client._calls.router import Router
from dpmesh.client._control import Control
from dpmesh.v1.error_pb2 import NO_REPLICA, REPLICA_NOT_FOUND
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.replica_pb2 import HttpRequest


@dataclass(frozen=True)
class Engines:
    """Those of one model, or of all if none is named, or the one whose id is `only`."""

    control: Control
    router: Router
    model: str = ""
    only: str = ""

    async def replicas(self) -> list[ReplicaInfo]:
        """In the order of their ids. Paused and drained ones count."""
        listed = await self.control.replicas(model=self.model)
        found = [r.info for r in listed if r.state in HOLDS_WEIGHTS and self.only in ("", r.info.id)]
        if self.only and not found:
            raise MeshError(REPLICA_NOT_FOUND, f"no ready replica has the id {self.only!r}")
        if not found:
            raise MeshError(NO_REPLICA, "no replica is ready")
        return sorted(found, key=lambda info: info.id)

    async def answer(self, request: HttpRequest) -> tuple[str, HttpAnswer]:
        """The first failure among the replicas, or else the first one's answer, with that replica's id."""
        replicas = await self.replicas()
        answers = await self.ask(replicas, [request] * len(replicas))
        return max(
            zip((info.id for info in replicas), answers, strict=True), key=lambda p: p[1].status >= 400
        )

    async def ask(self, replicas: Sequence[ReplicaInfo], requests: Sequence[HttpRequest]) -> list[HttpAnswer]:
        """Once all have ended, it raises if a replica gave no answer."""
        routes = (Route(replica_id=info.id, address=info.address) for info in replicas)
        answers = []
        # All at once, since a trainer's collective call ends only when every replica has joined it.
        for answer in await ask_each(self.router, zip(routes, requests, strict=True), None, len(replicas)):
            if isinstance(answer, MeshError):
                raise answer
            answers.append(answer)
        return answers
