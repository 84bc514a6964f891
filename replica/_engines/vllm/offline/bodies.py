"""Reads the body of an offline request, and builds vLLM's parameter objects from the data in it."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError

Json = dict[str, Any]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class OfflineBody(BaseModel):
    """One prompt of a call of `dpmesh.LLM`. What the mesh routes by has OpenAI's names, at the top."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    priority: _Int64 = 0
    n: int = 1  # for a beam search, its width
    seed: _Int64 | None = None
    max_tokens: int | None = None
    sampling_params: Json = {}  # the other fields of SamplingParams or BeamSearchParams
    pooling_params: Json = {}

    prompt: str | list[NonNegativeInt] | Json | None = None  # a dict is the content of a query to score
    prompt_text: str | None = None  # what a prompt of token ids reads as
    cache_salt: str | None = None
    document: str | Json | None = None
    tokenization_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None

    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template: str | None = None
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    method: Literal["embed", "classify", "encode", "score"] | None = None
    pooling_task: str | None = None

    def vllm_prompt(self) -> Json:
        if isinstance(self.prompt, str):
            prompt: Json = {"prompt": self.prompt}
        elif isinstance(self.prompt, list):
            prompt = {"prompt_token_ids": self.prompt, "prompt": self.prompt_text}
        else:
            raise ValueError("prompt must be text or a list of token ids")
        return {
            name: value
            for name, value in (prompt | {"cache_salt": self.cache_salt}).items()
            if value is not None
        }

    def sampling(self) -> Json:
        if twice := self.sampling_params.keys() & {"n", "beam_width", "seed", "max_tokens"}:
            raise ValueError(f"sampling_params cannot hold {min(twice)}")  # the mesh would miscount the work
        return self.sampling_params | {"n": self.n, "seed": self.seed, "max_tokens": self.max_tokens}


def one_line(error: ValidationError, field: str = "") -> ValueError:
    """Pydantic's own text takes many lines, and quotes the input."""
    first = error.errors()[0]
    return ValueError(f"{field or (first['loc'] or ['the request'])[0]}: {first['msg']}")


def build(kind: type, given: Mapping[str, Any]) -> Any:
    """Checks each field's type, as vLLM's classes do not: a wrong one would fail inside the engine core."""
    hints, fields = _hints(kind), {}
    for name, value in given.items():
        if name not in hints:
            if value:
                raise ValueError(f"this version of vLLM has no {name[:100]} in {kind.__name__}")
        elif isinstance(value, dict) and (nested := next(filter(_is_record, get_args(hints[name])), None)):
            fields[name] = build(nested, value)
        else:
            try:
                fields[name] = _checker(kind, name).validate_python(value)
            except ValidationError as error:
                raise one_line(error, name) from None
    return kind(**fields)


@cache
def _hints(kind: type) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint for name, hint in hints.items() if not name.startswith("_")}


@cache
def _checker(kind: type, name: str) -> TypeAdapter[Any]:
    hint = _hints(kind)[name]
    return TypeAdapter(None if any(map(_is_record, get_args(hint))) else hint)


def _is_record(hint: object) -> bool:
    return dataclasses.is_dataclass(hint) or hasattr(hint, "__struct_fields__")
