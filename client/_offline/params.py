"""Sampling parameters, ours or vLLM's, and their form in a request's body."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

_RANGES = {
    "n": (1, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "temperature": (0, math.inf),
    "top_p": (math.ulp(0), 1),
    "top_k": (-1, math.inf),
    "min_p": (0, 1),
    "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
}
# vLLM's fields that only tune its own bookkeeping, or that it derives from the others.
_NO_EFFECT = {
    "detokenize",
    "flat_logprobs",
    "output_kind",
    "output_text_buffer_length",
    "requires_token_ids",
    "skip_clone",
    "skip_reading_prefix_cache",
    "stream_interval",
    "task",
}
_ALSO_SENT = {"watermarking", "dimensions", "use_activation"}


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's class of this name, with the same defaults, without importing vLLM or torch.

    None for a temperature, a penalty, top_p, top_k or min_p takes the model's own default.
    `structured_outputs` is vLLM's StructuredOutputsParams, or a dict of its fields such as {"json": schema}.
    """

    n: int = 1
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool | None = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    extra_args: dict[str, Any] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    repetition_detection: Any = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                least = "above 0" if name == "top_p" else f"at least {low}"
                most = f" and at most {high}" if high < math.inf else ""
                raise ValueError(f"{name} must be {least}{most}, not {value}")

    def clone(self) -> Self:
        return copy.deepcopy(self)


def model_defaults() -> SamplingParams:
    unset = ("presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p", "top_k")
    fields: dict[str, Any] = dict.fromkeys((*unset, "min_p", "skip_special_tokens"))
    return SamplingParams(**fields)


def body_fields(params: Any) -> dict[str, Any]:
    """What `params` sets, under the names that vLLM's OpenAI routes use. It may be a PoolingParams too."""
    ours = SamplingParams.__slots__
    names = ours if isinstance(params, SamplingParams) else getattr(params, "__struct_fields__", None)
    if names is None:
        raise TypeError(f"expected dpmesh's or vLLM's SamplingParams, not {type(params).__name__}")
    fields = {}
    for name in names:
        value = getattr(params, name)
        if value is None or name.startswith("_") or name in _NO_EFFECT:
            continue
        if name in ours or name in _ALSO_SENT:
            fields["vllm_xargs" if name == "extra_args" else name] = plain(value)
        elif plain(value):
            raise ValueError(f"dpmesh cannot pass {name} to the engine")
    if "logprob_token_ids" in fields:
        fields.setdefault("logprobs", len(fields["logprob_token_ids"]))
    return fields


def plain(value: Any) -> Any:
    """A copy made of JSON's types, from dataclasses, arrays, tuples and sets."""
    if dataclasses.is_dataclass(value):
        given = (field.name for field in dataclasses.fields(value) if field.init)
        return {name: plain(item) for name in given if (item := getattr(value, name)) is not None}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
