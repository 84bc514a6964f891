"""One row of a batch file: an OpenAI batch request, or columns with a prompt or a conversation."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dpmesh import _bodies
from dpmesh._errors import MeshError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh._routes import ROUTES, RouteKind
from dpmesh.client._batch.reading.recipe import CHAT, COMPLETIONS, TEXT_SETTINGS, NoPromptError, Recipe

_URLS = [r.path for r in ROUTES.values() if r.kind is RouteKind.ENGINE and r.has_json and not r.is_offline]
ENVELOPE = ("method", "url", "body")  # of a row in OpenAI's format
_MAX_ID_CHARS = 1024


@dataclass(slots=True)
class Row:
    """One row of the input, as the request that it stands for."""

    columns: dict[str, Any] = field(default_factory=dict)  # all, as the file has them
    custom_id: str | int | None = None
    path: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    is_request: bool = False  # it is in OpenAI's format
    problem: str = ""  # why it cannot be sent
    lacks_prompt: bool = False


def parse(text: bytes, number: int, recipe: Recipe, *, is_table: bool = False) -> Row:
    """`number` counts rows from 1. A table has every column in every row, and may hold JSON as text."""
    row = Row()
    try:
        row.columns = _object(text)
        fields = _from_cells(row.columns, recipe) if is_table else row.columns
        row.custom_id = _custom_id(fields.get("custom_id"), number)
        row.is_request = _is_request(fields) and not recipe.named_columns
        row.path, row.body = _request(fields) if row.is_request else recipe.request(fields)
    except (ValueError, MeshError) as error:
        row.problem, row.lacks_prompt = str(error), isinstance(error, NoPromptError)
        return row
    body = row.body
    for name, value in recipe.defaults.items():
        if name == "model" or row.path in (CHAT, COMPLETIONS):
            body[name] = value if body.get(name) is None else body[name]
    if recipe.override_model:
        body["model"] = recipe.override_model
    for name in ("stream", "stream_options"):  # an output row holds a whole reply
        body.pop(name, None)
    return row


def _from_cells(columns: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    fields = dict(columns)
    for name, value in columns.items():
        if name in ("custom_id", "prompt", "messages", recipe.prompt_column) and value == "":
            fields[name] = None
        elif name in recipe.settings and value in ("", None):
            del fields[name]
        elif isinstance(value, str) and _may_hold_json(name, value, recipe):
            with suppress(ValueError, MeshError):  # the engine will say what is wrong with it
                fields[name] = _bodies.parse(b'{"cell":%s}' % value.encode())["cell"]
    return fields


def _may_hold_json(name: str, cell: str, recipe: Recipe) -> bool:
    if name == "stop":  # one string, even if it reads as a number, or a list of them
        return name in recipe.settings and cell.startswith("[")
    if name == "body":
        return not recipe.named_columns
    return name == "messages" or (name in recipe.settings and name not in TEXT_SETTINGS)


def _object(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_REQUEST_BYTES:
        raise ValueError(f"the row is over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
    try:
        fields = json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            raise ValueError(
                f"more follows the row at column {error.colno}; end each row with a line feed"
            ) from None
        raise ValueError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(f"the JSON is nested over {_bodies.MAX_DEPTH} levels deep") from None
    if not isinstance(fields, dict):
        raise ValueError('not a JSON object, such as {"prompt": "Hello"}')
    if text.count(b"{") + text.count(b"[") > _bodies.MAX_DEPTH:
        _bodies.parse(text)  # checks the depth, before anything recurses into it
    return fields


def _custom_id(given: object, number: int) -> str | int:
    if given is None:
        return f"request-{number}"
    if isinstance(given, bool) or not isinstance(given, str | int) or len(str(given)) > _MAX_ID_CHARS:
        raise ValueError(
            f"custom_id must be a whole number or a string of at most {_MAX_ID_CHARS} characters"
        )
    return given


def _is_request(fields: dict[str, Any]) -> bool:
    """A dataset may have a `body` too, beside its prompt."""
    has_prompt = fields.get("prompt") is not None or fields.get("messages") is not None
    return "body" in fields and (not has_prompt or fields.get("url") in _URLS)


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(fields.get("method") or "POST").upper() != "POST":
        raise ValueError("method must be POST")
    if "url" not in fields and not isinstance(fields["body"], dict):
        raise NoPromptError("'body' is not a request; choose the prompt with --prompt-column")
    if fields.get("url") not in _URLS:
        raise ValueError(f"url must be one of {', '.join(_URLS)}")
    if not isinstance(fields["body"], dict):
        raise ValueError("body must be a JSON object")
    return fields["url"], dict(fields["body"])
