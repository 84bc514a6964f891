"""Finds what a healthy engine is waiting for when it takes no step. It does not import vLLM.

CPU time tells nothing: an engine that waits for a lock uses none, and one whose GPU hangs spins.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

_COMPILERS = frozenset({"cc1", "cc1plus", "nvcc", "cicc", "ptxas", "hipcc", "ninja"})
_LATELY_S = 10.0
_MOST_FILES = 20_000  # of one cache, newest folders first
_READING_BYTES = 1 << 20  # between two looks


def compile_caches(environ: Mapping[str, str]) -> list[Path]:
    """Where kernels go that are built on first use. Engines on one host, or on one volume, share them."""
    home = Path(os.path.expanduser("~"))
    cache = Path(environ.get("XDG_CACHE_HOME", home / ".cache"))
    vllm = Path(environ.get("VLLM_CACHE_ROOT", cache / "vllm"))
    defaults = {
        "TRITON_CACHE_DIR": Path(environ.get("TRITON_HOME", home), ".triton", "cache"),
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "TORCHINDUCTOR_CACHE_DIR": vllm / "torch_compile_cache",
        "DG_JIT_CACHE_DIR": vllm / "deep_gemm",
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "AITER_JIT_DIR": home / ".aiter",
    }
    return [
        Path(environ.get("FLASHINFER_WORKSPACE_BASE", home), ".cache", "flashinfer"),
        *(Path(environ.get(name, default)) for name, default in defaults.items()),
        *Path(tempfile.gettempdir()).glob("torchinductor_*"),
    ]


class Silence:
    """Looks at this process's descendants and at the compile caches. A look blocks on the disk."""

    def __init__(self, caches: list[Path]) -> None:
        self._caches = caches
        self._read_bytes: dict[psutil.Process, tuple[float, int]] = {}

    def reason(self) -> str:
        """It is empty if nothing explains the silence."""
        now, before, self._read_bytes = time.time(), self._read_bytes, {}
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return ""
                if process.name() in _COMPILERS:
                    return f"{process.name()} is compiling a kernel"
                self._read_bytes[process] = now, process.io_counters().read_bytes
        for process, (at, count) in before.items():
            if now - at < _LATELY_S and self._read_bytes.get(process, (0, 0))[1] - count > _READING_BYTES:
                return "it is reading from a disk, as for an adapter"
        for cache in self._caches:
            for changed_at, path in islice(_newest_first(cache), _MOST_FILES):
                if abs(now - changed_at) < _LATELY_S or (path.endswith(".lock") and _is_locked(path)):
                    return f"a kernel is being built in {cache}"
        return ""


def _newest_first(folder: Path | str) -> Iterator[tuple[float, str]]:
    found = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                found.append((entry.stat(follow_symlinks=False).st_mtime, entry.path, is_folder))
    for changed_at, path, is_folder in sorted(found, reverse=True):
        yield changed_at, path
        if is_folder:
            yield from _newest_first(path)


def _is_locked(path: str) -> bool:
    """This sees a holder in another container too."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
