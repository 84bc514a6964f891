"""Takes a running request off a replica that has advised a move, once another has room for it."""

import asyncio

from dpmesh._errors import MeshError
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._calls.router import Router
from dpmesh.client._streams.link import Attempt
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.lease_pb2 import MOVE_REASON_DRAIN, Lease
from dpmesh.v1.replica_pb2 import Journal
from dpmesh.v1.scheduler_pb2 import AssignRequest

# A scheduler refuses at once if no replica could take a request. Past this, it is only waiting for room.
URGENT_WAIT_S = 1.0


class MovedError(MeshError):
    """Ends an attempt that the client has taken off its replica. No caller sees it."""


class Departure:
    """One try at moving an attempt. The attempt runs on meanwhile, and for good if no replica is found."""

    def __init__(self, router: Router, ask: AssignRequest, attempt: Attempt, journal: Journal) -> None:
        self.ask = ask
        self.has_left = False
        self._router, self._attempt, self._journal = router, attempt, journal
        self._lease: Lease | None = None
        self._task = asyncio.create_task(self._run())

    @property
    def has_failed(self) -> bool:
        return self._task.done() and not self.has_left

    async def lease(self) -> Lease | None:
        """Where to go on, if it `has_left`. None if the scheduler has since failed it."""
        await self._task
        lease, self._lease = self._lease, None
        return lease

    async def close(self) -> None:
        await cancel_and_wait(self._task)
        self._give_back()

    async def _run(self) -> None:
        is_urgent = self.ask.move.reason == MOVE_REASON_DRAIN
        timer = asyncio.get_running_loop().call_later(URGENT_WAIT_S, self._leave) if is_urgent else None
        try:
            self._lease = await self._router.lease(self.ask)
        except MeshError:
            return
        finally:
            if timer:
                timer.cancel()
        self._leave()
        if not self.has_left:
            self._give_back()

    def _leave(self) -> None:
        attempt, journal = self._attempt, self._journal
        attempt.merge_journal()
        if not attempt.is_over and (journal.can_continue or not journal.delivered):
            self.has_left = True
            attempt.abort(MovedError(REPLICA_LOST, "the request was moved"))

    def _give_back(self) -> None:
        if self._lease:
            self._router.release(self._lease)
            self._lease = None
