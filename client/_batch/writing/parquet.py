"""A Parquet output: the input's own columns, and then those of the results."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from dpmesh._bodies import to_json
from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.reading.parquet import PIECE_BYTES, PIECE_ROWS, opened, pieces
from dpmesh.client._batch.reading.source import Source
from dpmesh.client._batch.writing.results import OWN_KEYS, generated_text, id_of, output_name

_ERROR = pa.struct([("code", pa.string()), ("message", pa.string()), ("line", pa.int64())])
_RESULT = pa.schema(zip(OWN_KEYS, [pa.string(), _ERROR, pa.string(), pa.string()], strict=True))
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError)


def write_results(file: IO[bytes], lines: Iterator[bytes], source: Source) -> None:
    """`lines` has a result for each row of the source, in its order."""
    source.check_unchanged()
    try:
        if source.file.format == "parquet":  # so that its columns keep their types
            with opened(source.file.original, source.name) as table:
                _write(file, table.schema_arrow, pieces(table), lines)
        else:
            types = _column_types(source)
            schema = pa.schema((name, pa.string() if kind is None else kind) for name, kind in types.items())
            _write(file, schema, (_piece(rows, types) for rows in _chunks(source)), lines)
    except _UNFIT as error:
        raise StartError(f"Parquet cannot hold the columns of {source.name}: {error}") from None


def read_results(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The results as lines again, with as much as a resume needs."""
    with opened(file, name) as table:
        if not set(OWN_KEYS) <= set(table.schema_arrow.names):
            raise UsageError(f"{name} holds something other than this batch's results; choose another output")
        for piece in pieces(table, list(OWN_KEYS)):
            for result in piece.to_pylist():
                response = json.loads(result["response"] or "null")
                yield to_json({"dpmesh_id": result["dpmesh_id"], **result, "response": response}) + b"\n"


def _write(file: IO[bytes], own: Any, own_pieces: Iterator[Any], lines: Iterator[bytes]) -> None:
    renamed = [field.with_name(output_name(field.name, own.names)) for field in own]
    schema = pa.schema([*renamed, *_RESULT])
    with pq.ParquetWriter(file, schema, write_statistics=False) as writer:
        for piece in own_pieces:
            start, size, results = 0, 0, []
            for end in range(1, len(piece) + 1):
                line = next(lines)
                results.append(_result(line))
                size += len(line)
                if size >= PIECE_BYTES or end == len(piece):
                    added = pa.RecordBatch.from_pylist(results, _RESULT).columns
                    columns = piece[start:end].columns[: len(own)]
                    writer.write_batch(pa.record_batch([*columns, *added], schema=schema))
                    start, size, results = end, 0, []


def _result(line: bytes) -> dict[str, Any]:
    result = json.loads(line)
    text = generated_text((result["response"] or {}).get("body"))
    return {
        "generated_text": text and text.encode(errors="replace").decode(),
        "error": result["error"],
        "response": to_json(result["response"]).decode(),
        "dpmesh_id": id_of(result),
    }


def _chunks(source: Source) -> Iterator[list[dict[str, Any]]]:
    chunk: list[dict[str, Any]] = []
    size = 0
    for place, row in source.read():
        chunk.append(row.columns)
        size += place.size
        if len(chunk) == PIECE_ROWS or size >= PIECE_BYTES or place.number == source.count:
            yield chunk
            chunk, size = [], 0


def _column_types(source: Source) -> dict[str, Any]:
    """None for a column whose values have no one type. It is written as text, with JSON for what is not."""
    types: dict[str, Any] = dict.fromkeys(source.census.columns, pa.null())
    while True:  # until every row has been tried with the same types
        at_first = None
        for rows in _chunks(source):
            types = {name: _widened(kind, [row.get(name) for row in rows]) for name, kind in types.items()}
            at_first = at_first or types
        if at_first in (None, types):
            return types


def _widened(kind: Any, values: list[Any]) -> Any:
    if kind is None:
        return None
    try:
        both = [pa.schema([("column", each)]) for each in (kind, pa.array(values).type)]
        schema = pa.unify_schemas(both, promote_options="permissive")
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()  # it has no type for {}
        pa.array(values, schema.types[0])
    except _UNFIT:
        return None
    return schema.types[0]


def _piece(rows: list[dict[str, Any]], types: dict[str, Any]) -> Any:
    def column(name: str, kind: Any) -> Any:
        values = [row.get(name) for row in rows]
        return pa.array(list(map(_as_text, values)), pa.string()) if kind is None else pa.array(values, kind)

    # The last column, which is not written, gives a length to rows that have none of their own.
    columns = [*(column(*each) for each in types.items()), pa.nulls(len(rows))]
    return pa.record_batch(columns, names=list(map(str, range(len(columns)))))


def _as_text(value: object) -> bytes | None:
    if isinstance(value, str):
        return value.encode(errors="replace")
    return None if value is None else to_json(value)
