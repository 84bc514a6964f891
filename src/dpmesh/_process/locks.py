"""Takes locks on files without blocking the event loop. A holder that is killed gives its locks up."""

import asyncio
import fcntl
from typing import IO, Any

_POLL_INTERVAL_S = 0.05


def try_lock(file: IO[Any]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def lock(file: IO[Any]) -> None:
    while not try_lock(file):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_INTERVAL_S)
