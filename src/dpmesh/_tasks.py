"""Gives each asyncio task an owner: whoever starts one also waits for it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

_log = logging.getLogger(__name__)
T = TypeVar("T")


async def cancel_and_wait(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            _log.debug("a task ended with an error", exc_info=result)


@asynccontextmanager
async def background(coroutine: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Runs `coroutine` for as long as the block does."""
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        await cancel_and_wait(task)


@asynccontextmanager
async def vital(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Like `background`, but its failure ends the block, so that a server does not limp on without it."""
    owner = asyncio.current_task()
    assert owner
    async with background(coroutine) as task:
        task.add_done_callback(lambda _: task.cancelled() or not task.exception() or owner.cancel())
        try:
            yield
        finally:
            if task.done() and not task.cancelled():
                task.result()


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The result or the error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_and_wait(*tasks)


async def wait_up_to(event: asyncio.Event, limit_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            await event.wait()
