"""The path of a request: take a lease, start on that replica, and try another until there is output."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh._tasks import cancel_and_wait
from dpmesh._transport import MAX_REQUEST_BYTES
from dpmesh.client._leases import LeaseStream
from dpmesh.client._link import Call, Link
from dpmesh.client._stream import SharedStream
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.replica_pb2 import Start
from dpmesh.v1.scheduler_pb2 import AssignRequest

MAX_LOST_ATTEMPTS = 3  # a request that kills engines must not take the whole fleet
REFUSAL_LIMIT_S = 30.0  # of pauses after refusals, which are otherwise free
_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.5

S = TypeVar("S", bound=SharedStream[Any, Any])


class Router:
    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._streams: dict[tuple[type, str], Any] = {}

    async def close(self) -> None:
        await cancel_and_wait(*(stream.task for stream in self._streams.values()))

    @asynccontextmanager
    async def call(self, model: str, start: Start, timeout_s: float | None = None) -> AsyncIterator[Call]:
        """Enters when the answer has begun. Leaving early, or reaching the time limit, aborts it."""
        if len(model) > _requests.MAX_MODEL_NAME_CHARS:
            raise MeshError(reasons.MODEL_NOT_FOUND, f"model {model[:100]!r}… does not exist")
        try:
            async with asyncio.timeout(timeout_s) as limit:
                call = await self._begin(model, start)
        except TimeoutError:
            raise _timed_out(timeout_s) from None
        deadline = limit.when()
        timer = deadline and asyncio.get_running_loop().call_at(deadline, call.abort, _timed_out(timeout_s))
        try:
            yield call
        finally:
            call.abort()
            if timer:
                timer.cancel()

    async def _begin(self, model: str, start: Start) -> Call:
        ask = AssignRequest(model=model, demand=start.demand, trace_context=start.trace_context)
        asked_at, pause_s, paused_s = time.monotonic(), _FIRST_PAUSE_S, 0.0
        while True:
            leases = self._stream(LeaseStream, self._scheduler)
            lease = await leases.take(ask)
            start.lease.CopyFrom(lease)
            try:
                return await self.begin_on(lease.address, start)
            except MeshError as error:
                leases.release(lease.id)  # the replica may never have seen it
                if error.reason == reasons.REPLICA_LOST and len(ask.avoid) + 1 < MAX_LOST_ATTEMPTS:
                    ask.avoid.append(lease.incarnation)
                elif error.reason != reasons.REPLICA_REFUSED or paused_s > REFUSAL_LIMIT_S:
                    raise
            await asyncio.sleep(pause_s)  # for the scheduler to hear of it too
            paused_s, pause_s = paused_s + pause_s, min(4 * pause_s, _LONGEST_PAUSE_S)
            ask.waited_s = time.monotonic() - asked_at

    async def begin_on(self, address: str, start: Start) -> Call:
        call = self._stream(Link, address).start(start)
        try:
            await call.wait()
        except BaseException:
            call.abort()
            raise
        return call

    def _stream(self, kind: type[S], address: str) -> S:
        stream: S | None = self._streams.get((kind, address))
        if stream is None or stream.task.done():
            self._streams = {key: known for key, known in self._streams.items() if not known.task.done()}
            stream = self._streams[kind, address] = kind(address)  # type: ignore[call-arg]
        return stream


def generate_start(request: GenerateRequest, trace_context: Mapping[str, str]) -> Start:
    if request.ByteSize() > MAX_REQUEST_BYTES:
        raise too_large()
    return Start(
        request_id=_requests.new_request_id(),
        demand=_requests.generate_demand(request),
        trace_context=trace_context,
        generate=request,
    )


def too_large() -> MeshError:
    return MeshError(reasons.TOO_LARGE, f"the request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB")


def _timed_out(timeout_s: float | None) -> MeshError:
    return MeshError(reasons.TIMED_OUT, f"the answer was not complete after {timeout_s} s")
