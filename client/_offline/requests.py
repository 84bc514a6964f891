"""Turns the arguments of vLLM's `generate`, `chat` and `embed` into requests for its OpenAI routes."""

import base64
import io
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpmesh.client._offline.params import body_fields, model_defaults, plain

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
Json = dict[str, Any]
_MAX_LOGPROBS = 20  # vLLM's default limit
_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request. Its body is `fields` over `shared`, which many requests have in common."""

    fields: Json
    shared: Json
    top_logprobs: int | None = None

    @property
    def body(self) -> Json:
        return self.shared | self.fields


@dataclass(frozen=True)
class ServedModel:
    """What an `LLM` must know about its model in order to write requests."""

    model: str
    max_model_len: int
    loads_adapters: bool  # from any path; only a private mesh does


def text_prompts(prompts: Any, key: str) -> list[Json]:
    """One prompt or many. Each is text, token ids, or a dict with `prompt` or `prompt_token_ids`."""
    if isinstance(prompts, str | Mapping):
        return [_text_prompt(prompts, key)]
    many = list(prompts)
    if many and isinstance(plain(many[0]), int):
        many = [many]
    return [_text_prompt(prompt, key) for prompt in many]


def _text_prompt(prompt: Any, key: str) -> Json:
    if isinstance(prompt, str):
        return {key: prompt}
    if not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise TypeError(f"a prompt is text, token ids or a dict, not {type(prompt).__name__}")
        try:
            return {key: list(map(operator.index, prompt))}
        except TypeError:
            raise TypeError("a prompt that is a list must hold token ids; for messages, use chat") from None
    given = {name: value for name, value in prompt.items() if value is not None}
    salt = {"cache_salt": given.pop("cache_salt")} if "cache_salt" in given else {}
    if unknown := given.keys() - {"prompt", "prompt_token_ids"}:
        raise ValueError(f"a prompt cannot hold {min(unknown)!r}; for images and other media, use chat")
    return _text_prompt(given.get("prompt_token_ids", given.get("prompt")), key) | salt


def conversations(messages: Any) -> list[Json]:
    many = list(messages)
    if many and isinstance(many[0], Mapping):
        many = [many]
    for conversation in many:
        if isinstance(conversation, str) or not all(isinstance(turn, Mapping) for turn in conversation):
            raise TypeError('chat takes a list of messages such as {"role": "user", "content": "Hello"}')
    return [{"messages": [_turn(turn) for turn in conversation]} for conversation in many]


def _turn(turn: Mapping[str, Any]) -> Json:
    if not isinstance(turn.get("content"), list):
        return dict(turn)
    return {**turn, "content": [_part(part) for part in turn["content"]]}


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping) or "image_pil" not in part:
        return part
    png = io.BytesIO()
    part["image_pil"].save(png, format="PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def tokenization(kwargs: Mapping[str, Any] | None) -> Json:
    fields = dict(kwargs or {})
    if fields.pop("truncation", False) in (True, "longest_first"):
        fields["truncate_prompt_tokens"] = fields.pop("max_length", -1)
    if unknown := fields.keys() - _TOKENIZATION_KEYS:
        raise ValueError(f"tokenization_kwargs takes {', '.join(_TOKENIZATION_KEYS)}, not {min(unknown)!r}")
    return fields


def build(
    path: str,
    prompts: list[Json],
    served: ServedModel,
    common: Json,
    params: Any,
    lora_request: Any = None,
    priority: Any = None,
) -> list[Prompt]:
    """Each of the last three is one value for all prompts, or a list with a value for each."""
    shared: dict[int, tuple[Json, int | None]] = {}
    built = []
    for fields, one_params, lora, rank in zip(
        prompts,
        _for_each("params", params, len(prompts)),
        _for_each("lora_request", lora_request, len(prompts)),
        _for_each("priority", priority, len(prompts)),
        strict=True,
    ):
        if id(one_params) not in shared:
            own, top_logprobs = _settings(path, one_params, served)
            shared[id(one_params)] = {"model": served.model} | common | own, top_logprobs
        if lora:
            fields["model"] = _adapter_name(lora, served)
        if rank:
            fields["priority"] = rank
        built.append(Prompt(fields, *shared[id(one_params)]))
    return built


def _for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"there are {count} prompts, but {len(value)} values for {name}")
    return value


def _settings(path: str, params: Any, served: ServedModel) -> tuple[Json, int | None]:
    if path == EMBEDDINGS:
        return body_fields(params) if params else {}, None
    fields = body_fields(params or model_defaults()) | {"return_token_ids": True}
    # Offline, any limit means "up to the end of the context". The routes refuse one that is longer than it.
    limit = fields.pop("max_tokens", served.max_model_len)
    if limit < served.max_model_len or path == COMPLETIONS:
        fields["max_tokens"] = min(limit, served.max_model_len)
    if "logprobs" not in fields:
        return fields, None
    top = fields["logprobs"] = int(fields["logprobs"])
    fields["return_tokens_as_token_ids"] = True
    if path == CHAT:  # which counts the sampled token as one of the likeliest
        fields |= {"logprobs": True, "top_logprobs": top + 1 if 0 < top < _MAX_LOGPROBS else top}
    return fields, None if "logprob_token_ids" in fields else top


def _adapter_name(lora: Any, served: ServedModel) -> str:
    if not served.loads_adapters:
        return str(lora.lora_name)
    path = str(lora.lora_path)
    # As in vLLM, a new id loads the path again.
    return f"adapter:{lora.lora_int_id}:{os.path.abspath(path) if os.path.exists(path) else path}"
