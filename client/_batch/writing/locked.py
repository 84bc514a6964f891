"""A file that one process appends to, and that notices if any other changes it."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from zlib import crc32

from dpmesh._errors import StartError, UsageError


class TamperedError(StartError):
    """Another program has changed the file."""


class LockedFile:
    """An open file of lines, with the size and the checksum that it should have."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = self._checksum = 0
        self.file: IO[bytes] = path.open("a+b")
        try:
            _lock(self.file)
        except BlockingIOError:
            self.file.close()
            raise UsageError(f"another batch is writing {path}") from None
        self._note_contents()

    def close(self) -> None:
        with suppress(OSError):  # each write is flushed, so it has been raised already
            self.file.close()

    def append(self, line: bytes) -> int:
        """Returns the line's offset."""
        self._check_size()
        self.file.write(line)
        self.file.flush()
        self.size, self._checksum = self.size + len(line), crc32(line, self._checksum)
        return self.size - len(line)

    def verify(self) -> None:
        """Raises unless the path leads to exactly what was written, and that is on the disk."""
        os.fsync(self.file.fileno())
        self._check_size()
        if _checksum(self.file) != self._checksum:
            raise self._tampered("changed")

    def replace(self, lines: Iterable[bytes]) -> None:
        with replacing(self.path) as draft:
            draft.writelines(lines)
            file = open(draft.name, "a+b")  # noqa: SIM115
            _lock(file)
        self.close()
        self.file = file
        self._note_contents()

    def _note_contents(self) -> None:
        self._status = os.fstat(self.file.fileno())
        self.size, self._checksum = self._status.st_size, _checksum(self.file)

    def _check_size(self) -> None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            raise self._tampered("removed") from None
        if not os.path.samestat(status, self._status):
            raise self._tampered("replaced")
        if status.st_size != self.size:
            raise self._tampered("cut short" if status.st_size < self.size else "added to")

    def _tampered(self, how: str) -> TamperedError:
        return TamperedError(
            f"{self.path} was {how} by another program meanwhile; run the batch again to redo what is missing"
        )


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Gives a draft that then takes the file's place. A kill leaves either the old file or the new one."""
    target = path.resolve()
    draft = target.with_name(f".dpmesh-{crc32(os.fsencode(target.name)):08x}.draft")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _lock(file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # some cluster file systems have no locks


def _checksum(file: IO[bytes]) -> int:
    """It reads past the file object, whose buffer could hide a change."""
    checksum = offset = 0
    while piece := os.pread(file.fileno(), 1 << 20, offset):
        checksum, offset = crc32(piece, checksum), offset + len(piece)
    return checksum
