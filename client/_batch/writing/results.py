"""One line of the output: the result of a row, with the row's own columns.

A result's id is `dpmesh2-ROW-SETTINGS-NUMBER`: the format's version, a hash of the row, a hash of the
settings, and the row's number. Format 1 had a hash of the whole input in place of the row's.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dpmesh._bodies import to_json
from dpmesh._errors import invalid, reason_name
from dpmesh.client._batch.dispatch import BatchReply
from dpmesh.client._batch.reading.rows import ENVELOPE
from dpmesh.client._batch.reading.source import RowPosition, Source

FORMAT_VERSION = 2
OWN_KEYS = ("generated_text", "error", "response", "dpmesh_id")  # a column of such a name gets another
LINE_STARTS = (b'{"id":"dpmesh', b'{"dpmesh_id":"dpmesh')


def new_id(source: Source, number: int, settings_hash: str) -> str:
    return f"dpmesh{FORMAT_VERSION}-{source.hashes[number]:014x}-{settings_hash}-{number}"


def id_of(result: dict[str, Any]) -> str:
    """It is under `id`, as in OpenAI's format, unless the row has an `id` of its own."""
    return str(result["dpmesh_id"] if "dpmesh_id" in result else result["id"])


def output_name(column: str, columns: Collection[str]) -> str:
    name = column
    while name in OWN_KEYS or (name != column and name in columns):
        name = f"input_{name}"
    return name


def answer_line(source: Source, place: RowPosition, result_id: str, reply: BatchReply) -> tuple[bytes, Any]:
    """The line, and the error in it or None."""
    failure, text = reply.error, None
    try:
        text = None if failure else generated_text(json.loads(reply.body))
    except ValueError:
        failure = invalid("the reply is not JSON, so the output cannot hold it")
    head = to_json({"status_code": reply.status, "request_id": reply.request_id})[:-1]
    response = b'%s,"body":%s}' % (head, b"null" if failure else reply.body.replace(b"\n", b""))
    error = {"code": reason_name(failure), "message": str(failure)} if failure else None
    error = error and _located(error, source, place)
    return _line(source, place, result_id, response, error, text), error


def moved_line(source: Source, place: RowPosition, result_id: str, line: bytes) -> bytes:
    """The same result, for a row that now has another place in the input."""
    old = json.loads(line)
    if error := old["error"]:
        error = _located(error | {"message": re.sub(r"^\w+ \d+: ", "", error["message"])}, source, place)
    response, text = to_json(old.get("response")), old.get("generated_text")
    return _line(source, place, result_id, response, error, text)


def generated_text(body: Any) -> str | None:
    """That of the first choice, for a chat or a completion."""
    with suppress(KeyError, IndexError, TypeError):
        choice = body["choices"][0]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        return text if isinstance(text, str) else None
    return None


def _located(error: dict[str, Any], source: Source, place: RowPosition) -> dict[str, Any]:
    return error | {"message": f"{source.where(place.line)}: {error['message']}", "line": place.line}


def _line(
    source: Source,
    place: RowPosition,
    result_id: str,
    response: bytes,
    error: dict[str, Any] | None,
    text: str | None,
) -> bytes:
    row = source.row(place)
    head = {"dpmesh_id" if "id" in row.columns else "id": result_id, "custom_id": row.custom_id}
    tail = {"error": error, "generated_text": text}
    for name, value in row.columns.items():
        if name != "custom_id" and not (row.is_request and name in ENVELOPE):
            tail[output_name(name, row.columns)] = value
    return b'%s,"response":%s,%s\n' % (to_json(head)[:-1], response, to_json(tail)[1:])
