"""Chooses a replica for each attempt, with or without the scheduler."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._net.directory import Directory, DirectoryFeed
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._calls.backlog import Backlog
from dpmesh.client._calls.retries import Setback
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
        self._credentials, addresses = credentials, scheduler.split(",")
        self._schedulers = [SchedulerConnection(each, credentials, len(addresses) > 1) for each in addresses]
        self.directory = Directory(self._schedulers, self._follow)
        self.backlog = Backlog(self.directory, self._open_calls, self._shunning)
        self._on_directory = on_directory
        self.on_failed_attempt: Callable[[AssignRequest, str, MeshError], None] = lambda *_: None
        self.on_move: Callable[[AssignRequest], None] = lambda ask: None
        self.is_closed = False
        self._pid = os.getpid()
        self._following: list[asyncio.Task[None]] = []
        self._leases: dict[DirectoryFeed, LeaseStream] = {}
        self._links: dict[tuple[str, bool], Link] = {}  # by address, and whether it is for large bodies
        self._shunned: dict[int, float] = {}  # until when, by the incarnations whose connections broke
        self._quarantined: dict[int, float] = {}  # this client's own verdicts, and when each ends
        self._first_names: dict[str, str] = {}  # by a model's other names
        self.open_splits = 0  # requests that run as several calls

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

    def first_name(self, model: str) -> str:
        """The name that a model's prompts are hashed under. An adapter has its own."""
        return self._first_names.get(model, model)

    async def close(self) -> None:
        if os.getpid() == self._pid:
            self.is_closed = True
            self.directory.tried.set()
            self.backlog.close()
            leasing = [leases.task for leases in self._leases.values()]
            await cancel_and_wait(*self._following, *leasing, *(link.task for link in self._links.values()))
            for scheduler in self._schedulers:
                await scheduler.aclose()

    async def send(self, ask: AssignRequest, start: Start) -> Attempt:
        """Starts the request on a scheduler's choice, or failing that on a replica that was last known."""
        directory, began = self.directory, time.monotonic() - ask.waited_s

        def start_on(lease: Lease) -> Attempt:
            start.waited_s = time.monotonic() - began
            return self.send_to(lease, start)

        while True:
            feed, had_strays = directory.feed(ask.model), bool(directory.strays(ask.model))
            try:
                return start_on(await self._take_lease(feed, ask))
            except MeshError as error:
                is_stale = directory.feed(ask.model) is not feed or (
                    had_strays and directory.lists(ask.model) and not ask.weights
                )
                if not (is_stale and error.reason in _MAYBE_AMNESIA):
                    if not self.may_find(ask.model, error) or not directory.last_known(ask.model):
                        raise
                    if attempt := await self.backlog.wait(ask, began, start_on):
                        return attempt
            waited_s = time.monotonic() - began  # so that it keeps its place in the next queue
            if ask.HasField("timeout_s"):
                ask.timeout_s = max(0, ask.timeout_s - (waited_s - ask.waited_s))
            ask.waited_s = waited_s

    async def lease(self, ask: AssignRequest) -> Lease:
        """From a scheduler only. Pass it to `send_to` or to `release`."""
        return await self._take_lease(self.directory.feed(ask.model), ask)

    def release(self, lease: Lease) -> None:
        for leases in self._leases.values():  # one that did not give it ignores this
            leases.release(lease.id)

    async def _take_lease(self, feed: DirectoryFeed, ask: AssignRequest) -> Lease:
        self.check_usable()
        if absent := self.directory.error:  # dialling a scheduler that is cut off takes seconds to fail
            raise MeshError(absent.reason, absent.message)
        if not (leases := self._leases.get(feed)) or leases.task.done():
            leases = self._leases[feed] = LeaseStream(feed.connection)
        return await leases.take(ask, self._shunning())

    def send_to(self, lease: Lease, start: Start) -> Attempt:
        start.lease.CopyFrom(lease)
        size_bytes = start.ByteSize()
        return self.link(lease.address, bulk=size_bytes > _BULK_BYTES).start(start, size_bytes)

    def may_find(self, model: str, error: MeshError) -> bool:
        """Whether the error could be only that the scheduler is away, or out of touch with the fleet."""
        directory = self.directory
        if error.reason not in _MAYBE_AMNESIA or self.is_closed:
            return False
        if directory.error:
            return model in directory.models if model else bool(directory.models)
        is_unsure = error.reason == reasons.NO_SCHEDULER or directory.is_settling
        return is_unsure or directory.expects(model) or bool(directory.strays(model))

    def failed(self, attempt: Attempt, lease: Lease, setback: Setback | None) -> None:
        if attempt.link.task.done():
            self._shunned[lease.incarnation] = time.monotonic() + _SHUN_S
        if lease.id:
            self.release(lease)  # the replica may never have seen it
        elif setback is Setback.NO_ROOM:
            self.backlog.refused(lease)
        if setback is Setback.NOT_STARTED:
            self.directory.doubt(lease)
        else:
            self.directory.vouch(lease)

    def _open_calls(self, address: str) -> int:
        links = (self._links.get((address, bulk)) for bulk in (False, True))
        return sum(link.open_calls for link in links if link)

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
        address = self.directory.feed().connection.address
        async with aclosing(SchedulerConnection(address, self._credentials)) as own:
            with suppress(MeshError), own.calling() as channel:
                request = operations_pb2.QuarantineRequest(fingerprint=fingerprint)
                await OperationsStub(channel).Quarantine(request, timeout=2)
                self._quarantined[fingerprint] = time.monotonic() + _SHUN_S  # until the directory has it

    def _follow(self, directory: operations_pb2.Directory) -> None:
        for link in self._links.values():
            if link.address in directory.evicted:
                link.task.cancel()
        if len(self._schedulers) > 1:
            for feed, leases in self._leases.items():
                leases.recall(partial(self.directory.has_left, feed))
        if routes := self.directory.routes():
            firsts = {route.models[0] for route in routes}
            self._first_names = {"": min(firsts)} if len(firsts) == 1 else {}
            self._first_names |= {alias: route.models[0] for route in routes for alias in route.aliases}
        self._on_directory(directory)

    def link(self, address: str, *, bulk: bool = False) -> Link:
        self.check_usable()
        link = self._links.get((address, bulk))
        if link is None or link.task.done():
            self._links = {key: known for key, known in self._links.items() if not known.task.done()}
            link = self._links[address, bulk] = Link(address, self._credentials)
        return link
