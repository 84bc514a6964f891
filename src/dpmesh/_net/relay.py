"""Runs either end of a stream to the scheduler on which each message replaces the one before."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import grpc

from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.transport import Context
from dpmesh._tasks import first_of

LOOK_INTERVAL_S = 0.05
Up = TypeVar("Up")
Down = TypeVar("Down")


async def relay(
    scheduler: SchedulerConnection,
    open_call: Callable[[grpc.aio.Channel], "grpc.aio.StreamStreamCall[Up, Down]"],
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

    await scheduler.keep_calling(open_call, lambda c: first_of(send(c), receive(c)), lambda _: hear(None))


async def answer_relay(
    context: Context,
    messages: AsyncIterator[Up],
    hear: Callable[[Up], None],
    view: Callable[[], object],
    changed: asyncio.Event,
    pause_s: Callable[[], float] = lambda: 0,
) -> None:
    """The scheduler's end. It sends `view()` whenever `changed` is set, until the messages end."""

    async def receive() -> None:
        async for message in messages:
            hear(message)

    async def send() -> None:
        while await changed.wait():
            changed.clear()
            await context.write(view())
            await asyncio.sleep(pause_s())

    await first_of(receive(), send())
