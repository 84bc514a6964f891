"""The three ways to call an `LLM`: wait for all results, await them, or take each as it finishes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Generic, ParamSpec

from dpmesh._tasks import cancel_and_wait
from dpmesh.client._offline.bridge import shared_bridge
from dpmesh.client._offline.run import PromptRun, R

P = ParamSpec("P")


def blocking(plan: Callable[P, PromptRun[R]]) -> Callable[P, list[R]]:
    @wraps(plan, assigned=["__doc__"])
    def method(*args: P.args, **kwargs: P.kwargs) -> list[R]:
        return shared_bridge().run(_in_order(plan(*args, **kwargs)))

    return method


def awaitable(plan: Callable[P, PromptRun[R]]) -> Callable[P, Coroutine[Any, Any, list[R]]]:
    @wraps(plan, assigned=["__doc__"])
    async def method(*args: P.args, **kwargs: P.kwargs) -> list[R]:
        return await shared_bridge().run_async(_in_order(plan(*args, **kwargs)))

    return method


def as_finished(plan: Callable[P, PromptRun[R]]) -> Callable[P, "Finishing[R]"]:
    @wraps(plan, assigned=["__doc__"])
    def method(*args: P.args, **kwargs: P.kwargs) -> Finishing[R]:
        return Finishing(plan(*args, **kwargs), owner=args[0])

    return method


def enqueuing(
    plan: Callable[P, PromptRun[R]], keep: Callable[[Any, PromptRun[R]], list[str]]
) -> Callable[P, list[str]]:
    @wraps(plan, assigned=[])
    def method(*args: P.args, **kwargs: P.kwargs) -> list[str]:
        """Keeps the prompts for `wait_for_completion` to run, and returns their ids."""
        return keep(args[0], plan(*args, **kwargs))

    return method


def all_three(
    plan: Callable[P, PromptRun[R]],
) -> tuple[Callable[P, list[R]], Callable[P, Coroutine[Any, Any, list[R]]], Callable[P, "Finishing[R]"]]:
    return blocking(plan), awaitable(plan), as_finished(plan)


async def _in_order(prompts: PromptRun[R]) -> list[R]:
    found: dict[int, R] = {}
    await prompts.run(found.__setitem__)
    return [found[index] for index in range(len(found))]


class Finishing(Generic[R]):
    """An iterable of (index, result), for `for` or `async for`. Leaving the loop aborts the other prompts."""

    def __init__(self, prompts: PromptRun[R], owner: object) -> None:
        self._prompts: PromptRun[R] = prompts
        self._owner = owner  # an LLM closes when it is dropped

    def __iter__(self) -> Iterator[tuple[int, R]]:
        bridge, feed = shared_bridge(), _Feed(self._prompts)
        try:
            while finished := bridge.run(feed.take()):
                yield from finished
        finally:
            bridge.clean_up(feed.stop())

    async def __aiter__(self) -> AsyncIterator[tuple[int, R]]:
        bridge, feed = shared_bridge(), _Feed(self._prompts)
        try:
            while finished := await bridge.run_async(feed.take()):
                for each in finished:
                    yield each
        finally:
            await bridge.run_async(feed.stop())


class _Feed(Generic[R]):
    """The results that have finished and not yet been taken. Its methods run on the bridge."""

    def __init__(self, prompts: PromptRun[R]) -> None:
        self._prompts: PromptRun[R] = prompts
        self._finished: list[tuple[int, R]] = []
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def take(self) -> list[tuple[int, R]]:
        """Waits for results. The list is empty once all have been taken."""
        if self._task is None:
            self._task = asyncio.create_task(self._prompts.run(self._put))
            self._task.add_done_callback(self._ended)
        while not self._finished and not self._task.done():
            self._changed.clear()
            await self._changed.wait()
        if not self._finished:
            self._task.result()
        finished, self._finished = self._finished, []
        return finished

    async def stop(self) -> None:
        if self._task:
            await cancel_and_wait(self._task)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log it, if the iterator has been abandoned
        self._changed.set()

    def _put(self, index: int, result: R) -> None:
        self._finished.append((index, result))
        self._changed.set()
