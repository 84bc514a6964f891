"""A slot that starts its replica only while no other is loading on the same GPUs."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from dpmesh._tasks import background
from dpmesh.replica._supervisor.child import Child
from dpmesh.replica._supervisor.slot import Slot, State


class SharingSlot(Slot):
    """It takes the turn before each start, and keeps it until the replica is up or its processes are gone."""

    def __init__(self, turn: Callable[[], AbstractAsyncContextManager[None]], *args: Any) -> None:
        super().__init__(*args)
        self._turn = turn
        self._held = AsyncExitStack()
        self._up = asyncio.Event()

    async def run(self) -> None:
        async with self._held:
            await self._take_turn()
            await super().run()

    async def _until_exit(self, child: Child) -> None:
        self._up.clear()
        try:
            async with background(self._pass_turn_when_up()):
                await super()._until_exit(child)
        finally:
            if self._ordered.is_set():  # the next start will follow with no pause
                await self._take_turn()

    async def _pause(self) -> None:
        await self._held.aclose()
        await super()._pause()
        await self._take_turn()

    def _enter(self, state: State) -> None:
        super()._enter(state)
        if state is State.UP:
            self._up.set()

    async def _take_turn(self) -> None:
        await self._held.aclose()
        await self._held.enter_async_context(self._turn())

    async def _pass_turn_when_up(self) -> None:
        await self._up.wait()
        await self._held.aclose()
