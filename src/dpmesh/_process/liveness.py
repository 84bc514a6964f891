"""The socket on which a child tells its supervisor that it is up, and that its event loop still turns."""

import asyncio
import os
from contextlib import suppress

FD_VARIABLE = "DPMESH_LIVENESS_FD"
_PULSE_INTERVAL_S = 0.5


class Liveness:
    """The child's end. It does nothing in a process that has no supervisor."""

    def __init__(self) -> None:
        fd = os.environ.pop(FD_VARIABLE, None)
        self._fd = int(fd) if fd else None
        self._is_up = False
        if self._fd is not None:
            os.set_inheritable(self._fd, False)
            os.set_blocking(self._fd, False)

    def announce(self, line: str) -> None:
        self._is_up = True
        if self._fd is not None:
            with suppress(OSError):  # a supervisor that is paused or gone
                os.write(self._fd, f"{line}\n".encode())

    async def pulse(self) -> None:
        """It never returns."""
        while True:
            await asyncio.sleep(_PULSE_INTERVAL_S)
            if self._is_up:
                self.announce("")
