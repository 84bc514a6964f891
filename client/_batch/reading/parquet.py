"""Reads a Parquet file a piece at a time, as the JSON values that its rows stand for."""

import base64
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dpmesh._errors import UsageError
from dpmesh.client._batch.reading.recipe import Recipe

PIECE_ROWS = 4096
PIECE_BYTES = 8 << 20
_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a whole row group, which may be the whole file


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except UsageError:
        raise
    except (pa.ArrowException, ValueError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow reports damage as an OSError without one
            raise
        raise UsageError(f"cannot read {name} as Parquet: {error}") from None


def pieces(table: Any, columns: list[str] | None = None) -> Iterator[Any]:
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows = min(PIECE_ROWS, 1 + group.num_rows * PIECE_BYTES // (1 + group.total_byte_size))
        yield from table.iter_batches(rows, [number], columns, use_threads=False)


def read_rows(file: IO[bytes], name: str, recipe: Recipe, max_rows: int) -> Iterator[dict[str, Any]]:
    with opened(file, name) as table:
        if table.metadata.num_rows > max_rows:
            raise UsageError(f"{name} is over the limit of {max_rows:,} rows; split it")
        names = recipe.respelt(table.schema_arrow.names)
        if len(set(names)) < len(names):
            raise UsageError(f"{name} has two columns of one name")
        for piece in pieces(table):
            for values in zip(*map(_values, piece.columns), strict=True):
                yield dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    if pa.types.is_temporal(column.type):  # Python's own times have no nanoseconds
        column = column.cast(pa.string())
    return list(map(_as_json, column.to_pylist(maps_as_pydicts="lossy")))


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):  # a struct has, as nulls, the keys of every other row's
        return {str(key): _as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
