"""A child's log file, and the line in it that says why the child died."""

import re
import shutil
import signal
import tempfile
from pathlib import Path
from typing import BinaryIO

from dpmesh._errors import ERROR_PREFIX, UsageError, one_line

_ROTATE_BYTES = 64 << 20
_TAIL_BYTES = 64 << 10
_READ_BYTES = 1 << 20
_SHOWN_LINES = 12
_EXCEPTION = re.compile(r"(?:^|[\])] )([\w.]+(?:Error|Exception): .*)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def log_folder(given: str | None) -> Path:
    """Makes the folder that was asked for, or else a new temporary one."""
    try:
        folder = Path(given or tempfile.mkdtemp(prefix="dpmesh-"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the log folder {error.filename}: {error.strerror}") from error
    return folder


class Log:
    """The file that takes one process's output, across its restarts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start = 0  # where the latest process began to write

    def open_for_child(self) -> BinaryIO:
        file = self.path.open("ab")
        self._start = file.tell()
        return file

    def rotate_if_large(self) -> None:
        if self.path.exists() and self.path.stat().st_size > _ROTATE_BYTES:
            shutil.copyfile(self.path, f"{self.path}.1")
            self.path.write_bytes(b"")  # in place, since the child has it open
            self._start = 0

    def remove(self) -> None:
        for path in (self.path, Path(f"{self.path}.1")):
            path.unlink(missing_ok=True)

    def tail(self) -> list[str]:
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(max(self._start, self.path.stat().st_size - _TAIL_BYTES))
            text = _COLOUR.sub("", file.read().decode(errors="replace"))
        return [line for line in text.splitlines() if line.strip()]

    def read(self, offset: int | None) -> tuple[str, int]:
        """Whole lines from `offset`, or else the last ones, and where they end. It spans restarts."""
        if not self.path.exists():
            return "", 0
        size = self.path.stat().st_size
        start = max(0, size - _READ_BYTES) if offset is None else offset if offset <= size else 0
        with self.path.open("rb") as file:
            file.seek(start)
            if offset is None and start:
                start += len(file.readline())
            data = file.read(_READ_BYTES)
        if b"\n" in data or len(data) < _READ_BYTES:
            data = data[: data.rfind(b"\n") + 1]
        return _COLOUR.sub("", data.decode(errors="replace")), start + len(data)

    def last_lines(self) -> str:
        return "\n".join(f"  {one_line(line)}" for line in self.tail()[-_SHOWN_LINES:])

    def cause(self, exit_code: int) -> str:
        """The first exception, since those after it are consequences; or else the process's own last word."""
        if exit_code < 0:
            return f"ended by a signal: {signal.strsignal(-exit_code)}"
        lines, in_traceback = self.tail(), False
        for line in lines:
            in_traceback |= "Traceback (most recent call last)" in line and "WARNING" not in line
            if in_traceback and (match := _EXCEPTION.search(line)):
                return one_line(match[1])
        own = [line.removeprefix(ERROR_PREFIX) for line in lines if line.startswith(ERROR_PREFIX)]
        return one_line(own[-1]) if own else f"exited with status {exit_code}"
