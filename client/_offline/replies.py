"""Reads the reply to an offline request into its result, or makes the result of a prompt that failed."""

import base64
import warnings
from importlib import import_module
from types import SimpleNamespace
from typing import Any, TypeVar

from dpmesh._errors import MeshError
from dpmesh.client._offline import results
from dpmesh.client._offline.requests import Json, Prompt

T = TypeVar("T")
_POOLED: dict[str, tuple[type[results.PoolingRequestOutput], type[Any]]] = {
    "encode": (results.PoolingRequestOutput, results.PoolingOutput),
    "embed": (results.EmbeddingRequestOutput, results.EmbeddingOutput),
    "classify": (results.ClassificationRequestOutput, results.ClassificationOutput),
    "score": (results.ScoringRequestOutput, results.ScoringOutput),
}


def read(prompt: Prompt, reply: Json) -> Any:
    is_flat = bool(prompt.shared.get("sampling_params", {}).get("flat_logprobs"))
    lora = prompt.lora_request
    if prompt.method == "generate":
        outputs = [_made(results.CompletionOutput, each, is_flat) for each in reply.pop("choices")]
        del reply["usage"]
        own = {"request_id": prompt.request_id, "outputs": outputs, "lora_request": lora}
        return _made(
            results.RequestOutput, {"prompt": None, "prompt_token_ids": None} | reply, is_flat, **own
        )
    if prompt.method == "beam_search":
        beams = (_made(results.BeamSearchSequence, each, lora_request=lora) for each in reply["sequences"])
        return results.BeamSearchOutput(list(beams))
    pooled = reply.pop("outputs")
    # For a model that embeds each token, vLLM's `embed` gives what `encode` does.
    kind, inner = _POOLED["encode" if "data" in pooled else prompt.method]
    return _made(kind, reply, request_id=prompt.request_id, outputs=_made(inner, pooled))


def failed(prompt: Prompt, error: MeshError) -> Any:
    if prompt.method == "beam_search":
        return results.BeamSearchOutput([], error)
    if prompt.method != "generate":
        kind, inner = _POOLED[prompt.method]
        return kind(prompt.request_id, inner(), error=error)
    text, n = prompt.fields.get("prompt"), prompt.shared.get("n", 1)
    outputs = [results.CompletionOutput(index, "", [], finish_reason="error") for index in range(n)]
    text, lora = text if isinstance(text, str) else None, prompt.lora_request
    return results.RequestOutput(prompt.request_id, text, None, outputs, error=error, lora_request=lora)


def _made(kind: type[T], given: Json, is_flat: bool = False, **own: Any) -> T:
    known = vars(kind)["__dataclass_fields__"]
    for name, value in given.items():
        if name not in known:
            warnings.warn(f"dpmesh leaves out {name}, which this vLLM has in {kind.__name__}", stacklevel=1)
        elif name in ("logprobs", "prompt_logprobs") and value is not None:
            own[name] = _positions(value, is_flat)
        else:
            own[name] = _value(value)
    return kind(**own)


def _positions(positions: list[Any], is_flat: bool) -> list[Any]:
    if is_flat:
        listed = [[(key, results.Logprob(*rest)) for key, *rest in each or ()] for each in positions]
        return results.FlatLogprobs(listed)
    return [each and {key: results.Logprob(*rest) for key, *rest in each} for each in positions]


def _value(value: Any) -> Any:
    """Restores the records and the arrays, which the replica has marked."""
    match value:
        case {"$record": fields}:
            return SimpleNamespace(**{name: _value(item) for name, item in fields.items()})
        case {"$array": [dtype, shape, data]}:
            return import_module("numpy").frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
        case [dict(), *_]:
            return list(map(_value, value))
    return value
