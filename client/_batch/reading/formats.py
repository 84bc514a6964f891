"""Turns any input into a file of JSON lines, in which each row is on the line where the input has it."""

import gzip
import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from dpmesh._bodies import to_json
from dpmesh._errors import StartError, UsageError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh.client._batch.reading.delimited import read_records
from dpmesh.client._batch.reading.recipe import Recipe

STANDARD_STREAM = Path("-")
GZIP_MAGIC, PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
MAX_ROWS = 100_000_000
_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".txt": "text"}
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_HEAD_BYTES = 4096

_Records = Iterator[tuple[int, dict[str, Any]]]  # each row with the number of its line


@dataclass(frozen=True)
class Unpacked:
    """An input that can be read again and at any place."""

    name: str  # for messages
    format: str
    status: os.stat_result  # of the file that was given
    original: IO[bytes]  # without any compression
    lines: IO[bytes]


def need_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise UsageError("Parquet files need pyarrow: install dpmesh with its [parquet] extra")


@contextmanager
def unpacked(path: Path, format: str | None, recipe: Recipe) -> Iterator[Unpacked]:
    """What is not plain JSON lines in a regular file is copied to a temporary file, which no kill leaves."""
    name = "standard input" if path == STANDARD_STREAM else str(path)
    with ExitStack() as stack:
        file = stack.enter_context(_open(path))
        status = os.fstat(file.fileno())
        try:
            if not file.seekable() or file.tell():
                file = stack.enter_context(_copy(file))
            file = lines = stack.enter_context(decompressed(file, name))
            format = format or _format(path, _head(file))
            _check_text(name, format, _head(file))
            if format != "jsonl":
                lines = stack.enter_context(tempfile.TemporaryFile())
                _write(name, _records(name, format, file, recipe), lines)
        except OSError as error:
            raise StartError(f"cannot copy {name} into {tempfile.gettempdir()}: {error.strerror}") from None
        yield Unpacked(name, format, status, file, lines)


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        if _head(file).startswith(GZIP_MAGIC):
            try:
                file = stack.enter_context(_copy(gzip.GzipFile(fileobj=file, mode="rb")))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UsageError(f"{name} is a damaged gzip file: {error}") from None
        yield file


def _open(path: Path) -> IO[bytes]:
    if path == STANDARD_STREAM:
        if not sys.stdin or sys.stdin.isatty():
            raise UsageError("standard input is not a pipe or a file; give the rows as in `< in.jsonl`")
        return open(sys.stdin.fileno(), "rb", closefd=False)
    if not path.exists() or path.is_dir():
        raise UsageError(f"{path} {'is a folder; give one file' if path.exists() else 'does not exist'}")
    return path.open("rb")


@contextmanager
def _copy(file: IO[bytes] | gzip.GzipFile) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


def _head(file: IO[bytes]) -> bytes:
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    return head


def _format(path: Path, head: bytes) -> str:
    """JSON lines may have any name."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _JSON_START.match(head):
        return "jsonl"
    if suffix == ".parquet" or (head.startswith(PARQUET_MAGIC) and suffix not in _SUFFIXES):
        return "parquet"
    return _SUFFIXES.get(suffix, "jsonl")


def _check_text(name: str, format: str, head: bytes) -> None:
    if format != "parquet" and not (encoding := json.detect_encoding(head)).startswith("utf-8"):
        raise UsageError(f"{name} is in {encoding.upper()}; save it as UTF-8")


def _write(name: str, records: _Records, file: IO[bytes]) -> None:
    written = 0
    for count, (line, columns) in enumerate(records, 1):
        check_count(name, count)
        file.write(b"\n" * (line - written - 1) + to_json(columns) + b"\n")
        written = line
    file.flush()


def check_count(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise UsageError(f"{name} is over the limit of {MAX_ROWS:,} rows; split it")


def _records(name: str, format: str, file: IO[bytes], recipe: Recipe) -> _Records:
    if format == "parquet":
        need_pyarrow()
        from dpmesh.client._batch.reading.parquet import read_rows

        return enumerate(read_rows(file, name, recipe, MAX_ROWS), 1)
    lines = _lines(name, file)
    if format == "csv":
        return read_records(name, lines, recipe)
    return ((line, {"prompt": text.rstrip()}) for line, text in enumerate(lines, 1) if text.strip())


def _lines(name: str, file: IO[bytes]) -> Iterator[str]:
    with open(file.fileno(), encoding="utf-8", errors="surrogateescape", closefd=False) as text:
        text.seek(0)
        for number, line in enumerate(iter(partial(text.readline, MAX_REQUEST_BYTES + 1), ""), 1):
            if len(line) > MAX_REQUEST_BYTES:
                raise UsageError(f"{name}, line {number}: over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
            if re.search("[\udc80-\udcff]", line):
                raise UsageError(f"{name}, line {number}: not UTF-8 text; save the file as UTF-8")
            yield line.removeprefix("\ufeff")  # on any line, since files get joined
