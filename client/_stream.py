"""A bidirectional gRPC stream that many requests share, on a connection of its own."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Generic, TypeVar

import grpc

from dpmesh import _transport
from dpmesh._outbox import Outbox
from dpmesh._tasks import background

Out = TypeVar("Out")
In = TypeVar("In")


class SharedStream(ABC, Generic[Out, In]):
    """It is used until it breaks, and then replaced. Its owner cancels and awaits `task`."""

    def __init__(self, address: str, outbox: Outbox[Out]) -> None:
        self.address = address
        self._outbox = outbox
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: self._broken())

    @abstractmethod
    def _open(self, channel: grpc.aio.Channel) -> "grpc.aio.StreamStreamCall[Out, In]": ...

    @abstractmethod
    def _receive(self, frame: In) -> None: ...

    @abstractmethod
    def _broken(self) -> None:
        """Fails all that is in flight."""

    async def _run(self) -> None:
        async with _transport.channel(self.address) as channel:
            call = self._open(channel)
            with suppress(grpc.aio.AioRpcError):
                async with background(self._send(call)):
                    async for frame in call:
                        self._receive(frame)

    async def _send(self, call: "grpc.aio.StreamStreamCall[Out, In]") -> None:
        async for frame in self._outbox:
            await call.write(frame)
