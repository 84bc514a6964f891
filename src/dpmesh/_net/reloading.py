"""Keeps a value that is read from files up to date while a server runs."""

import asyncio
import os
import stat
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar

from dpmesh._errors import UsageError

POLL_INTERVAL_S = 0.5
T = TypeVar("T")


class Reloading(Generic[T]):
    """What `load` last made of the files. A change that it refuses leaves the value as it was."""

    def __init__(self, paths: Sequence[str], load: Callable[[], T]) -> None:
        self._paths = paths
        self._load = load
        self._loaded = self._stamps()
        self.value = load()

    def _stamps(self) -> list[object]:
        return list(map(_stamp, self._paths))

    def refresh(self) -> str:
        """Reads the files again if they have changed, and returns a line that says how that went."""
        if (stamps := self._stamps()) == self._loaded:
            return ""
        self._loaded = stamps
        try:
            self.value = self._load()
        except UsageError as error:
            return f"Not reloaded, so the old contents stay in use: {error}"
        return f"Reloaded {', '.join(dict.fromkeys(self._paths))}"

    async def follow(self, say: Callable[[str], None], use: Callable[[T], object] = id) -> NoReturn:
        """Waits for each change to settle, since half of a key file is a valid one."""
        while True:
            before, value = self._stamps(), self.value
            await asyncio.sleep(POLL_INTERVAL_S)
            if self._stamps() == before and (outcome := self.refresh()):
                say(outcome)
            if self.value is not value:
                use(self.value)


def _stamp(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError as error:
        return error.errno
    # A pipe can be read only once.
    return (found.st_ino, found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else None
