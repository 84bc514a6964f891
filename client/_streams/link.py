"""Carries requests to one replica on a shared stream, and buffers each answer apart."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from itertools import count
from typing import NamedTuple

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net import transport
from dpmesh._net.credentials import Credentials
from dpmesh.client._streams.stream import SharedStream
from dpmesh.v1.error_pb2 import READER_TOO_SLOW, REPLICA_LOST
from dpmesh.v1.lease_pb2 import MoveReason
from dpmesh.v1.replica_pb2 import ClientFrame, Event, Journal, ReplicaFrame, Start
from dpmesh.v1.replica_pb2_grpc import ReplicaStub

UNREAD_LIMIT_BYTES = 16 << 20
ALL_UNREAD_LIMIT_BYTES = 1 << 30  # in this process; past it, an answer may be only this far behind:
_SLIGHTLY_BEHIND_BYTES = 64 << 10
# Takes a part at once, from within the frame's reader, or returns False to have it buffered.
Sink = Callable[[bytes], bool]


class TokenCounts(NamedTuple):
    """The usage of one answer. The cached tokens are among the prompt's."""

    prompt: int
    cached: int
    output: int


class _Unread:
    """A count of the answers' bytes that have arrived in this process and are still unread."""

    size_bytes = 0


_all_unread = _Unread()


class Attempt:
    """One replica's share of an answer: pieces of an HTTP body, or serialized GenerateResponses.

    Parts are bytes because a message inside a frame would keep the whole frame in memory.
    """

    def __init__(self, link: "Link", start: Start) -> None:
        self.link = link
        self.replica_id = start.lease.replica_id
        self.status = 0
        self.content_type = ""
        self.headers: Sequence[tuple[bytes, bytes]] = ()
        self.usage: TokenCounts | None = None  # once it is complete
        self.complete = False  # the last part has arrived, though it may be unread
        self.suspects = 0  # Error.suspects
        self.on_advice: Callable[[MoveReason.ValueType], None] | None = None  # for Event.move
        self._id = start.call_id
        self._journal = start.journal
        self._unmerged = bytearray()  # events' journals end to end; merging each costs a tenth of a token
        self._parts: deque[bytes] = deque()
        self._unread_bytes = 0
        self._error: MeshError | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._sink: Sink | None = None

    async def wait(self, sink: Sink | None = None) -> None:
        """Returns when there is a part to read or the answer is over. Raises if it failed instead.

        Meanwhile parts go to `sink`, if it takes them, and do not wake the reader.
        """
        try:
            self._sink = sink
            while not self._parts and not self.complete:
                if self._error:
                    self.merge_journal()  # `start` can now go elsewhere
                    raise copy(self._error)  # the original would make a cycle
                self._arrival = asyncio.get_running_loop().create_future()
                await self._arrival
        finally:
            self._sink = None

    def merge_journal(self) -> None:
        """Brings the journal in the attempt's `Start` up to date."""
        self._journal.MergeFromString(bytes(self._unmerged))
        self._unmerged.clear()

    @property
    def is_over(self) -> bool:
        return self.complete or self._error is not None

    @property
    def progress(self) -> int:
        """A number that changes with each part that arrives, at no cost to the parts."""
        return len(self._unmerged)

    @property
    def parts(self) -> int:
        return max(self._journal.delivered, Journal.FromString(bytes(self._unmerged)).delivered)

    def peek(self) -> bytes:
        return self._parts[0] if self._parts else b""

    def take(self) -> bytes | None:
        if not self._parts:
            return None
        self._count_unread(-len(self._parts[0]))
        return self._parts.popleft()

    def abort(self, error: MeshError | None = None) -> None:
        """Stops the replica's work, if any is left. A reader gets what has arrived, and then `error`."""
        if self.link.cancel(self._id):
            self._error = error
            self._wake()

    def close(self, error: MeshError | None = None) -> None:
        """Like `abort`, and drops what is unread. Whoever starts an attempt must read it all or close it."""
        self._parts.clear()
        self._count_unread(-self._unread_bytes)
        self.abort(error)

    def _count_unread(self, size_bytes: int) -> None:
        self._unread_bytes += size_bytes
        _all_unread.size_bytes += size_bytes

    def receive(self, event: Event) -> bool:
        """Returns whether this was the replica's last word on the call."""
        body = event.body
        if body and self._sink and not self._parts and not event.end and self._sink(body):
            self._unmerged += event.journal.SerializeToString()
            return False
        if event.HasField("error"):
            self._error, self.suspects = _errors.from_proto(event.error), event.error.suspects
        elif event.move:
            if self.on_advice:
                self.on_advice(event.move)
        elif self._unread_bytes > (
            UNREAD_LIMIT_BYTES if _all_unread.size_bytes <= ALL_UNREAD_LIMIT_BYTES else _SLIGHTLY_BEHIND_BYTES
        ):
            self.close(MeshError(READER_TOO_SLOW, f"{self._unread_bytes:,} bytes of the answer are unread"))
            return False
        else:
            if event.HasField("head"):
                head = event.head
                self.status, self.content_type = head.status, head.content_type
                self.headers = [(header.name, header.value) for header in head.headers]
            if part := body or event.generate.SerializeToString():
                self._parts.append(part)
                self._count_unread(len(part))
            self._unmerged += event.journal.SerializeToString()
            if event.end:
                self.complete, usage = True, event.usage
                self.usage = TokenCounts(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        self._wake()
        return self.is_over

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class Link(SharedStream[ClientFrame, ReplicaFrame]):
    """A client's Exchange call to one replica, on a connection of its own."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        super().__init__(transport.channel(address, credentials), ClientFrame)
        self.address = address
        self._attempts: dict[int, Attempt] = {}
        self._ids = count(1)

    @property
    def open_calls(self) -> int:
        return len(self._attempts)

    def start(self, start: Start, size_bytes: int = 64) -> Attempt:
        start.call_id = next(self._ids)
        self._outbox.frame(size_bytes).starts.append(start)
        attempt = self._attempts[start.call_id] = Attempt(self, start)
        return attempt

    def cancel(self, call_id: int) -> bool:
        """Returns whether the call was open."""
        if self._attempts.pop(call_id, None) is None:
            return False
        self._outbox.frame(8).cancels.append(call_id)
        return True

    def _open(self, channel: grpc.aio.Channel) -> "grpc.aio.StreamStreamCall[ClientFrame, ReplicaFrame]":
        return ReplicaStub(channel).Exchange()

    def _receive(self, frame: ReplicaFrame) -> None:
        for event in frame.events[:]:
            if (attempt := self._attempts.get(event.call_id)) and attempt.receive(event):
                del self._attempts[event.call_id]

    def _broken(self, error: MeshError | None) -> None:
        problem = "lost the connection to" if self.was_connected else "cannot connect to"
        for attempt in list(self._attempts.values()):
            lost = MeshError(REPLICA_LOST, f"{problem} replica {attempt.replica_id} at {self.address}")
            attempt.abort(error or lost)
