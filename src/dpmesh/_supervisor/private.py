"""The supervisor of a private mesh, as a child of the process that owns it, such as one with an `LLM`.

It reads a pickled MeshConfig from its liveness socket, and answers there with one JSON array on each line:
["notice", TEXT], ["error", TEXT] or
["replicas", SCHEDULER, SHIM, ANY_IS_READY, ALL_HAVE_SETTLED, ANY_HAS_DIED].
"""

import asyncio
import json
import pickle
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

import uvloop

from dpmesh._errors import MeshError, StartError, one_line
from dpmesh._lifecycle import FAILED, READY
from dpmesh._process.liveness import parent_socket
from dpmesh._process.slot import Slot
from dpmesh._supervisor.progress import Progress
from dpmesh._supervisor.supervise import supervise


class _OwnerProgress(Progress):
    """Progress that goes to the mesh's owner as events, and is silent about a good start."""

    def __init__(self, owner: socket.socket) -> None:
        super().__init__()
        self._owner = owner
        self._troubled = False

    def send(self, *event: object) -> None:
        with suppress(OSError):  # the owner has gone, and this process is about to be killed
            self._owner.sendall(f"{json.dumps(event)}\n".encode())

    def say(self, text: str, file: TextIO | None = None) -> None:
        self.send("notice", text)

    def tell(self, text: str) -> None:
        pass

    def replica_changed(self, slot: Slot, slots: Sequence[Slot]) -> None:
        states = {other.state for other in slots}
        self._troubled |= bool(slot.exits_in_a_row)
        settled = states - {FAILED} == {READY}
        shim = str(self.endpoints[0]) if self.endpoints else ""
        self.send("replicas", str(self.scheduler), shim, READY in states, settled, self._troubled)


async def _main() -> int:
    owner, task = parent_socket(), asyncio.current_task()
    assert owner
    assert task
    with owner.makefile("rb") as stream:
        config = pickle.load(stream)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    progress = _OwnerProgress(owner)
    try:
        with suppress(asyncio.CancelledError):
            await supervise(config, progress)
    except (StartError, MeshError) as error:
        progress.send("error", one_line(str(error)))
        return error.exit_code if isinstance(error, StartError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(uvloop.run(_main()))
