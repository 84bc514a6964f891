"""Chooses a replica for each attempt, with or without the scheduler."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from itertools import count

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._net.directory import Directory
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._streams.leases import LeaseStream
from dpmesh.client._streams.link import Attempt, Link
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import operations_pb2
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.replica_pb2 import Start
from dpmesh.v1.scheduler_pb2 import AssignRequest

_BULK_BYTES = 256 << 10  # a larger body takes a connection of its own, so that it delays no small one
_SHUN_S = 5.0
_MAYBE_AMNESIA = (reasons.NO_SCHEDULER, reasons.NO_REPLICA, reasons.MODEL_NOT_FOUND)


class Router:
    """One client's connections to the mesh, and what it remembers of failed replicas and requests."""

    def __init__(
        self,
        scheduler: str,
        credentials: Credentials,
        on_directory: Callable[[operations_pb2.Directory], None] = lambda directory: None,
    ) -> None:
        self._scheduler = SchedulerConnection(scheduler, credentials)
        self.directory = Directory(self._scheduler, self._follow)
        self._on_directory = on_directory
        self.on_failed_attempt: Callable[[AssignRequest, str, MeshError], None] = lambda *_: None
        self.is_closed = False
        self._pid = os.getpid()
        self._following: list[asyncio.Task[None]] = []
        self._leases: LeaseStream | None = None
        self._links: dict[tuple[str, bool], Link] = {}  # by address, and whether it is for large bodies
        self._shunned: dict[int, float] = {}  # until when, by the incarnations whose connections broke
        self._quarantined: dict[int, float] = {}  # this client's own verdicts, and when each ends
        self._turns = count()

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a dpmesh client does not survive a fork; use the spawn method, and connect there"
            )
        if self.is_closed:
            raise self.closed_error()

    def closed_error(self) -> MeshError:
        return MeshError(reasons.SHUTTING_DOWN, "the shim or client shut down before the answer was complete")

    async def open(self) -> None:
        self.check_usable()
        if not self._following:
            self._following.append(asyncio.create_task(self.directory.run()))
        await self.directory.tried.wait()

    async def close(self) -> None:
        if os.getpid() == self._pid:
            self.is_closed = True
            self.directory.tried.set()
            streams = filter(None, (self._leases, *self._links.values()))
            await cancel_and_wait(*self._following, *(stream.task for stream in streams))
            await self._scheduler.aclose()

    async def send(self, ask: AssignRequest, start: Start) -> Attempt:
        """Starts the request on the scheduler's choice, or in its absence on the next replica in turn."""
        try:
            if absent := self.directory.error:  # dialling a scheduler that is cut off takes seconds to fail
                raise MeshError(absent.reason, absent.message)
            self.check_usable()
            if not self._leases or self._leases.task.done():
                self._leases = LeaseStream(self._scheduler)
            lease = await self._leases.take(ask, self._shunning())
        except MeshError as error:
            if not self.may_find(ask.model, error) or not (known := self._next_known(ask)):
                raise
            lease = known
        return self.send_to(lease, start)

    def send_to(self, lease: Lease, start: Start) -> Attempt:
        start.lease.CopyFrom(lease)
        size_bytes = start.ByteSize()
        return self.link(lease.address, bulk=size_bytes > _BULK_BYTES).start(start, size_bytes)

    def may_find(self, model: str, error: MeshError) -> bool:
        """Whether the error could be only that the scheduler is away, or has yet to hear from the fleet."""
        directory = self.directory
        unsure = error.reason == reasons.NO_SCHEDULER or not directory.is_current
        was_served = model in directory.models if model else bool(directory.models)
        settling = not directory.is_current and not directory.error  # for a few seconds, any model may appear
        return unsure and (was_served or settling) and error.reason in _MAYBE_AMNESIA

    def _next_known(self, ask: AssignRequest) -> Lease | None:
        if not (routes := self.directory.routes(ask.model)):
            return None
        shunned = self._shunning()
        routes = [route for route in routes if route.incarnation not in shunned] or routes
        routes = [route for route in routes if route.incarnation not in ask.avoid] or routes
        route = routes[next(self._turns) % len(routes)]
        return Lease(replica_id=route.replica_id, incarnation=route.incarnation, address=route.address)

    def failed(self, attempt: Attempt, lease: Lease) -> None:
        if attempt.link.task.done():
            self._shunned[lease.incarnation] = time.monotonic() + _SHUN_S
        if lease.id and self._leases:
            self._leases.release(lease.id)  # the replica may never have seen it

    def _shunning(self) -> list[int]:
        if self._shunned:
            now = time.monotonic()
            self._shunned = {key: until for key, until in self._shunned.items() if until > now}
        return list(self._shunned)

    def has_quarantined(self) -> bool:
        return bool(self._quarantined or self.directory.quarantined)

    def is_quarantined(self, fingerprint: int) -> bool:
        own = self._quarantined.get(fingerprint, 0) > time.monotonic()
        return own or fingerprint in self.directory.quarantined

    async def quarantine(self, fingerprint: int) -> None:
        now = time.monotonic()
        self._quarantined = {key: until for key, until in self._quarantined.items() if until > now}
        self._quarantined[fingerprint] = now + _requests.QUARANTINE_S
        # It fails if the scheduler is away, or if this client has only an API key. On the shared connection,
        # closing the client would cancel the caller's task.
        async with aclosing(SchedulerConnection(self._scheduler.address, self._scheduler.credentials)) as own:
            with suppress(MeshError), own.calling() as channel:
                request = operations_pb2.QuarantineRequest(fingerprint=fingerprint)
                await OperationsStub(channel).Quarantine(request, timeout=2)
                self._quarantined[fingerprint] = time.monotonic() + _SHUN_S  # until the directory has it

    def _follow(self, directory: operations_pb2.Directory) -> None:
        for link in self._links.values():
            if link.address in directory.evicted:
                link.task.cancel()
        self._on_directory(directory)

    def link(self, address: str, *, bulk: bool = False) -> Link:
        self.check_usable()
        link = self._links.get((address, bulk))
        if link is None or link.task.done():
            self._links = {key: known for key, known in self._links.items() if not known.task.done()}
            link = self._links[address, bulk] = Link(address, self._scheduler.credentials)
        return link
