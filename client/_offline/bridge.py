"""Runs all mesh traffic on one thread's event loop, so that any thread and any loop can be the caller."""

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
_WAKE_INTERVAL_S = 0.1


class Bridge:
    """A thread with an event loop, on which other threads and loops run their coroutines."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._report)
        self._thread = threading.Thread(target=self._loop.run_forever, name="dpmesh", daemon=True)
        self._thread.start()

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # gRPC wakes every loop that uses it through one socket, and those that come second find it empty.
        if os.getpid() == self._pid and not isinstance(context.get("exception"), BlockingIOError):
            loop.default_exception_handler(context)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks. Ctrl-C cancels the coroutine, and is raised once that has cleaned up."""
        tasks: list[asyncio.Task[Any] | None] = []

        async def watched() -> T:
            tasks.append(asyncio.current_task())
            return await coroutine

        async def ended() -> None:
            await asyncio.gather(*filter(None, tasks), return_exceptions=True)

        future = self._submit(watched())
        try:
            return _wait(future)
        finally:
            if future.cancel():
                _wait(self._submit(ended()))

    def clean_up(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Like `run`, for a finalizer: it may be called on any thread, in a fork, or as Python ends."""
        if os.getpid() != self._pid or sys.is_finalizing():
            coroutine.close()
        elif threading.current_thread() is self._thread:
            self._submit(coroutine)
        else:
            _wait(self._submit(coroutine))

    async def run_async(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._submit(coroutine))


def _wait(future: Future[T]) -> T:
    """A notebook's interrupt, and a signal that lands on another thread, do not end an untimed wait."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_WAKE_INTERVAL_S)
    return future.result()


_bridges: dict[int, Bridge] = {}
_lock = threading.Lock()


def shared_bridge() -> Bridge:
    with _lock:
        if os.getpid() not in _bridges:  # a forked child has not inherited the thread
            _bridges[os.getpid()] = Bridge()
        return _bridges[os.getpid()]
