"""Reads from a JSON body only what routing needs. The body itself travels on unchanged."""

import json
from typing import Any

from dpmesh import _requests
from dpmesh._errors import MeshError
from dpmesh.v1.error_pb2 import INVALID_REQUEST
from dpmesh.v1.lease_pb2 import Demand

_PROMPT_FIELDS = ("messages", "prompt", "input", "system", "instructions", "tools")
_MEDIA_FIELDS = frozenset(
    {
        "image_url",
        "audio_url",
        "video_url",
        "input_audio",
        "image_embeds",
        "audio_embeds",
        "file_data",
        "source",
    }
)
_PROMPT_LISTS = {"/v1/completions": "prompt", "/v1/embeddings": "input"}
# These tell an engine to connect to an address of the caller's choosing.
_REFUSED_FIELDS = ("kv_transfer_params", "ec_transfer_params")


def describe(path: str, body: bytes) -> tuple[str, Demand]:
    """The model that the request names, and its size."""
    try:
        fields = json.loads(body)
    except RecursionError:
        raise MeshError(INVALID_REQUEST, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise MeshError(INVALID_REQUEST, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise MeshError(INVALID_REQUEST, "the body must be a JSON object")
    model = fields.get("model")
    if not isinstance(model, str | None):
        raise MeshError(INVALID_REQUEST, "model must be a string")
    extra = fields.get("vllm_xargs")  # vLLM hands it to the engine in the same place
    for name in _REFUSED_FIELDS:
        if fields.get(name) or (isinstance(extra, dict) and name in extra):
            raise MeshError(INVALID_REQUEST, f"{name} cannot be set by callers")
    try:
        (model or "").encode()
        text_bytes, token_ids = _measure([fields.get(name) for name in _PROMPT_FIELDS])
    except UnicodeEncodeError:
        raise MeshError(
            INVALID_REQUEST, "the text holds a lone surrogate, which is not a character"
        ) from None
    if path in _requests.TOKENIZER_ROUTES:
        return model or "", Demand(sequences=0)
    return model or "", _requests.demand(text_bytes, token_ids, _sequences(path, fields))


def _measure(pending: list[Any]) -> tuple[int, int]:
    text_bytes = token_ids = 0
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            text_bytes += len(value.encode())
        elif isinstance(value, dict):
            pending.extend(item for key, item in value.items() if key not in _MEDIA_FIELDS)
        elif isinstance(value, list):
            if value and isinstance(value[0], int):
                token_ids += len(value)
            else:
                pending.extend(value)
    return text_bytes, token_ids


def _sequences(path: str, fields: dict[str, Any]) -> int:
    """A value of the wrong type counts as one, and the engine refuses it in its own words."""
    prompts = fields.get(_PROMPT_LISTS[path]) if path in _PROMPT_LISTS else None
    several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    n = fields.get("n")
    return (len(prompts) if several and prompts else 1) * (n if isinstance(n, int) and n > 0 else 1)
