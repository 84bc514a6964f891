"""The checks on a caller's JSON body, made by whichever of shim and replica gets it from the caller."""

import json
from typing import Any

from dpmesh._errors import MeshError
from dpmesh.v1.error_pb2 import INVALID_REQUEST

MAX_DEPTH = 128
# These tell an engine to connect to an address of the caller's choosing.
_REFUSED_FIELDS = ("kv_transfer_params", "ec_transfer_params")


def parse(body: bytes) -> dict[str, Any]:
    too_deep = MeshError(INVALID_REQUEST, f"the body's JSON is nested too deeply: the limit is {MAX_DEPTH}")
    try:
        fields = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise MeshError(INVALID_REQUEST, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise MeshError(INVALID_REQUEST, "the body must be a JSON object")
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and _is_too_deep(fields):
        raise too_deep
    extra = fields.get("vllm_xargs")  # vLLM hands it to the engine in the same place
    for name in _REFUSED_FIELDS:
        if fields.get(name) or (isinstance(extra, dict) and name in extra):
            raise MeshError(INVALID_REQUEST, f"{name} cannot be set by callers")
    return fields


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, dict | list)
        ]
    return bool(level)
