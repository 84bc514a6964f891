"""Writes JSON bodies, and checks a caller's in whichever of the shim and the replica gets it first."""

import json
from typing import Any

from dpmesh._errors import MeshError, invalid
from dpmesh.v1.error_pb2 import TOO_LARGE

MAX_DEPTH = 128
MAX_PARTS = 500_000  # strings, objects and arrays; each costs the event loop about 2 microseconds
MAX_COMMAS = 8_000_000  # which bounds the numbers
_TOO_DEEP = f"the body's JSON is nested too deeply: the limit is {MAX_DEPTH}"
# These tell an engine to connect to an address of the caller's choosing.
_REFUSED_FIELDS = ("kv_transfer_params", "ec_transfer_params")


def parse(body: bytes) -> dict[str, Any]:
    brackets = body.count(b"{") + body.count(b"[")
    if len(body) > MAX_PARTS and (
        brackets + (body.count(b'"') - body.replace(b"\\\\", b"").count(b'\\"')) // 2 > MAX_PARTS
        or body.count(b",") > MAX_COMMAS
    ):
        message = f"the body has over {MAX_PARTS} strings and brackets, or over {MAX_COMMAS} commas"
        raise MeshError(TOO_LARGE, message)
    try:
        fields = json.loads(body)
    except RecursionError:
        raise invalid(_TOO_DEEP) from None
    except ValueError as error:
        raise invalid(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    if brackets > MAX_DEPTH and _is_too_deep(fields):
        raise invalid(_TOO_DEEP)
    refuse_transfers(fields)
    return fields


def to_json(value: Any) -> bytes:
    """A lone surrogate becomes its JSON escape."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def refuse_transfers(fields: dict[str, Any]) -> None:
    sampling = fields.get("sampling_params")  # vLLM hands both of these to the engine in the same place
    for extra in (fields.get("vllm_xargs"), isinstance(sampling, dict) and sampling.get("extra_args")):
        for name in _REFUSED_FIELDS:
            if fields.get(name) or (isinstance(extra, dict) and name in extra):
                raise invalid(f"{name} cannot be set by callers")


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
