"""Works out the state that a replica reports, from the causes that keep it from being ready."""

import asyncio
from typing import Literal

from dpmesh._lifecycle import DRAINED, DRAINING, LOADING, NEXT, READY, UNHEALTHY, UNREACHABLE, State

Cause = Literal["load", "route", "group", "weights", "failures", "drain", "death"]


class Lifecycle:
    """One replica's state. Each cause holds it in some state until it is lifted; with none, it is ready."""

    def __init__(self, changed: asyncio.Event, *, is_rank: bool) -> None:
        # This counts drains and their undoings, so that the ranks of a group agree by taking the highest.
        self.drains = 0
        self.stopping = False  # a drain that cannot be undone
        self.peers_empty = asyncio.Event()  # the other ranks of its group need this one no longer
        self.held: dict[Cause, State] = {"load": LOADING, "route": LOADING}
        self._changed = changed
        self._has_been_whole = False
        self.follow_group(0, stopping=False, ready=not is_rank, empty=not is_rank)

    def state(self, *, busy: bool) -> State:
        state = next((state for state in NEXT if state in self.held.values()), READY)
        return DRAINED if state == DRAINING and not busy and self.peers_empty.is_set() else state

    @property
    def is_fit(self) -> bool:
        """Whether its own engine can take requests."""
        return self.held.keys().isdisjoint(("load", "failures", "death"))

    def hold(self, cause: Cause, state: State | None) -> None:
        """Holds the replica in `state` for this cause. None lifts the cause."""
        self.held.pop(cause, None)
        if state:
            self.held[cause] = state
        self._changed.set()

    def reached(self, reachable: bool) -> None:
        self.hold("route", None if reachable else UNREACHABLE)

    def drain(self, draining: bool, *, for_good: bool = False) -> None:
        self.stopping |= for_good
        self.drains += not for_good and draining != self.drains % 2
        self.hold("drain", DRAINING if self.stopping or self.drains % 2 else None)

    def follow_group(self, drains: int, *, stopping: bool, ready: bool, empty: bool) -> None:
        self.drains, self.stopping = drains, stopping
        self.drain(drains % 2 == 1)
        self._has_been_whole |= ready and self.is_fit
        self.hold("group", None if ready else UNHEALTHY if self._has_been_whole else LOADING)
        self.peers_empty.set() if empty else self.peers_empty.clear()
