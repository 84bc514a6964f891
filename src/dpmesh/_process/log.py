"""A child's log file, and the line in it that says why the child died."""

import errno
import logging
import os
import re
import shutil
import signal
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from weakref import finalize

from dpmesh._errors import ERROR_PREFIX, UsageError, one_line

_log = logging.getLogger(__name__)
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
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write in the log folder {folder}: {error.strerror}") from error
    return folder


class Log:
    """The file that takes one process's output, across its restarts. No trouble with it stops a process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._start = 0  # where the latest process began to write
        self._held: Path | None = None  # reaches that process's file even after a cleaner has removed it
        self._let_go: Callable[[], object] = lambda: None

    def open(self) -> BinaryIO:
        """Opens it for appending, and makes its folder again if need be. Raises OSError."""
        folder = self.path.parent
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.parent.stat().st_mode & stat.S_ISVTX and folder.lstat().st_uid not in (0, os.getuid()):
            raise PermissionError(errno.EPERM, "another user has made its folder")  # as anyone may in /tmp
        return self.path.open("ab")

    def open_for_child(self) -> BinaryIO:
        self._let_go()
        try:
            file = self.open()
        except OSError as error:
            _log.warning("cannot write %s, so that log is lost: %s", self.path, error.strerror)
            file = Path(os.devnull).open("ab")  # noqa: SIM115
        descriptor = os.dup(file.fileno())
        self._held, self._let_go = Path(f"/proc/self/fd/{descriptor}"), finalize(self, os.close, descriptor)
        self._start = file.tell()
        return file

    @property
    def _file(self) -> Path:
        return self._held if self._held and not os.path.exists(self.path) else self.path

    def rotate_if_large(self) -> None:
        with suppress(OSError):
            if (file := self._file).stat().st_size > _ROTATE_BYTES:
                with suppress(OSError):
                    shutil.copyfile(file, f"{self.path}.1")
                file.write_bytes(b"")  # in place, since the child has it open
                self._start = 0

    def remove(self) -> None:
        self._held = None
        self._let_go()
        for path in (self.path, Path(f"{self.path}.1")):
            with suppress(OSError):
                path.unlink()

    def tail(self) -> list[str]:
        try:
            with self._file.open("rb") as file:
                file.seek(max(self._start, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text = _COLOUR.sub("", file.read().decode(errors="replace"))
        except OSError:
            return []
        return [line for line in text.splitlines() if line.strip()]

    def read(self, offset: int | None) -> tuple[str, int]:
        """Whole lines from `offset`, or else the last ones, and where they end. It spans restarts."""
        try:
            with self._file.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                start = max(0, size - _READ_BYTES) if offset is None else offset if offset <= size else 0
                file.seek(start)
                if offset is None and start:
                    start += len(file.readline())
                data = file.read(_READ_BYTES)
        except OSError:
            return "", 0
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
