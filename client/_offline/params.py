"""The parameters of a call, in our classes or vLLM's, and their form in a request's body."""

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
# vLLM's LLM sets or derives the first two itself, and the others never change a whole result.
_NO_EFFECT = ("output_kind", "output_text_buffer_length", "skip_clone", "stream_interval")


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
    flat_logprobs: bool = False
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    skip_reading_prefix_cache: bool | None = None
    routed_experts_prompt_start: int = 0
    trace_decode_token_ids: list[int] | None = None
    watermarking: bool | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                least = "above 0" if name == "top_p" else f"at least {low}"
                most = f" and at most {high}" if high < math.inf else ""
                raise ValueError(f"{name} must be {least}{most}, not {value}")

    def clone(self) -> Self:
        return copy.deepcopy(self)


@dataclass(slots=True)
class BeamSearchParams:
    """vLLM's class of this name, with the same defaults."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: Any = None
    skip_special_tokens: bool = True
    watermarking: bool | None = None
    allowed_token_ids: list[int] | None = None


@dataclass(kw_only=True, slots=True)
class PoolingParams:
    """The fields of vLLM's class of this name that callers set. None takes the model's own default."""

    use_activation: bool | None = None
    dimensions: int | None = None
    step_tag_id: int | None = None
    returned_token_ids: list[int] | None = None
    task: str | None = None
    skip_reading_prefix_cache: bool | None = None
    extra_kwargs: dict[str, Any] | None = None
    late_chunking_params: Any = None


def model_defaults() -> SamplingParams:
    unset = ("presence_penalty", "frequency_penalty", "repetition_penalty", "temperature", "top_p", "top_k")
    fields: dict[str, Any] = dict.fromkeys((*unset, "min_p", "skip_special_tokens"))
    return SamplingParams(**fields)


def sampling_fields(params: Any) -> dict[str, Any]:
    """The mesh routes, orders and splits a request by the three that stand apart."""
    fields = _given(params, SamplingParams)
    apart = {name: fields.pop(name) for name in ("n", "seed", "max_tokens") if name in fields}
    return apart | {"sampling_params": fields}


def beam_search_fields(params: Any) -> dict[str, Any]:
    fields = _given(params, BeamSearchParams)
    return {"n": fields.pop("beam_width"), "max_tokens": fields.pop("max_tokens"), "sampling_params": fields}


def pooling_fields(params: Any) -> dict[str, Any]:
    return {"pooling_params": _given(params, PoolingParams)} if params else {}


def _given(params: Any, ours: type) -> dict[str, Any]:
    is_vllms = hasattr(params, "__struct_fields__") and ours.__name__ in _class_names(params)
    if not isinstance(params, ours) and not is_vllms:
        raise TypeError(f"expected dpmesh's or vLLM's {ours.__name__}, not {type(params).__name__}")
    return {name: value for name, value in plain(params).items() if name not in _NO_EFFECT}


def _class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def plain(value: Any) -> Any:
    """A copy made of JSON's types, from dataclasses, vLLM's structs, arrays, tuples and sets."""
    if dataclasses.is_dataclass(value):
        given = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        given = [name for name in getattr(value, "__struct_fields__", ()) if not name.startswith("_")]
    if given:
        return {name: plain(item) for name in given if (item := getattr(value, name)) is not None}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
