"""The output file, which is also all the state that a resume needs.

Each row's id is `dpmeshVERSION-INPUT-SETTINGS-NUMBER`: the format's version, a hash of the input's rows,
a hash of the settings, and the row's number. Rows are appended as they finish and sorted at the end.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

from dpmesh._bodies import to_json
from dpmesh._errors import UsageError, reason_name
from dpmesh._net.transport import MAX_REPLY_BYTES
from dpmesh.client._batch.dispatch import BatchReply
from dpmesh.client._batch.source import RowPosition, Source

FORMAT_VERSION = 1
_ID = re.compile(r"dpmesh(\d{1,9})-(.*)")
_HASH_CHARS = 12
_START_BYTES = 100  # of a file, which hold its first row's id
_ADVICE = "choose another output, or delete it to start again"


class OutputFile:
    """The open output of a batch, which knows the rows that are done."""

    def __init__(self, path: Path, file: BinaryIO, source: Source, settings_hash: str) -> None:
        self.path = path
        self.done = self.failed = 0
        self.first_error = (source.count + 1, "")  # its row's number, and its message
        self._file = file
        self._source = source
        self._hashes = source.digest[:_HASH_CHARS], settings_hash
        self._id_prefix = f"dpmesh{FORMAT_VERSION}-{'-'.join(self._hashes)}-"
        self._offsets = array("q", [-1]) * (source.count + 1)  # of each row's result, by its number
        self._size = 0
        self._recover()

    def is_done(self, number: int) -> bool:
        return self._offsets[number] >= 0

    def write(self, place: RowPosition, custom_id: str | int | None, reply: BatchReply) -> None:
        head = to_json({"id": f"{self._id_prefix}{place.number}", "custom_id": custom_id})
        response = to_json({"status_code": reply.status, "request_id": reply.request_id})
        body, error = reply.body.replace(b"\n", b""), None
        if reply.error:
            message = f"line {place.line}: {reply.error}"
            body, error = b"null", {"code": reason_name(reply.error), "message": message, "line": place.line}
        line = b'%s,"response":%s,"body":%s},"error":%s}\n' % (head[:-1], response[:-1], body, to_json(error))
        self._file.write(line)
        self._file.flush()
        self._count(place.number, len(line), error)

    def sort(self) -> None:
        """Puts a finished file in the input's order. A kill leaves either the old file or the new one."""
        if all(a < b for a, b in pairwise(self._offsets)):
            return os.fsync(self._file.fileno())
        target = self.path.resolve()
        draft = target.with_name(f".{self._id_prefix}{os.fstat(self._file.fileno()).st_ino}.sorting")
        try:
            with draft.open("wb") as file:
                shutil.copymode(target, draft)
                for offset in islice(self._offsets, 1, None):
                    self._file.seek(offset)
                    file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _count(self, number: int, size: int, error: Any) -> None:
        self._offsets[number] = self._size
        self._size += size
        self.done += 1
        if error:
            self.failed += 1
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = min(self.first_error, (number, str(message)))

    def _recover(self) -> None:
        """Takes stock of an earlier run, and removes the row that it was killed in the middle of."""
        self._file.seek(0)
        while line := self._file.readline(2 * MAX_REPLY_BYTES):
            try:
                row = json.loads(line)
                row_id, error = str(row["id"]), row["error"]
            except (ValueError, TypeError, KeyError, RecursionError):
                self._check_torn(line)
                break
            number = self._number(row_id)
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                line += b"\n"
            self._count(number, len(line), error)
        self._file.truncate(self._size)

    def _check_torn(self, line: bytes) -> None:
        start = to_json({"id": self._id_prefix})[:-2]
        looks_ours = start.startswith(line[: len(start)])
        if not self.done and not looks_ours:
            raise self._unrelated()
        if self._file.read(1) or (line.endswith(b"\n") and not looks_ours and line.strip()):
            raise UsageError(
                f"line {self.done + 1} of {self.path} is not a result; delete that line to resume"
            )

    def _number(self, row_id: str) -> int:
        match = _ID.fullmatch(row_id)
        if not match:
            raise self._unrelated()
        if int(match[1]) != FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has resume format {match[1]}, and this dpmesh reads {FORMAT_VERSION}; "
                f"use the dpmesh that wrote it, or {_ADVICE}"
            )
        input_hash, settings_hash, number = [*match[2].split("-", 2), "", ""][:3]
        if input_hash != self._hashes[0]:
            raise UsageError(
                f"{self.path} holds the results of another input, or {self._source.path} has changed; "
                + _ADVICE
            )
        if settings_hash != self._hashes[1]:
            raise UsageError(f"{self.path} was written with another model or other flags; {_ADVICE}")
        if not re.fullmatch(r"[1-9]\d{0,9}", number) or int(number) > self._source.count:
            raise self._unrelated()
        if self.is_done(int(number)):
            raise UsageError(
                f"line {self.done + 1} of {self.path} repeats a result; delete that line to resume"
            )
        return int(number)

    def _unrelated(self) -> UsageError:
        return UsageError(
            f"{self.path} holds something other than this batch's results; choose another output"
        )


@contextmanager
def open_output(
    path: Path, source: Source, settings: Mapping[str, Any], *older: Mapping[str, Any]
) -> Iterator[OutputFile]:
    """`settings` is everything besides the input that decides the results.

    `older` is the same as earlier versions wrote it. A file that one of them began keeps its hash.
    """
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file, which resuming needs")
    if path.exists() and path.samefile(source.path):
        raise UsageError(f"the output, {path}, is the same file as the input")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another batch is writing {path}") from None
        except OSError:
            pass  # some cluster file systems have no locks
        start = os.pread(file.fileno(), _START_BYTES, 0)
        found = (each for each in map(_hash, older) if f"-{each}-".encode() in start)
        yield OutputFile(path, file, source, next(found, _hash(settings)))


def _hash(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:_HASH_CHARS]
