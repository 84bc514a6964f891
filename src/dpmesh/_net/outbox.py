"""Packs everything that becomes ready in one turn of the event loop into one frame."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

_FRAME_BYTES = 1 << 20
WINDOW_FRAMES = 32


class Counting(Protocol):
    """A frame that tells the other side how many of its frames have been read."""

    frames_read: int


Frame = TypeVar("Frame")
CountingFrame = TypeVar("CountingFrame", bound=Counting)


class Outbox(Generic[Frame]):
    """The sending side of a gRPC stream: an async iterator of frames.

    The first write wakes the sender, which runs after every task that is already runnable. So the requests
    that one engine step woke all land in the same frame, and no timer is needed.
    """

    def __init__(self, new_frame: Callable[[], Frame]) -> None:
        self._new_frame = new_frame
        self._frames: deque[Frame] = deque()
        self._sizes: deque[int] = deque()
        self._ready = asyncio.Event()
        self._closed = False
        self.unsent_bytes = 0

    def frame(self, size_bytes: int = 64) -> Frame:
        """The next frame to be sent, to which the caller now adds about `size_bytes`."""
        if not self._frames or self._sizes[-1] + size_bytes > _FRAME_BYTES:
            self._frames.append(self._new_frame())
            self._sizes.append(0)
            self._ready.set()
        self._sizes[-1] += size_bytes
        self.unsent_bytes += size_bytes
        return self._frames[-1]

    def alone(self) -> Frame:
        """A frame that nothing else will be added to."""
        return self.frame(_FRAME_BYTES + 1)

    def close(self) -> None:
        """Ends the iteration once the frames already written have gone."""
        self._closed = True
        self._ready.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        while not self._frames:
            if self._closed:
                raise StopAsyncIteration
            self._ready.clear()
            await self._ready.wait()
        self.unsent_bytes -= self._sizes.popleft()
        return self._frames.popleft()


class PacedOutbox(Outbox[CountingFrame]):
    """Stays a few frames ahead of the other side's reader, so that a busy reader gets fewer and fuller ones.

    A read takes two or three turns of the reader's event loop, however small the frame. HTTP/2 counts only
    bytes, and lets seconds' worth of small frames pile up before a reader that is short of CPU.
    """

    def __init__(self, new_frame: Callable[[], CountingFrame], *, leads: bool = False) -> None:
        """The client `leads`. A server counts aloud only once its client does, since a stub need not."""
        super().__init__(new_frame)
        self._counts_aloud = leads
        self._sent = self._read = self._reported = 0
        self._limit = math.inf

    def heard(self, frames_read: int) -> None:
        """Call it for each frame from the other side."""
        self._read += 1
        if frames_read:
            self._limit, self._counts_aloud = frames_read + WINDOW_FRAMES, True
        if self._owes_report():
            self.frame(0)
        if self._frames:
            self._ready.set()

    def _owes_report(self) -> bool:
        """A report passes the limit, or the two sides could each wait for the other's."""
        return self._counts_aloud and self._read - self._reported >= WINDOW_FRAMES // 2

    async def __anext__(self) -> CountingFrame:
        while self._sent >= self._limit and not self._owes_report() and not self._closed:
            self._ready.clear()
            await self._ready.wait()
        frame = await super().__anext__()
        if self._counts_aloud:
            frame.frames_read = self._reported = self._read
        self._sent += 1
        return frame
