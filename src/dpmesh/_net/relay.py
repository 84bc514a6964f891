"""A stream to the scheduler on which each message, both ways, replaces the last."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from dpmesh._net.reconnect import keep_calling
from dpmesh._tasks import first_of

LOOK_INTERVAL_S = 0.05
Up = TypeVar("Up")
Down = TypeVar("Down")


async def relay(
    open_call: Callable[[], "grpc.aio.StreamStreamCall[Up, Down]"],
    state: Callable[[], Up],
    hear: Callable[[Down | None], None],
    changed: asyncio.Event | None = None,
) -> None:
    """Sends `state()` whenever it differs, and reconnects for ever. `hear` gets None for a lost call.

    It looks at the state when `changed` is set, or without that event at short intervals.
    """

    async def send(call: Any) -> None:
        sent = None
        while True:
            if changed:
                changed.clear()
            if (now := state()) != sent:
                await call.write(sent := copy.copy(now))
            await (changed.wait() if changed else asyncio.sleep(LOOK_INTERVAL_S))

    async def receive(call: Any) -> None:
        async for message in call:
            hear(message)

    await keep_calling(open_call, lambda call: first_of(send(call), receive(call)), lambda: hear(None))
