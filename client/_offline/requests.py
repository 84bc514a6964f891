"""Turns the arguments of `vllm.LLM`'s methods into the bodies of offline requests, one for each prompt."""

import base64
import io
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dpmesh import _routes
from dpmesh.client._offline.params import plain

Json = dict[str, Any]
Method = Literal["generate", "beam_search", "embed", "classify", "encode", "score"]
_PATHS = {"generate": _routes.OFFLINE_GENERATE.path, "beam_search": _routes.OFFLINE_BEAM_SEARCH.path}
_TOKENIZATION_KEYS = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "max_length"),
    *("pad_prompt_tokens", "do_lower_case", "needs_detokenization"),
)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request. Its body is `fields` over `shared`, which many requests have in common."""

    method: Method
    request_id: str  # as vLLM numbers them
    fields: Json
    shared: Json
    lora_request: Any = None

    @property
    def path(self) -> str:
        return _PATHS.get(self.method, _routes.OFFLINE_POOL.path)

    @property
    def body(self) -> Json:
        return self.shared | self.fields


def text_prompts(prompts: Any) -> list[Json]:
    """One prompt or many. Each is text, token ids, or a dict with `prompt` or `prompt_token_ids`."""
    if isinstance(prompts, str | Mapping):
        return [_text_prompt(prompts)]
    many = list(prompts)
    if many and isinstance(plain(many[0]), int):
        many = [many]
    return list(map(_text_prompt, many))


def _text_prompt(prompt: Any) -> Json:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise TypeError(f"a prompt is text, token ids or a dict, not {type(prompt).__name__}")
        try:
            return {"prompt": list(map(operator.index, prompt))}
        except TypeError:
            raise TypeError("a prompt that is a list must hold token ids; for messages, use chat") from None
    given = {name: value for name, value in prompt.items() if value is not None}
    others = {"cache_salt": given.pop("cache_salt")} if "cache_salt" in given else {}
    if unknown := given.keys() - {"prompt", "prompt_token_ids"}:
        raise ValueError(f"a prompt cannot hold {min(unknown)!r}; for images and other media, use chat")
    if len(given) == 2:
        others["prompt_text"] = given["prompt"]
    return _text_prompt(given.get("prompt_token_ids", given.get("prompt"))) | others


def conversations(messages: Any) -> list[Json]:
    many = list(messages)
    if many and isinstance(many[0], Mapping):
        many = [many]
    for conversation in many:
        if isinstance(conversation, str) or not all(isinstance(turn, Mapping) for turn in conversation):
            raise TypeError('chat takes a list of messages such as {"role": "user", "content": "Hello"}')
    return [{"messages": [_turn(turn) for turn in conversation]} for conversation in many]


def pairs(queries: Any, documents: Any) -> list[Json]:
    """One query with each document, or each query with the document at its index."""
    firsts, seconds = _score_inputs(queries), _score_inputs(documents)
    if not firsts or not seconds or len(firsts) not in (1, len(seconds)):
        raise ValueError(
            f"score takes one query, or one for each document, and not {len(firsts)} for {len(seconds)}"
        )
    firsts *= len(seconds) // len(firsts)
    return [{"prompt": first, "document": second} for first, second in zip(firsts, seconds, strict=True)]


def _score_inputs(given: Any) -> list[Any]:
    many = [given] if isinstance(given, str | Mapping) else list(given)
    if not all(isinstance(each, str | Mapping) for each in many):
        raise TypeError('score takes texts, or dicts such as {"content": [PART, ...]}')
    return [each if isinstance(each, str) else _turn(each) for each in many]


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


def tokenization(kwargs: Mapping[str, Any] | None) -> Json | None:
    """vLLM would only warn of a key that it does not know, and in a log that the caller does not see."""
    fields = dict(kwargs or {})
    truncation, padding = fields.pop("truncation", None), fields.pop("padding", None)
    if truncation not in (None, False, "do_not_truncate", True, "longest_first"):
        raise ValueError(f"truncation is True or False, not {truncation!r}")
    if padding not in (None, False, "do_not_pad", "max_length"):
        raise ValueError(f'padding is "max_length" or False, not {padding!r}')
    if padding == "max_length":
        fields["pad_prompt_tokens"] = fields.get("max_length", -1)
    if truncation in (True, "longest_first"):
        fields["truncate_prompt_tokens"] = fields.pop("max_length", -1)
    if unknown := fields.keys() - _TOKENIZATION_KEYS:
        raise ValueError(f"tokenization_kwargs takes {', '.join(_TOKENIZATION_KEYS)}, not {min(unknown)!r}")
    return fields or None


def for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    """`value` is one for all prompts, or a list with one for each."""
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"there are {count} prompts, but {len(value)} values for {name}")
    return value
