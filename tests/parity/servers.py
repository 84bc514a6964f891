"""Plain `vllm serve` and `dpctl up`, started side by side from one command line."""

import socket
from contextlib import contextmanager

from tests.support.engines import BOOT_LIMIT_S
from tests.support.processes import running, starting_up


@contextmanager
def side_by_side(*words, bin, env):
    """Gives the mesh and vLLM's URL. The port stays bound, so that nobody else is given it meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        with (
            starting_up(*words, bin=bin, env=env) as up,
            running(bin / "vllm", "serve", *words, "--host", "127.0.0.1", "--port", port, env=env) as plain,
        ):
            plain.expect("Application startup complete", BOOT_LIMIT_S)
            yield up.wait_ready(BOOT_LIMIT_S), f"http://127.0.0.1:{port}"
