"""Sends many requests, as fast as the mesh takes them and no faster."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from dpmesh import _errors, _requests
from dpmesh._errors import MeshError
from dpmesh._headers import Headers, weight_versions
from dpmesh._tasks import background, cancel_and_wait
from dpmesh.client._calls.call import Call, calling
from dpmesh.client._calls.demand import order_of
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.split import SplitCall, spread
from dpmesh.client._calls.starts import fields_of, http_start
from dpmesh.client._client import Client
from dpmesh.v1 import error_pb2 as reasons

_BACKLOG_REQUESTS = 1024  # sent beyond those that are running, so that the queue is never empty
_BYTES_PER_REPLICA = 16 << 20  # of bodies in flight
_POLL_INTERVAL_S = 0.25
_PAUSE_S = 0.5
_NARROWING = 8  # each new try of the requests that were put aside sends so many times fewer at once
_BUSY = (reasons.QUEUE_FULL, reasons.TOO_MANY_REQUESTS, reasons.REPLICA_REFUSED)
_OWN_FAULT = (
    reasons.INVALID_REQUEST,
    reasons.MODEL_NOT_FOUND,
    reasons.TOO_LARGE,
    reasons.QUARANTINED,
    reasons.REPLICA_LOST,  # while it was the only one in flight
    reasons.INTERNAL,
)

K = TypeVar("K")


@dataclass(frozen=True, slots=True)
class BatchRequest(Generic[K]):
    """One request of a batch, with the caller's own key for it."""

    key: K
    path: str
    body: bytes
    model: str = ""  # whose replicas take it, if not those of the model that the body names
    problem: str = ""  # why it must not be sent


@dataclass(frozen=True, slots=True)
class BatchReply:
    """The whole reply to one request of a batch, or its error."""

    request_id: str
    status: int
    body: bytes = b""
    error: MeshError | None = None
    weight_versions: tuple[int, ...] = ()


class Dispatcher:
    """The sender of one batch. A request's own failure is its reply, and a failure of the mesh is raised.

    A request that kills engines takes its neighbours with it, and keeps others from starting. So one that
    the client gives up on, with nothing proved against it, is put aside and tried again in less company.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._running = self._ready_replicas = 0
        self._paused = self._bytes = self._replies = 0
        self._changed = asyncio.Event()

    async def run(
        self, requests: Iterable[BatchRequest[K]], on_reply: Callable[[K, BatchReply], Awaitable[None]]
    ) -> None:
        unsent = iter(requests)
        async with background(self._watch()):
            while aside := await self._round(unsent, on_reply):
                width = len(aside)
                while aside:
                    width = max(1, min(width, len(aside)) // _NARROWING)
                    aside = await self._round(iter(aside), on_reply, width)

    async def _round(
        self,
        requests: Iterator[BatchRequest[K]],
        on_reply: Callable[[K, BatchReply], Awaitable[None]],
        width: float = math.inf,
    ) -> list[BatchRequest[K]]:
        """Returns the requests that it put aside. Without a `width`, it stops early if those are many."""
        tasks: set[asyncio.Task[None]] = set()
        failures: list[Exception] = []
        aside: list[BatchRequest[K]] = []
        aside_bytes = 0

        async def answer(request: BatchRequest[K]) -> None:
            nonlocal aside_bytes
            try:
                if reply := await self._send(request, alone=width == 1):
                    self._replies += 1
                    await on_reply(request.key, reply)
                else:
                    aside.append(request)
                    aside_bytes += len(request.body)
            except Exception as error:
                failures.append(error)
            finally:
                self._bytes -= len(request.body)
                tasks.discard(asyncio.current_task())
                self._changed.set()

        async def until(condition: Callable[[], bool]) -> None:
            while not failures and not condition():
                self._changed.clear()
                await self._changed.wait()
            if failures:
                raise failures[0]

        try:
            for request in requests:
                self._bytes += len(request.body)
                tasks.add(asyncio.create_task(answer(request)))
                await until(lambda: len(tasks) < width and self._has_room(len(tasks)))
                if width == math.inf and (
                    len(aside) >= _BACKLOG_REQUESTS or aside_bytes >= _BYTES_PER_REPLICA
                ):
                    break
            await until(lambda: not tasks)
        finally:
            await cancel_and_wait(*tasks)
        return aside

    async def _send(self, request: BatchRequest[K], *, alone: bool) -> BatchReply | None:
        """None means that the request should be put aside."""
        request_id = _requests.new_request_id()
        if request.problem:
            return _failure(request_id, MeshError(reasons.INVALID_REQUEST, request.problem))
        router, may_split, replies_before = self._client._router, not alone, self._replies
        await router.open()
        while True:
            try:
                async with _calling(router, request, request_id, may_split=may_split) as call:
                    body = b"".join([part async for part in call])
                    return _reply(request_id, call.status, call.headers, body)
            except MeshError as error:
                if error.reason == reasons.REPLICA_LOST and not alone:
                    return None
                if error.reason == reasons.NO_REPLICA and self._replies > replies_before:
                    return None  # the mesh has served others meanwhile
                if error.reason in _OWN_FAULT:
                    return _failure(request_id, error)
                if error.reason not in _BUSY:
                    raise
            may_split = False  # the queue might never have room for all its slices
            await self._pause()

    def _has_room(self, in_flight: int) -> bool:
        return (
            not self._paused
            and in_flight < self._running + _BACKLOG_REQUESTS
            and self._bytes < _BYTES_PER_REPLICA * (1 + self._ready_replicas)
        )

    async def _pause(self) -> None:
        self._paused += 1
        try:
            await asyncio.sleep(_PAUSE_S)
        finally:
            self._paused -= 1

    async def _watch(self) -> None:
        while True:
            with suppress(MeshError):  # the requests meet the same failure, and report it
                models = await self._client.status()
                self._running = sum(model.running for model in models)
                self._ready_replicas = sum(model.ready_replicas for model in models)
            self._changed.set()
            await asyncio.sleep(_POLL_INTERVAL_S)


def _calling(
    router: Router, request: BatchRequest[K], request_id: str, *, may_split: bool
) -> Call | SplitCall:
    fields = fields_of(request.body)
    named, start = http_start(request.path, request.body, {}, router.first_name, fields)
    model, start.request_id = request.model or named, request_id
    whole = calling(router, model, start, priority="batch", order=order_of(fields))
    return spread(router, model, start, whole) if may_split else whole


def _reply(request_id: str, status: int, headers: Headers, body: bytes) -> BatchReply:
    if status < 400:
        return BatchReply(request_id, status, body, weight_versions=weight_versions(headers))
    message = body.decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError):
        message = str(json.loads(message)["error"]["message"])
    reason = reasons.INVALID_REQUEST if status < 500 else reasons.INTERNAL
    return BatchReply(request_id, status, error=MeshError(reason, message))


def _failure(request_id: str, error: MeshError) -> BatchReply:
    return BatchReply(request_id, _errors.http_status(error), error=error)
