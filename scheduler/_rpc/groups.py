"""The Groups service: it tells the ranks of each group what the others say."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net.transport import Context
from dpmesh._tasks import first_of
from dpmesh.v1.error_pb2 import INVALID_REQUEST
from dpmesh.v1.groups_pb2 import GroupView, RankState

_PAUSE_PER_RANK_S = 0.002  # between views, since each change goes to every rank and lists them all


@dataclass
class _Room:
    states: dict[asyncio.Event, RankState] = field(default_factory=dict)  # by what wakes each rank's call

    def changed(self) -> None:
        for wake in self.states:
            wake.set()


class GroupsService:
    def __init__(self) -> None:
        self._rooms: dict[str, _Room] = {}

    async def Meet(self, states: AsyncIterator[RankState], context: Context) -> None:
        states = aiter(states)
        first = await anext(states, RankState())
        if not (group := first.rank.group):
            await _errors.abort(context, MeshError(INVALID_REQUEST, "a rank must name its group"))
        room, wake = self._rooms.setdefault(group, _Room()), asyncio.Event()

        async def read() -> None:
            async for state in states:
                room.states[wake] = state
                room.changed()

        async def write() -> None:
            while await wake.wait():
                wake.clear()
                await context.write(GroupView(ranks=room.states.values()))
                await asyncio.sleep(_PAUSE_PER_RANK_S * len(room.states))

        room.states[wake] = first
        room.changed()
        try:
            await first_of(read(), write())
        finally:
            del room.states[wake]
            room.changed()
            if not room.states:
                del self._rooms[group]
