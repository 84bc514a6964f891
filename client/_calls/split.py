"""Runs a wide request as one call for each of its slices, and answers as a single call would."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Self

from dpmesh._errors import MeshError
from dpmesh._headers import WEIGHT_VERSION, weight_versions
from dpmesh._routes import ROUTES
from dpmesh._tasks import cancel_and_wait, wait_up_to
from dpmesh.client._calls.call import Call
from dpmesh.client._calls.merging import BodyMerge, EventMerge, Merge, TypedMerge, total_counts
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.slices import Slice, cut
from dpmesh.client._streams.link import Sink, TokenCounts
from dpmesh.v1.error_pb2 import INTERNAL
from dpmesh.v1.replica_pb2 import Start

MAX_OPEN_SPLITS = 16  # in one client; so many wide requests fill the fleet without repeating any prefill
HEAD_WAIT_S = 1.0  # for which a stream's first output waits, in case another slice is refused
_UNREAD_LIMIT_BYTES = 256 << 10  # past it, parts wait in each call's own bounded buffer
_THREAD_BYTES = 256 << 10  # merging a larger reply would hold up the streams on this event loop


def spread(router: Router, model: str, start: Start, call: Call) -> "Call | SplitCall":
    """Returns `call`, or slices of it if that pays. Enter the result at once, with the router open."""
    if start.demand.sequences < 2 or router.open_splits >= MAX_OPEN_SPLITS:
        return call
    replicas = router.directory.routes(model)
    slots = min((each.max_num_seqs for each in replicas if each.max_num_seqs), default=2**32)
    if not (starts := cut(start, len(replicas), slots, router.first_name)):
        return call
    results = ROUTES[start.http.path].results if start.HasField("http") else ""
    calls = {piece: call.sliced(own, first=not index) for index, (piece, own) in enumerate(starts.items())}
    return SplitCall(router, calls, results)


class SplitCall:
    """Has `Call`'s interface. Each slice is queued and retried by itself, and the first to fail ends all."""

    def __init__(self, router: Router, calls: dict[Slice, Call], results: str) -> None:
        """`results` is `HttpRoute.results`, or empty for a typed request."""
        self.replica_id = self.content_type = ""  # of the slice that began first, or that was refused
        self.status = self.expected_cached_tokens = 0
        self.headers: Sequence[tuple[bytes, bytes]] = ()
        self.sink: Sink | None = None  # unused, since all that one frame brings goes out as one part
        self.progress = 0
        self._router, self._calls, self._results = router, calls, results
        self._merge: Merge | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._unbegun, self._unended = len(calls), len(calls)
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._error: Exception | None = None
        self._refusal: bytes | None = None  # the body of a slice's own error status
        self._is_entered = self._is_over = False
        self._changed, self._begun, self._room = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def usage(self) -> TokenCounts | None:
        counts = {piece: usage for piece, call in self._calls.items() if (usage := call.usage)}
        return total_counts(counts) if len(counts) == len(self._calls) else None

    @property
    def parts(self) -> int:
        return sum(call.usage.output if call.usage else call.parts for call in self._calls.values())

    async def __aenter__(self) -> Self:
        self._router.open_splits += 1
        self._tasks = [asyncio.create_task(self._run(*each)) for each in self._calls.items()]
        try:
            await self._changed.wait()
            if isinstance(self._merge, BodyMerge):
                await self._begun.wait()
            else:
                await wait_up_to(self._begun, HEAD_WAIT_S)
            if self._error and self._unbegun:
                raise copy(self._error)  # the original would make a cycle
        except BaseException:
            await self.__aexit__()
            raise
        firsts = (call for piece, call in self._calls.items() if not piece.choices.start)
        self.expected_cached_tokens = sum(call.expected_cached_tokens for call in firsts)
        self._is_entered = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._router.open_splits -= 1
        await cancel_and_wait(*self._tasks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._unread and self._unended:
            self._changed.clear()
            await self._changed.wait()
        if self._unread:
            return self._take()
        if self._error:
            raise copy(self._error)
        if self._is_over:
            raise StopAsyncIteration
        self._is_over = True
        if self._refusal is not None:
            return self._refusal
        assert self._merge
        with _understanding():
            if isinstance(self._merge, BodyMerge) and self._merge.size_bytes > _THREAD_BYTES:
                return await asyncio.to_thread(self._merge.finish)
            return self._merge.finish()

    def _take(self) -> bytes:
        parts = [self._unread.popleft() for _ in range(len(self._unread) if self._results else 1)]
        self._unread_bytes -= len(part := b"".join(parts))
        self._room.set()
        return part

    async def _run(self, piece: Slice, call: Call) -> None:
        try:
            async with call:
                if call.status >= 300:
                    return self._refuse(call, b"".join([part async for part in call]))
                merge = self._begin(call)
                async for part in call:
                    self._add(merge, piece, part)
                    if merge.has_failed:
                        return self._stop()
                    while self._unread_bytes > _UNREAD_LIMIT_BYTES:
                        self._room.clear()
                        await self._room.wait()
            self._unended -= 1
            self._changed.set()
        except Exception as error:
            self._error = copy(error) if isinstance(error, MeshError) else error
            self._stop()

    def _begin(self, call: Call) -> Merge:
        if not self._merge:
            self._take_head(call)
            if call.content_type.startswith("text/event-stream"):
                self._merge = EventMerge()
            else:
                self._merge = BodyMerge(list(self._calls), self._results) if self._results else TypedMerge()
        self._add_versions(call)
        self._unbegun -= 1
        if not self._unbegun:
            self._begun.set()
        self._changed.set()
        return self._merge

    def _add_versions(self, call: Call) -> None:
        """A slice that waited in the queue may have run on later weights than the first."""
        if len(versions := weight_versions([*self.headers, *call.headers])) > 1:
            others = [header for header in self.headers if header[0] != WEIGHT_VERSION]
            self.headers = [*others, (WEIGHT_VERSION, b",".join(b"%d" % each for each in versions))]

    def _take_head(self, call: Call) -> None:
        self.replica_id, self.status = call.replica_id, call.status
        self.content_type, self.headers = call.content_type, call.headers

    def _add(self, merge: Merge, piece: Slice, part: bytes) -> None:
        self.progress += 1
        with _understanding():
            merged = merge.add(piece, part)
        if merged:
            self._unread.append(merged)
            self._unread_bytes += len(merged)
            self._changed.set()

    def _refuse(self, call: Call, body: bytes) -> None:
        """The refusal is the whole answer, or an error event in a stream that has begun."""
        if self._is_entered:
            self._refusal = b"data: %b\n\ndata: [DONE]\n\n" % b" ".join(body.splitlines())
        else:
            self._refusal = body
            self._take_head(call)
            self._unread.clear()
        self._stop()

    def _stop(self) -> None:
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        self._unended = 0
        self._begun.set()
        self._changed.set()


@contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):  # their text could quote the answer
        raise MeshError(INTERNAL, "the replies to the request's slices are not in vLLM's shape") from None
