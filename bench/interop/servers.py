"""Real weights on a CPU: a mesh of two replicas, and plain `vllm serve` with the same flags."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.engines import BOOT_LIMIT_S, MODEL, REAL_ENV, REAL_FLAGS, real_bin
from tests.support.processes import running, starting_up

_FLAGS = [*REAL_FLAGS, "--max-model-len", 2048, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


class Servers(NamedTuple):
    shim: str
    shim_grpc: str
    plain: str


def vllm_environment(folder: Path) -> dict[str, str]:
    """The `vllm` command looks up its own version under a name that the community build does not have."""
    alias = folder / "alias" / "vllm.dist-info"
    alias.mkdir(parents=True, exist_ok=True)
    (alias / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    return {**REAL_ENV, "PYTHONPATH": str(alias.parent)}


@contextmanager
def serving(folder: Path) -> Iterator[Servers]:
    with socket.socket() as reserved:  # or some other server could take the port while vLLM starts
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        serve = [real_bin() / "vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", port, *_FLAGS]
        with (
            starting_up(MODEL, "--replicas", 2, *_FLAGS, bin=real_bin(), env=REAL_ENV) as up,
            running(*serve, env=vllm_environment(folder)) as plain,
        ):
            plain.expect("Application startup complete", BOOT_LIMIT_S)
            up.wait_ready(BOOT_LIMIT_S)
            yield Servers(up.url, up.grpc, f"http://127.0.0.1:{port}")
