"""Runs a bidirectional gRPC stream that many requests share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net.outbox import Counting, PacedOutbox
from dpmesh._tasks import background

Out = TypeVar("Out", bound=Counting)
In = TypeVar("In", bound=Counting)
_Dial = AbstractAsyncContextManager[grpc.aio.Channel]


class SharedStream(ABC, Generic[Out, In]):
    """A stream that is used until it breaks, and is then replaced. Its owner cancels and awaits `task`."""

    def __init__(self, dial: _Dial, new_frame: Callable[[], Out]) -> None:
        self.was_connected = False
        self._outbox = PacedOutbox(new_frame, leads=True)
        self.task = asyncio.create_task(self._run(dial))
        self.task.add_done_callback(self._ended)

    @abstractmethod
    def _open(self, channel: grpc.aio.Channel) -> "grpc.aio.StreamStreamCall[Out, In]": ...

    @abstractmethod
    def _receive(self, frame: In) -> None: ...

    @abstractmethod
    def _broken(self, error: MeshError | None) -> None:
        """Fails all that is in flight: with the server's own error, if it sent one."""

    def _ended(self, task: asyncio.Task[MeshError | None]) -> None:
        self._broken(None if task.cancelled() or task.exception() else task.result())

    async def _run(self, dial: _Dial) -> MeshError | None:
        async with dial as channel:
            call = self._open(channel)
            try:
                async with background(self._send(call)):
                    async for frame in call:
                        self.was_connected = True
                        self._outbox.heard(frame.frames_read)
                        self._receive(frame)
            except grpc.aio.AioRpcError as error:
                return _errors.from_rpc(error)
            finally:
                call.cancel()
        return None

    async def _send(self, call: "grpc.aio.StreamStreamCall[Out, In]") -> None:
        async for frame in self._outbox:
            await call.write(frame)
            self.was_connected = True
