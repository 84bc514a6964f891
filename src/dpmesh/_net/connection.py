"""Dials the scheduler and reconnects to it, for every client, replica and supervisor."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net import transport
from dpmesh._net.credentials import Credentials

_RECONNECT_PAUSE_S = 0.25
Call = TypeVar("Call", bound=grpc.aio.RpcContext)


class SchedulerConnection:
    """One channel that all of its owner's calls share, since each costs the scheduler memory and pings."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address, self.credentials = address, credentials
        self._channels: dict[asyncio.AbstractEventLoop, grpc.aio.Channel] = {}  # at most one

    @property
    def channel(self) -> grpc.aio.Channel:
        """A channel dies with its event loop, so a second `asyncio.run` gets a new one."""
        if (loop := asyncio.get_running_loop()) not in self._channels:
            self._channels = {loop: transport.channel(self.address, self.credentials)}
        return self._channels[loop]

    async def aclose(self) -> None:
        if channel := self._channels.pop(asyncio.get_running_loop(), None):
            await channel.close()

    @contextmanager
    def calling(self) -> Iterator[grpc.aio.Channel]:
        """Gives the channel, and turns the failure of a call on it into a MeshError."""
        try:
            yield self.channel
        except grpc.aio.AioRpcError as error:
            raise _errors.from_scheduler_rpc(error, self.address) from None

    async def keep_calling(
        self,
        open_call: Callable[[grpc.aio.Channel], Call],
        use: Callable[[Call], Awaitable[None]],
        lost: Callable[[MeshError], None],
    ) -> NoReturn:
        """Keeps one stream open for ever. `lost` is told why each call ended, and then another begins."""
        while True:
            call = open_call(self.channel)
            try:
                await use(call)
                lost(_errors.no_scheduler(self.address))
            except grpc.aio.AioRpcError as error:
                lost(_errors.from_scheduler_rpc(error, self.address))
            except asyncio.InvalidStateError:  # a write after the call's end
                lost(_errors.no_scheduler(self.address))
            finally:
                call.cancel()
            await asyncio.sleep(_RECONNECT_PAUSE_S)
