"""Keeps a stream to the scheduler open."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

import grpc

from dpmesh._net.directory import RECONNECT_PAUSE_S

Call = TypeVar("Call", bound=grpc.aio.RpcContext)


async def keep_calling(
    open_call: Callable[[], Call], use: Callable[[Call], Awaitable[None]], lost: Callable[[], None]
) -> NoReturn:
    while True:
        call = open_call()
        try:
            with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # a write after its end
                await use(call)
        finally:
            call.cancel()
        lost()
        await asyncio.sleep(RECONNECT_PAUSE_S)
