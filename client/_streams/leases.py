"""Takes leases from the scheduler, many to a frame."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net.connection import SchedulerConnection
from dpmesh._requests import new_id
from dpmesh.client._streams.stream import SharedStream
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.scheduler_pb2 import AssignFrame, Assignment, AssignmentFrame, AssignRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub


class LeaseStream(SharedStream[AssignFrame, AssignmentFrame]):
    """A client's one AssignStream call, on which all of its requests ask for replicas."""

    def __init__(self, scheduler: SchedulerConnection) -> None:
        super().__init__(nullcontext(scheduler.channel), AssignFrame)
        self._scheduler = scheduler
        self._waiting: dict[int, tuple[str, asyncio.Future[Assignment]]] = {}  # each with its model

    async def take(self, request: AssignRequest, also_avoid: list[int]) -> Lease:
        request_id = request.id = new_id()
        sent = self._outbox.frame(256 + 12 * len(request.demand.prefix_hashes)).requests.add()
        sent.CopyFrom(request)
        sent.avoid.extend(also_avoid)
        self._waiting[request_id] = request.model, (answer := asyncio.get_running_loop().create_future())
        try:
            assignment: Assignment = await answer
        except asyncio.CancelledError:
            self.release(request_id)
            raise
        finally:
            del self._waiting[request_id]
        if assignment.HasField("error"):
            raise _errors.from_proto(assignment.error)
        return assignment.lease

    def release(self, lease_id: int) -> None:
        self._outbox.frame(8).releases.append(lease_id)

    def recall(self, chosen: Callable[[str], bool]) -> None:
        """Takes the requests for the chosen models out of this scheduler's queue, as if it had gone."""
        if keys := [key for key, (model, _) in self._waiting.items() if chosen(model)]:
            for key in reversed(keys):  # newest first, or each departure would let the next take a lease
                self.release(key)
            self._fail(keys, None)

    def _open(self, channel: grpc.aio.Channel) -> "grpc.aio.StreamStreamCall[AssignFrame, AssignmentFrame]":
        return SchedulerStub(channel).AssignStream()

    def _receive(self, frame: AssignmentFrame) -> None:
        for assignment in frame.assignments:
            if (waiter := self._waiting.get(assignment.id)) and not waiter[1].done():
                waiter[1].set_result(assignment)

    def _broken(self, error: MeshError | None) -> None:
        self._fail(list(self._waiting), error)

    def _fail(self, keys: list[int], error: MeshError | None) -> None:
        sent = _errors.to_proto(error or _errors.no_scheduler(self._scheduler.address))
        self._receive(AssignmentFrame(assignments=[Assignment(id=key, error=sent) for key in keys]))
