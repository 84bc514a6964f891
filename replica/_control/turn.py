"""Lets replicas that sleep when idle take turns on their GPUs, so that only one of them is awake on each.

Both the turn and the wish for it are locks on files, which a replica that is killed gives up.
"""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from dpmesh._process.locks import lock, try_lock

LOCKS_VARIABLE = "DPMESH_GPU_LOCKS"  # a supervisor's list of paths, one for each of the replica's GPUs


class GpuTurn:
    """One replica's turn. With no paths, it shares no GPU and never waits."""

    def __init__(self, paths: str = "") -> None:
        self._paths = sorted(filter(None, paths.split(os.pathsep)))  # or two could wait for each other
        self._held: ExitStack | None = None

    @property
    def is_wanted(self) -> bool:
        """Whether another replica waits for it."""
        with ExitStack() as files:
            return not all(try_lock(files.enter_context(_open(f"{path}.wish"))) for path in self._paths)

    async def take(self) -> None:
        if self._held is not None:
            return
        with ExitStack() as held:
            for path in self._paths:
                with _open(f"{path}.wish") as wish:  # so one that has just had its turn goes to the back
                    for file in (wish, held.enter_context(_open(path))):
                        await lock(file)
            self._held = held.pop_all()

    def give_up(self) -> None:
        if self._held is not None:
            self._held.close()
        self._held = None


def _open(path: str) -> IO[str]:
    Path(path).parent.mkdir(mode=0o700, exist_ok=True)  # a cleaner may have taken it
    return open(path, "a")
