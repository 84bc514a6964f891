"""The input's rows. They are read in passes, and each again at its turn, so that memory stays flat."""

import codecs
import hashlib
import json
import os
import sqlite3
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dpmesh._errors import StartError, UsageError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh.client._batch.order import Outline, outline
from dpmesh.client._batch.reading import rows
from dpmesh.client._batch.reading.formats import Unpacked, check_count, unpacked
from dpmesh.client._batch.reading.recipe import CHAT, COMPLETIONS, SETTINGS, Recipe

MAX_COLUMNS = 10_000  # that are kept track of, which a Parquet output needs
_MAX_MODELS = 2000
_SAMPLE_ROWS = 1000


class RowPosition(NamedTuple):
    """Where a row is in the input file."""

    number: int  # among the rows, from 1
    line: int  # blank lines count too
    offset: int
    size: int


@dataclass
class Census:
    """What the rows hold, taken together. The dicts are sets that keep their order."""

    columns: dict[str, None] = field(default_factory=dict)
    like_settings: dict[str, None] = field(default_factory=dict)  # columns of plain rows, with a value
    models: dict[str, None] = field(default_factory=dict)  # an empty name leaves the choice to the mesh
    requests: int = 0  # rows in OpenAI's format
    unsampled: int = 0  # those of them that are neither a chat nor a completion
    no_prompt: str = ""  # the problem of the first row that lacks one

    def add(self, row: rows.Row, where: str, recipe: Recipe) -> None:
        if len(self.columns) <= MAX_COLUMNS:
            self.columns |= dict.fromkeys(row.columns)
        if row.lacks_prompt and not self.no_prompt:
            self.no_prompt = f"{where}: {row.problem}"
        if row.problem:
            return
        if len(self.models) < _MAX_MODELS:
            self.models[str(row.body.get("model") or "")[:1024]] = None
        self.requests += row.is_request
        self.unsampled += row.path not in (CHAT, COMPLETIONS)
        for name, value in () if row.is_request else row.columns.items():
            if (name in SETTINGS or name in recipe.settings) and value not in (None, ""):
                self.like_settings[name] = None


class Source:
    """The open input of a batch, with the count of its rows and a hash of each."""

    def __init__(self, file: Unpacked, recipe: Recipe) -> None:
        self.file, self.name, self.recipe = file, file.name, recipe
        self.census = Census()
        self.hashes = array("Q", [0])  # by a row's number
        self._twins = array("I", [0])  # an earlier line with the same custom_id
        self._version = self._current_version()
        self._check_is_json_lines()
        self._scan()
        self.count = len(self.hashes) - 1
        if self.census.no_prompt and not self.census.models:
            raise UsageError(f"{self.name}, {self.census.no_prompt}")

    def where(self, line: int) -> str:
        return f"{'row' if self.file.format == 'parquet' else 'line'} {line}"

    def read(self, skip: Callable[[int], bool] = lambda _: False) -> Iterator[tuple[RowPosition, rows.Row]]:
        for place, text in self._texts():
            if not skip(place.number):
                yield place, self._checked(place, text)

    def outlines(self, is_done: Callable[[int], bool]) -> Iterator[Outline[RowPosition]]:
        return (outline(place, row.body) for place, row in self.read(is_done))

    def row(self, place: RowPosition) -> rows.Row:
        return self._checked(place, _trimmed(os.pread(self.file.lines.fileno(), place.size, place.offset)))

    def rows_hashed_as(self, digest_start: str) -> int:
        """How many of the first rows format 1 hashed so, or 0. It had one hash for the whole input."""
        digest = hashlib.sha256()
        for place, text in self._texts():
            digest.update(text + b"\n")
            if digest.hexdigest().startswith(digest_start):
                return place.number
        return 0

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise StartError(f"{self.name} changed while the batch was running; run it again to resume")

    def _checked(self, place: RowPosition, text: bytes) -> rows.Row:
        self.check_unchanged()
        row = self._parse(place, text)
        if twin := self._twins[place.number]:
            row.problem = f"{self.where(twin)} has the same custom_id"
        return row

    def _parse(self, place: RowPosition, text: bytes) -> rows.Row:
        return rows.parse(text, place.number, self.recipe, is_table=self.file.format != "jsonl")

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.file.original.fileno())
        return status.st_size, status.st_mtime_ns

    def _texts(self) -> Iterator[tuple[RowPosition, bytes]]:
        """Each row that is not blank. One over the limit is cut short, just past the limit."""
        number = line = offset = 0
        file = self.file.lines
        file.seek(0)
        while piece := file.readline(MAX_REQUEST_BYTES + 8):
            line += 1
            if text := _trimmed(piece):
                number += 1
                yield RowPosition(number, line, offset, len(piece)), text
            offset += len(piece)
            while not piece.endswith(b"\n") and (piece := file.readline(1 << 20)):
                offset += len(piece)

    def _check_is_json_lines(self) -> None:
        count, first, text = 0, b"", b""
        for place, text in self._texts():
            count, first = place.number, first or text[:1]
            check_count(self.name, count)
        if first == b"[" and text.endswith(b"]"):
            raise UsageError(f"{self.name} is a JSON array; `jq -c '.[]'` makes it one object on each line")
        if count and not any(
            text[:1] + text[-1:] == b"{}" for _, text in islice(self._texts(), _SAMPLE_ROWS)
        ):
            raise UsageError(
                f"{self.name} is not JSON Lines: each line must hold one whole JSON object. "
                "For CSV or plain text, give --input-format"
            )

    def _scan(self) -> None:
        # An unnamed database spills to a temporary file, which the system removes even after a kill.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for place, text in self._texts():
                row, twin = self._parse(place, text), 0
                key = ascii(str(row.custom_id))
                if (
                    row.custom_id is not None
                    and not ids.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, place.line)).rowcount
                ):
                    (twin,) = ids.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
                self._twins.append(twin)
                # A row stays the same if its file is saved with other spacing, escapes or order of columns.
                same = json.dumps(row.columns, sort_keys=True).encode() if row.columns else text
                self.hashes.append(int.from_bytes(hashlib.sha256(b"%d %s" % (twin, same)).digest()[:7]))
                self.census.add(row, self.where(place.line), self.recipe)


def _trimmed(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()  # on any line, since files get joined


@contextmanager
def open_source(path: Path, recipe: Recipe, format: str | None = None) -> Iterator[Source]:
    with unpacked(path, format, recipe) as file:
        yield Source(file, recipe)
