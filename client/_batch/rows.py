"""One row of a batch file: an OpenAI batch request, or a plain prompt or conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dpmesh import _bodies
from dpmesh._errors import MeshError
from dpmesh._net.transport import MAX_REQUEST_BYTES
from dpmesh._routes import ROUTES, RouteKind

_URLS = [route.path for route in ROUTES.values() if route.kind is RouteKind.ENGINE and route.has_json]
_PLAIN_ROUTES = {"messages": "/v1/chat/completions", "prompt": "/v1/completions"}
_MAX_ID_CHARS = 1024


@dataclass(slots=True)
class Row:
    """One row of the input, as the request that it stands for."""

    custom_id: str | int | None = None
    path: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # why it cannot be sent


def parse(text: bytes, number: int, defaults: Mapping[str, Any]) -> Row:
    """`number` counts rows from 1. `defaults` are fields for the rows that do not set them."""
    row = Row()
    try:
        fields = _object(text)
        row.custom_id = _custom_id(fields.pop("custom_id", None), number)
        row.path, row.body = _request(fields)
    except (ValueError, MeshError) as error:
        row.problem = str(error)
        return row
    body = row.body
    for name in ("stream", "stream_options"):  # an output row holds a whole reply
        body.pop(name, None)
    for name, value in defaults.items():
        if name == "model" or row.path in _PLAIN_ROUTES.values():
            body[name] = value if body.get(name) is None else body[name]
    return row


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


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "body" in fields:
        if str(fields.get("method", "POST")).upper() != "POST":
            raise ValueError("method must be POST")
        if fields.get("url") not in _URLS:
            raise ValueError(f"url must be one of {', '.join(_URLS)}")
        if not isinstance(fields["body"], dict):
            raise ValueError("body must be a JSON object")
        return fields["url"], fields["body"]
    given = [name for name in _PLAIN_ROUTES if fields.get(name) is not None]
    if len(given) != 1:
        keys = ", ".join(repr(key[:40]) for key, value in list(fields.items())[:8] if value is not None)
        raise ValueError(
            f"a row needs exactly one of 'body', 'prompt' and 'messages'; it has {keys or 'none'}"
        )
    return _PLAIN_ROUTES[given[0]], fields
