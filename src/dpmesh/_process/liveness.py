"""The socket on which a child tells its supervisor that it is up, and that its event loop still turns."""

import asyncio
import logging
import os
import socket
from contextlib import suppress

_log = logging.getLogger(__name__)
FD_VARIABLE = "DPMESH_LIVENESS_FD"
_PULSE_INTERVAL_S = 0.5


def parent_socket() -> socket.socket | None:
    """Takes the child's end of the socket. It is None in a process that has no supervisor."""
    if not (fd := os.environ.pop(FD_VARIABLE, None)):
        return None
    os.set_inheritable(int(fd), False)
    os.set_blocking(int(fd), True)  # it is not if the parent has a default timeout for its sockets
    return socket.socket(fileno=int(fd))


class Liveness:
    """A child's signs of life. It does nothing in a process that has no supervisor."""

    def __init__(self) -> None:
        self._socket = parent_socket()
        self._is_up = False

    def announce(self, line: str) -> None:
        self._is_up = True
        if self._socket:
            with suppress(OSError):  # a supervisor that is paused or gone
                self._socket.send(f"{line}\n".encode(), socket.MSG_DONTWAIT)

    def warn(self, line: str) -> None:
        """Logs it, and has the supervisor show it on its terminal."""
        _log.warning("%s", line)
        if self._is_up:
            self.announce(line)

    async def pulse(self) -> None:
        """Sends an empty line at intervals, once the process has announced itself. It never returns."""
        while True:
            await asyncio.sleep(_PULSE_INTERVAL_S)
            if self._is_up:
                self.announce("")
