"""Keeps the shared memory of --kv-share from outlasting a replica that is killed."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dpmesh._process.locks import try_lock

_PREFIX = "dpmesh-kv-"


@contextmanager
def naming_memory(folder: Path = Path("/dev/shm")) -> Iterator[str]:
    """Yields an id for vLLM's connector, which names its files of shared memory after it.

    Leave the block once the engine has mapped them. They then have no name, and end with its processes.
    """
    remove_abandoned(folder)
    path = folder / f"{_PREFIX}{secrets.token_hex(8)}.lock"
    with path.open("xb", buffering=0) as file:
        try_lock(file)
        file.write(b"locked")  # only now do others try it
        try:
            yield path.stem
        finally:
            _remove(path)


def remove_abandoned(folder: Path) -> None:
    """Removes the files of replicas that were killed within `naming_memory`."""
    for lock in folder.glob(f"{_PREFIX}*.lock"):
        with suppress(OSError), lock.open("rb") as file:
            if file.read() and try_lock(file):
                _remove(lock)


def _remove(lock: Path) -> None:
    for file in (*lock.parent.glob(f"vllm_offload_{lock.stem}*"), lock):
        file.unlink(missing_ok=True)
