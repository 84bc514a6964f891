"""Tells the ranks of each expert-parallel group what the others say."""

import asyncio
from collections.abc import AsyncIterator

from dpmesh import _errors
from dpmesh._net.relay import answer_relay
from dpmesh._net.transport import Context
from dpmesh.v1.groups_pb2 import GroupView, RankState

_PAUSE_PER_RANK_S = 0.002  # between views, since each change goes to every rank and lists them all


class GroupsService:
    """The `dpmesh.v1.Groups` service. It only passes states on, and the ranks draw the conclusions."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[asyncio.Event, RankState]] = {}  # by what wakes each rank's call

    async def Meet(self, states: AsyncIterator[RankState], context: Context) -> None:
        first = await anext(states := aiter(states), RankState())
        if not (group := first.rank.group):
            raise _errors.invalid("a rank must name its group")
        ranks, wake = self._groups.setdefault(group, {}), asyncio.Event()

        def hear(state: RankState | None) -> None:
            if state:
                ranks[wake] = state
            for other in ranks:
                other.set()

        def view() -> GroupView:
            return GroupView(ranks=ranks.values())

        hear(first)
        try:
            await answer_relay(context, states, hear, view, wake, lambda: _PAUSE_PER_RANK_S * len(ranks))
        finally:
            del ranks[wake]
            hear(None)
            if not ranks:
                del self._groups[group]
