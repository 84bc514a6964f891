"""Takes stock of the results of an earlier run, and finds the row of today's input that each belongs to."""

import json
import re
import sqlite3
from array import array
from collections.abc import Collection
from contextlib import closing
from functools import cache
from typing import IO, Any

from dpmesh._errors import UsageError
from dpmesh._net.transport import MAX_REPLY_BYTES
from dpmesh.client._batch.reading.source import Source
from dpmesh.client._batch.writing.results import FORMAT_VERSION, LINE_STARTS, id_of

_VERSION = re.compile(r"dpmesh(\d{1,9})-")
_ID = re.compile(r"dpmesh\d-([0-9a-f]{12,14})-([0-9a-f]+)-([1-9]\d{0,9})")
_MAX_LINE_BYTES = 4 * MAX_REPLY_BYTES
_ADVICE = "choose another output, or delete it to start again"


class Stock:
    """Where each row's result is in a file of results. Reading another batch's file raises."""

    def __init__(self, source: Source, name: str) -> None:
        self.offsets = array("q", [-1]) * (source.count + 1)  # by a row's number
        self.moved = bytearray(source.count + 1)  # whether its result still has another row's number
        self.done = self.failed = 0
        self.dropped = 0  # results of rows that have changed or gone
        self.first_error = (source.count + 1, "")  # its row's number, and its message
        self.is_tidy = True  # the file holds these results as they should be, and nothing else
        self._source, self._name = source, name
        self._rows_hashed_as = cache(source.rows_hashed_as)

    def add(self, number: int, offset: int, error: Any) -> None:
        self.offsets[number] = offset
        self.done += 1
        if error:
            self.failed += 1
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = min(self.first_error, (number, str(message)))

    def read(self, file: IO[bytes], settings_hashes: Collection[str], *, redo_errors: bool = False) -> None:
        file.seek(0)
        hashes, offset, line_number = self._source.hashes, 0, 0
        with closing(sqlite3.connect("")) as strays:  # results that are not for the row of their number
            strays.execute(
                "CREATE TABLE strays (hash, offset, failed, PRIMARY KEY (hash, offset)) WITHOUT ROWID"
            )
            while line := file.readline(_MAX_LINE_BYTES):
                line_number += 1
                self.is_tidy &= line.endswith(b"\n")
                try:
                    result = json.loads(line)
                    result_id, error = id_of(result), result["error"]
                except (ValueError, TypeError, KeyError, RecursionError):
                    self._check_torn(line, line_number, is_last=not file.read(1))
                    self.is_tidy = False
                    break
                row_hash, number = self._identify(result_id, settings_hashes)
                if error and redo_errors:
                    self.is_tidy = False
                elif number >= len(hashes) or hashes[number] != row_hash:
                    strays.execute("INSERT INTO strays VALUES (?, ?, ?)", (row_hash, offset, bool(error)))
                    self.dropped += 1
                elif self.offsets[number] >= 0:
                    raise self._bad_line(line_number, "repeats a result")
                else:
                    self.add(number, offset, error)
                offset += len(line)
            if self.dropped:
                self._place(strays)

    def _place(self, strays: sqlite3.Connection) -> None:
        """Gives results to the rows that have moved. Those that are left over are no longer wanted."""
        self.is_tidy = False
        first = "SELECT offset FROM strays WHERE hash = ? ORDER BY offset LIMIT 1"
        for number, row_hash in enumerate(self._source.hashes):
            if (
                number
                and self.offsets[number] < 0
                and (found := strays.execute(first, (row_hash,)).fetchone())
            ):
                strays.execute("DELETE FROM strays WHERE hash = ? AND offset = ?", (row_hash, *found))
                self.add(number, found[0], None)
                self.moved[number] = True
                self.dropped -= 1
        (answers_lost,) = strays.execute("SELECT count(*) FROM strays WHERE NOT failed").fetchone()
        if answers_lost > self.done:
            raise UsageError(
                f"{self._name} holds the results of another input, or {self._source.name} has changed in "
                f"most rows: {answers_lost:,} of its answers match none; {_ADVICE}"
            )

    def _identify(self, result_id: str, settings_hashes: Collection[str]) -> tuple[int, int]:
        """The hash and the number that the result's row had."""
        version, match = _VERSION.match(result_id), _ID.fullmatch(result_id)
        if version and int(version[1]) not in (1, FORMAT_VERSION):
            raise UsageError(
                f"{self._name} has resume format {version[1]}, and this dpmesh reads up to {FORMAT_VERSION}; "
                f"use the dpmesh that wrote it, or {_ADVICE}"
            )
        if not (version and match):
            raise self._unrelated()
        row_hash, number = int(match[1], 16), int(match[3])
        if version[1] == "1":
            if number > self._rows_hashed_as(match[1]):
                raise UsageError(
                    f"{self._name} holds the results of another input, or {self._source.name} has changed. "
                    f"An earlier dpmesh wrote it, so rows may only be appended; {_ADVICE}"
                )
            row_hash = self._source.hashes[number]
        if match[2] not in settings_hashes:
            raise UsageError(f"{self._name} was written with another model or other flags; {_ADVICE}")
        return row_hash, number

    def _check_torn(self, line: bytes, line_number: int, *, is_last: bool) -> None:
        """A kill may leave the start of a line at the end of the file, and nothing else."""
        looks_ours = any(start.startswith(line[: len(start)]) for start in LINE_STARTS)
        if line_number == 1 and not looks_ours:
            raise self._unrelated()
        if not is_last or (line.endswith(b"\n") and not looks_ours and line.strip()):
            raise self._bad_line(line_number, "is not a result")

    def _bad_line(self, line_number: int, problem: str) -> UsageError:
        return UsageError(f"line {line_number} of {self._name} {problem}; delete that line to resume")

    def _unrelated(self) -> UsageError:
        return UsageError(
            f"{self._name} holds something other than this batch's results; choose another output"
        )
