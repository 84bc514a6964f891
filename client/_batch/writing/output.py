"""The output of a batch, which is also all the state that a resume needs.

Results are appended to a file of JSON lines as they finish, and put in order at the end. That file is the
output itself, or else it stands beside a gzip or Parquet output until that has been made from it.
"""

import gzip
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from dpmesh._errors import UsageError
from dpmesh.client._batch.dispatch import BatchReply
from dpmesh.client._batch.reading.formats import PARQUET_MAGIC, STANDARD_STREAM, decompressed, need_pyarrow
from dpmesh.client._batch.reading.source import MAX_COLUMNS, RowPosition, Source
from dpmesh.client._batch.writing import results
from dpmesh.client._batch.writing.locked import LockedFile, replacing
from dpmesh.client._batch.writing.resume import Stock

_HASH_CHARS = 12
_PACKED = (".gz", ".parquet")


class OutputFile:
    """The open output of a batch, which knows the rows that are done."""

    def __init__(
        self, path: Path, results: LockedFile, source: Source, settings_hashes: Sequence[str]
    ) -> None:
        self.path = path
        self.stock = Stock(source, str(path))
        self.dropped = 0  # results of an earlier run, whose rows have changed or gone
        self._results, self._source, self._settings_hashes = results, source, settings_hashes

    def is_done(self, number: int) -> bool:
        return self.stock.offsets[number] >= 0

    def resume(self, file: IO[bytes], name: Path, *, redo_errors: bool = False) -> None:
        """Takes over the results in `file`, without any that is torn or no longer wanted."""
        self.stock = Stock(self._source, str(name))
        self.stock.read(file, self._settings_hashes, redo_errors=redo_errors)
        if not self.stock.is_tidy or file is not self._results.file:
            self.dropped = self.stock.dropped
            self._results.replace(self._in_order(file))
            self.resume(self._results.file, self._results.path)

    def write(self, place: RowPosition, reply: BatchReply) -> None:
        line, error = results.answer_line(self._source, place, self._id(place), reply)
        self.stock.add(place.number, self._results.append(line), error)

    def finish(self) -> None:
        """If this returns, the output holds exactly the results that are done, in the input's order."""
        self._results.verify()
        lines, suffix = self._in_order(self._results.file), self.path.suffix.lower()
        if self.path == STANDARD_STREAM:
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
        elif suffix in _PACKED:
            with replacing(self.path) as file:
                (_write_gzip if suffix == ".gz" else _write_parquet)(file, lines, self._source)
            self._results.path.unlink()
        elif not all(a < b for a, b in pairwise(self.stock.offsets)):
            with replacing(self.path) as file:
                file.writelines(lines)
                self._results.verify()

    def _id(self, place: RowPosition) -> str:
        return results.new_id(self._source, place.number, self._settings_hashes[0])

    def _in_order(self, file: IO[bytes]) -> Iterator[bytes]:
        stock = self.stock
        moved = (place for place, _ in self._source.read(lambda number: not stock.moved[number]))
        for number, offset in enumerate(stock.offsets):
            if offset >= 0:
                file.seek(offset)
                line = file.readline().removesuffix(b"\n") + b"\n"
                if stock.moved[number]:
                    line = results.moved_line(self._source, place := next(moved), self._id(place), line)
                yield line


@contextmanager
def open_output(
    path: Path, source: Source, settings: Sequence[Mapping[str, Any]], *, redo_errors: bool = False
) -> Iterator[OutputFile]:
    """`settings` is what decides the results besides the input: as now, and as earlier versions wrote it."""
    with ExitStack() as stack:
        if path == STANDARD_STREAM:
            working = Path(stack.enter_context(tempfile.TemporaryDirectory()), "results")
        else:
            _check(path, source)
            working = path.with_name(f"{path.name}.partial") if path.suffix.lower() in _PACKED else path
        locked = stack.enter_context(closing(LockedFile(working)))
        output = OutputFile(path, locked, source, [_hash(each) for each in settings])
        try:
            if path not in (working, STANDARD_STREAM) and path.exists() and not locked.size:
                with _unpacked_results(path) as file:
                    output.resume(file, path, redo_errors=redo_errors)
            else:
                output.resume(locked.file, working, redo_errors=redo_errors)
            yield output
        finally:
            if working != path and not locked.size:
                working.unlink(missing_ok=True)


def _check(path: Path, source: Source) -> None:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file, which resuming needs; `-o -` writes to a pipe")
    if path.exists() and os.path.samestat(path.stat(), source.file.status):
        raise UsageError(f"the output, {path}, is the same file as the input")
    if path.suffix.lower() == ".parquet":
        need_pyarrow()
        if len(source.census.columns) > MAX_COLUMNS:
            raise UsageError(
                f"{source.name} is over the limit of {MAX_COLUMNS:,} columns for a Parquet output"
            )


@contextmanager
def _unpacked_results(path: Path) -> Iterator[IO[bytes]]:
    """Its name does not tell: earlier versions wrote JSON lines under any."""
    with path.open("rb") as packed, decompressed(packed, str(path)) as file:
        if file.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC:
            yield file
            return
        need_pyarrow()
        from dpmesh.client._batch.writing.parquet import read_results

        with tempfile.TemporaryFile() as lines:
            lines.writelines(read_results(file, str(path)))
            yield lines


def _write_gzip(file: IO[bytes], lines: Iterator[bytes], _: Source) -> None:
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
        packed.writelines(lines)


def _write_parquet(file: IO[bytes], lines: Iterator[bytes], source: Source) -> None:
    from dpmesh.client._batch.writing.parquet import write_results

    write_results(file, lines, source)


def _hash(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:_HASH_CHARS]
