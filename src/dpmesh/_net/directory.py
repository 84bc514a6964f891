"""Follows each scheduler's directory, and remembers the replicas that none of them has withdrawn."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._limits import MISSING_LIMIT_S
from dpmesh._net.connection import SchedulerConnection
from dpmesh._tasks import first_of
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2_grpc import OperationsStub

MAX_STRAYS = 4096
_HANDOVER_S = 5.0  # after one scheduler is lost, in which its fleet may still be on its way to another


@dataclass(eq=False)
class DirectoryFeed:
    """One scheduler, and what it has last said on a stream that is still open."""

    connection: SchedulerConnection
    said: pb.Directory | None = None
    names: set[str] = field(default_factory=set)  # that its routes answer to
    expected: set[str] = field(default_factory=set)  # names whose requests would wait in its queue
    error: MeshError | None = None
    unheard_since: float = math.inf

    def hear(self, said: pb.Directory | None) -> None:
        self.said = said
        self.names = {name for route in said.routes for name in route.models} if said else set()
        self.expected = set(said.expected if said else ())
        for names in filter(None, (self.names, self.expected)):
            names.add("")  # which stands for the only model

    def rank(self, model: str) -> tuple[bool, ...]:
        return model not in self.names, model not in self.expected, not self.names, not self.said


@dataclass
class _Stray:
    """A replica that no scheduler lists, though none has withdrawn it."""

    route: pb.Route
    alive_at: float  # when it was last listed, or answered


class Directory:
    """A local copy of the ready replicas and the quarantined requests.

    Only a scheduler that listed a replica can withdraw it. Any other may have been deaf, so a replica that
    it does not mention is kept as a stray, until calls to it have failed for a while.
    """

    def __init__(
        self,
        scheduler: SchedulerConnection | Sequence[SchedulerConnection],
        on_change: Callable[[pb.Directory], None],
        replica_address: str = "",
    ) -> None:
        self._feeds = list(map(DirectoryFeed, scheduler if isinstance(scheduler, Sequence) else [scheduler]))
        self._on_change = on_change
        self._replica_address = replica_address
        self._listed: dict[str, pb.Route] = {}  # by replica id, like the next
        self._strays: dict[str, _Stray] = {}
        self.tried = asyncio.Event()  # the first attempt has succeeded or failed
        self.error: MeshError | None = None  # why no scheduler is being heard now
        self.last = pb.Directory()  # from the scheduler that serves, or that served last
        self.models: set[str] = set()  # all that it has seen served
        self.quarantined: frozenset[int] = frozenset()

    @property
    def is_settling(self) -> bool:
        """Whether any model may yet appear, since the fleet is joining a scheduler."""
        since = time.monotonic() - _HANDOVER_S
        in_transit = not self._listed and any(not s.said and s.unheard_since > since for s in self._feeds)
        return self.last.settling or in_transit

    @property
    def is_current(self) -> bool:
        """Whether a replica that the scheduler does not list is really gone."""
        return not self.error and not self.is_settling and not self._standing_in()

    def routes(self, model: str | None = None) -> list[pb.Route]:
        """The ready replicas, and the strays that were lately alive and that requests would go to."""
        unsure = self.error or self.is_settling
        strays = [stray.route for stray in self._strays.values()] if unsure else self._standing_in()
        return _of(model, [*self._listed.values(), *strays])

    def _standing_in(self) -> list[pb.Route]:
        since = time.monotonic() - MISSING_LIMIT_S
        lately = (stray.route for stray in self._strays.values() if stray.alive_at > since)
        return [
            route for route in lately if not self.lists(route.models[0]) and not self.expects(route.models[0])
        ]

    def strays(self, model: str) -> list[pb.Route]:
        """The replicas to try for a model that no scheduler lists."""
        if not self._strays or self.lists(model):
            return []
        return _of(model, [stray.route for stray in self._strays.values()])

    def last_known(self, model: str) -> list[pb.Route]:
        return self.strays(model) or _of(model, list(self._listed.values()))

    def incarnations(self) -> set[int]:
        """Of the replicas that a scheduler hears now."""
        return {route.incarnation for route in self._listed.values()}

    def lists(self, model: str) -> bool:
        return any(model in feed.names for feed in self._feeds)

    def expects(self, model: str) -> bool:
        return any(model in feed.expected for feed in self._feeds)

    def feed(self, model: str = "") -> DirectoryFeed:
        """Where to ask: the earliest that lists the model, expects it, lists any replica or answers."""
        if len(self._feeds) == 1:
            return self._feeds[0]
        return min(self._feeds, key=lambda each: each.rank(model))

    def has_left(self, feed: DirectoryFeed, model: str) -> bool:
        """Whether the model's replicas are with another scheduler, and not with this one."""
        return self.feed(model).rank(model)[:2] < feed.rank(model)[:2]

    def vouch(self, lease: Lease) -> None:
        """Notes a sign of life from a replica."""
        if self._strays and (stray := self._strays.get(lease.replica_id)):
            stray.alive_at = time.monotonic()

    def doubt(self, lease: Lease) -> None:
        """Notes that a replica would not take a call. While no scheduler can be believed, strays are kept."""
        stray = self._strays.get(lease.replica_id)
        is_overdue = stray and time.monotonic() - stray.alive_at > MISSING_LIMIT_S
        if is_overdue and not self.error and not self.is_settling:
            del self._strays[lease.replica_id]

    async def run(self) -> None:
        async def keep_following(feed: DirectoryFeed) -> None:
            feed.unheard_since = time.monotonic()
            follow, lose = partial(self._follow, feed), partial(self._lose, feed)
            await feed.connection.keep_calling(self._watch, follow, lose)

        await first_of(*map(keep_following, self._feeds))

    def _watch(self, channel: grpc.aio.Channel) -> "grpc.aio.UnaryStreamCall[Any, pb.Directory]":
        if self._replica_address:
            return OperationsStub(channel).WatchOwnRoute(pb.OwnRouteRequest(address=self._replica_address))
        return OperationsStub(channel).WatchDirectory(pb.DirectoryRequest())

    def _lose(self, feed: DirectoryFeed, error: MeshError) -> None:
        said, feed.error = feed.said, error
        feed.hear(None)
        if said:
            feed.unheard_since = time.monotonic()
            self._merge(said.routes)
        self._conclude()

    async def _follow(self, feed: DirectoryFeed, directories: AsyncIterable[pb.Directory]) -> None:
        async for directory in directories:
            was_missing = {route.incarnation for route in feed.said.missing} if feed.said else set()
            feed.error = None
            feed.hear(directory)
            self.models.update(*(route.models for route in (*directory.routes, *directory.missing)))
            self.models.update(directory.expected)
            self._merge(route for route in directory.missing if route.incarnation not in was_missing)
            self._conclude()

    def _merge(self, unheard: Iterable[pb.Route]) -> None:
        """`unheard` are the replicas that a scheduler, or this client's stream from it, has just lost."""
        now, heard = time.monotonic(), [feed.said for feed in self._feeds if feed.said]
        covered = {name for route in self._listed.values() for name in route.models} if self._strays else ()
        self._strays = {
            key: stray
            for key, stray in self._strays.items()
            if now - stray.alive_at <= MISSING_LIMIT_S or stray.route.models[0] not in covered
        }
        self._listed = {route.replica_id: route for said in reversed(heard) for route in said.routes}
        self._strays.update((route.replica_id, _Stray(route, now)) for route in unheard)
        taken = {route.address for route in self._listed.values()}.union(*(said.evicted for said in heard))
        self._strays = {
            key: stray
            for key, stray in list(self._strays.items())[-MAX_STRAYS:]
            if key not in self._listed and stray.route.address not in taken
        }
        if heard:
            self.error, self.last = None, self.feed().said or self.last
            self.quarantined = frozenset(each for said in heard for each in said.quarantined)
            self._on_change(self.last)

    def _conclude(self) -> None:
        errors = [feed.error for feed in self._feeds if feed.error]
        if not any(feed.said for feed in self._feeds):
            self.error = min(errors, key=lambda error: error.retryable)
            if self.error.retryable and len(self._feeds) > 1:
                self.error = _errors.no_scheduler(",".join(s.connection.address for s in self._feeds))
        if self._listed or all(feed.said or feed.error for feed in self._feeds):
            self.tried.set()


def _of(model: str | None, routes: list[pb.Route]) -> list[pb.Route]:
    if model == "" and len({route.models[0] for route in routes}) == 1:
        model = None
    return [route for route in routes if model is None or model in route.models]
