"""The socket between a supervisor and its child: it carries "I am up", and its end takes the child down."""

import os
import signal
import threading

FD_VARIABLE = "DPMESH_LIFELINE_FD"


class Lifeline:
    """The child's end. It does nothing in a process that has no supervisor."""

    def __init__(self) -> None:
        fd = os.environ.pop(FD_VARIABLE, None)
        self._fd = int(fd) if fd else None
        if self._fd is not None:
            os.set_inheritable(self._fd, False)
            threading.Thread(target=self._die_with_supervisor, args=[self._fd], daemon=True).start()

    def announce(self, line: str) -> None:
        if self._fd is not None:
            os.write(self._fd, f"{line}\n".encode())

    @staticmethod
    def _die_with_supervisor(fd: int) -> None:
        try:
            os.read(fd, 1)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # the supervisor made this process a group's leader
