"""The input file. It is read in passes, and a row again when its turn comes, so that memory stays flat."""

import codecs
import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dpmesh._errors import StartError, UsageError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh.client._batch import rows
from dpmesh.client._batch.order import Outline, outline

MAX_ROWS = 100_000_000
_SAMPLE_ROWS = 1000


class RowPosition(NamedTuple):
    """Where a row is in the input file."""

    number: int  # among the rows, from 1
    line: int  # blank lines count too
    offset: int
    size: int
    twin_line: int = 0  # an earlier line with the same custom_id


class Source:
    """The open input of a batch, with the count and the hash of its rows."""

    def __init__(self, path: Path, file: BinaryIO, defaults: Mapping[str, Any]) -> None:
        self.path = path
        self._file = file
        self._defaults = defaults
        self._version = self._current_version()
        self.count, self.digest = self._scan()

    def models(self) -> list[str]:
        """The models that the first rows ask for. An empty name leaves the choice to the mesh."""
        sample = (self._parse(place, text) for place, text in islice(self._texts(), _SAMPLE_ROWS))
        return list(dict.fromkeys(str(row.body.get("model") or "") for row in sample if not row.problem))

    def outlines(self, is_done: Callable[[int], bool]) -> Iterator[Outline[RowPosition]]:
        # An unnamed database spills to a temporary file, which the system removes even after a kill.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for place, text in self._texts():
                row = self._parse(place, text)
                key = ascii(str(row.custom_id))
                if (
                    row.custom_id is not None
                    and not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, place.line)).rowcount
                ):
                    (line,) = ids.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
                    place = place._replace(twin_line=line)
                if not is_done(place.number):
                    yield outline(place, row.body)

    def row(self, place: RowPosition) -> rows.Row:
        text = os.pread(self._file.fileno(), place.size, place.offset)
        if self._current_version() != self._version:
            raise StartError(f"{self.path} changed while the batch was running; restore it to resume")
        row = self._parse(place, _trimmed(text))
        if place.twin_line:
            row.problem = f"line {place.twin_line} has the same custom_id"
        return row

    def _parse(self, place: RowPosition, text: bytes) -> rows.Row:
        return rows.parse(text, place.number, self._defaults)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _texts(self) -> Iterator[tuple[RowPosition, bytes]]:
        """Each row that is not blank. One over the limit is cut short, just past the limit."""
        number = line = offset = 0
        self._file.seek(0)
        while piece := self._file.readline(MAX_REQUEST_BYTES + 8):
            line += 1
            if text := _trimmed(piece):
                number += 1
                yield RowPosition(number, line, offset, len(piece)), text
            offset += len(piece)
            while not piece.endswith(b"\n") and (piece := self._file.readline(1 << 20)):
                offset += len(piece)

    def _scan(self) -> tuple[int, str]:
        """Counts the rows, and hashes them as the same whatever the line ends and blank lines."""
        encoding = json.detect_encoding(self._file.read(4))
        if not encoding.startswith("utf-8"):
            raise UsageError(f"{self.path} is in {encoding.upper()}; save it as UTF-8")
        digest, count, first, text = hashlib.sha256(), 0, b"", b""
        for place, text in self._texts():
            digest.update(text + b"\n")
            count, first = place.number, first or text[:1]
            if count > MAX_ROWS:
                raise UsageError(f"{self.path} is over the limit of {MAX_ROWS:,} rows; split it")
        if first == b"[" and text.endswith(b"]"):
            raise UsageError(f"{self.path} is a JSON array; `jq -c '.[]'` makes it one object on each line")
        sample = islice(self._texts(), _SAMPLE_ROWS)
        if count and not any(text[:1] + text[-1:] == b"{}" for _, text in sample):
            raise UsageError(f"{self.path} is not JSON Lines: each line must hold one whole JSON object")
        return count, digest.hexdigest()


def _trimmed(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()  # on any line, since files get joined


@contextmanager
def open_source(path: Path, defaults: Mapping[str, Any]) -> Iterator[Source]:
    if not path.is_file():
        problem = "is not a regular file, which resuming needs" if path.exists() else "does not exist"
        raise UsageError(f"{path} {problem}")
    with path.open("rb") as file:
        yield Source(path, file, defaults)
