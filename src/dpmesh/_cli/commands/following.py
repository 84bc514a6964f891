"""Lets a command that has begun some work outlast a restart of the scheduler, as the work does."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import TypeVar

from dpmesh._cli.tables import note
from dpmesh._errors import MeshError, StartError
from dpmesh._limits import MISSING_LIMIT_S
from dpmesh.client._control import Control
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, NO_REPLICA, NO_SCHEDULER, REPLICA_NOT_FOUND
from dpmesh.v1.fleet_pb2 import ReplicaStatus

OUTAGE_LIMIT_S = 60.0
POLL_INTERVAL_S = 0.2
_NOT_YET_HEARD = (MODEL_NOT_FOUND, NO_REPLICA, REPLICA_NOT_FOUND)
T = TypeVar("T")


async def outlasting(call: Callable[[], Awaitable[T]], *, is_known: bool = True) -> T:
    """Repeats the call while the scheduler is away, or has yet to hear again of what the call names.

    Unless that `is_known` to exist, a scheduler that has not been away is believed at once.
    """
    give_up_at = None
    while True:
        try:
            return await call()
        except MeshError as error:
            is_away = error.reason == NO_SCHEDULER
            if not is_away and not ((is_known or give_up_at) and error.reason in _NOT_YET_HEARD):
                raise
            give_up_at = give_up_at or time.monotonic() + OUTAGE_LIMIT_S
            if time.monotonic() > give_up_at:
                away = f"the scheduler has been away for {OUTAGE_LIMIT_S:g} s; what was begun goes on"
                raise StartError(away if is_away else error.message) from None
        await asyncio.sleep(POLL_INTERVAL_S)


async def following_replicas(control: Control, ids: Collection[str]) -> AsyncIterator[list[ReplicaStatus]]:
    """These replicas at intervals. One is left out only once it has been absent for a long while."""
    absent_s = 0.0  # counted only while a scheduler answers
    while True:
        found = [replica for replica in await outlasting(control.replicas) if replica.info.id in ids]
        absent_s = absent_s + POLL_INTERVAL_S if len(found) < len(ids) else 0
        if not 0 < absent_s < MISSING_LIMIT_S:
            yield found
        await asyncio.sleep(POLL_INTERVAL_S)


def note_if_unsaved(unsaved: bool) -> None:
    if unsaved:
        note("This change lasts until `dpctl up` restarts. To keep it, start that with --state-dir.")
