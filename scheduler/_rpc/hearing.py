"""Notices when the scheduler has been deaf, so that it does not take silence for an empty fleet."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from dpmesh.scheduler._fleet.datastore import Datastore

_PAUSE_S = 2.0  # between two looks, after which the fleet may have left for a standby
_POLL_INTERVAL_S = 0.05
T = TypeVar("T")


class Hearing:
    """The scheduler is settling for a while after it starts, wakes from a pause, or gains a fleet.

    Meanwhile it changes no count, and says "not ready" where it would say that there is no replica.
    """

    def __init__(self, datastore: Datastore, settling_s: float) -> None:
        self._datastore, self._settling_s = datastore, settling_s
        self._looked_at = time.monotonic()
        self._settled_at = self._looked_at + settling_s
        self._had_fleet = False
        self.look()

    @property
    def settling(self) -> bool:
        self.look()
        return self._datastore.settling

    def look(self) -> None:
        """Call it several times a second."""
        now, has_fleet = time.monotonic(), self._datastore.has_fleet
        if now - self._looked_at > _PAUSE_S or (has_fleet and not self._had_fleet):
            self._settled_at = now + self._settling_s
        self._looked_at, self._had_fleet = now, has_fleet
        self._datastore.settling = now < self._settled_at

    async def until_settled(self) -> None:
        while self.settling:  # noqa: ASYNC110
            await asyncio.sleep(max(0.001, self._settled_at - time.monotonic()))


async def once_rejoined(datastore: Datastore, find: Callable[[], T]) -> T:
    """What `find` gives. While the scheduler is settling, it waits for that to be something."""
    while not (found := find()) and datastore.settling:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL_S)
    return found
