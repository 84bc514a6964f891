"""Stands between vLLM's serving code and its engine, to see the moment that a request reaches the engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from dpmesh.replica._engine import Work

current_work: ContextVar[Work] = ContextVar("current_work")


class EngineProxy:
    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        return _submit(current_work.get(), self._llm.generate(*args, **kwargs))

    def encode(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        return _submit(current_work.get(), self._llm.encode(*args, **kwargs))


async def _submit(work: Work, outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    work.on_submit()  # the engine takes the request on the first iteration, not on the call
    async with aclosing(outputs):
        async for output in outputs:
            yield output
