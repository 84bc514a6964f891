"""Holds an offline request on a shared mesh to what the OpenAI routes allow. A private mesh skips it."""

from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.generate.base.protocol import validate_request_mm_kwargs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from dpmesh.replica._engines.vllm.offline.bodies import Json, OfflineBody, one_line

_ONLINE = CompletionRequest.model_fields.keys() & ChatCompletionRequest.model_fields.keys()
_CHECKED = _ONLINE - {"logprobs", "logprob_token_ids"}  # the engine limits these, and the routes add nothing
# These only shape the reply, or ask for less.
_HARMLESS = {"detokenize", "flat_logprobs", "skip_reading_prefix_cache", "task"}
_SAMPLING = {*_ONLINE, *_HARMLESS, "extra_args", "length_penalty"}
_POOLING = {"dimensions", "use_activation", *_HARMLESS}
_TOKENIZATION = {"truncate_prompt_tokens", "truncation_side", "add_special_tokens"}
_TOOL_CALLS = {"tool_calls"}
_MAX_BIAS = 100.0


def restrict(body: OfflineBody, state: Any, *, is_beam_search: bool) -> None:
    """Raises for what those routes refuse, and lowers in `body` what they lower."""
    sampling, tokenization = body.sampling_params, body.tokenization_kwargs or {}
    _allow(sampling, _SAMPLING - {"structured_outputs"} if is_beam_search else _SAMPLING)
    _allow(body.pooling_params, _POOLING)
    _allow(tokenization, _TOKENIZATION)
    if isinstance(body.prompt, dict) or isinstance(body.document, dict):
        raise _private_only("scoring anything but text")

    online = {name: value for name, value in body.sampling().items() if name in _CHECKED}
    others = {
        "priority": body.priority,
        "cache_salt": body.cache_salt,
        "vllm_xargs": sampling.get("extra_args"),
    }
    CompletionRequest(prompt="a", **online | others | tokenization)
    renderer = state.online_renderer
    validate_request_mm_kwargs(
        mm_processor_kwargs=body.mm_processor_kwargs,
        media_io_kwargs=None,
        trust_request_mm_kwargs=renderer.trust_request_mm_kwargs,
    )
    trusted = renderer.trust_request_chat_template
    if refusal := renderer.validate_chat_template(body.chat_template, body.chat_template_kwargs, trusted):
        raise ValueError(refusal.error.message)
    if check_kwargs := getattr(renderer.renderer, "validate_request_chat_template_kwargs", None):
        check_kwargs(body.chat_template_kwargs)
    if body.messages:
        body.messages = _online_messages(body.messages)

    for params in (sampling, body.pooling_params):
        if not params.get("skip_reading_prefix_cache"):  # vLLM then skips the cache wherever it must
            params.pop("skip_reading_prefix_cache", None)
    if biases := sampling.get("logit_bias"):
        sampling["logit_bias"] = {key: min(_MAX_BIAS, max(-_MAX_BIAS, bias)) for key, bias in biases.items()}
    if most := getattr(getattr(state, "openai_serving_completion", None), "override_max_tokens", None):
        body.max_tokens = min(body.max_tokens or most, most)


def _allow(given: Json, allowed: set[str]) -> None:
    for name in given.keys() - allowed:
        if given.pop(name):
            raise _private_only(name[:100])


def _private_only(what: str) -> ValueError:
    return ValueError(
        f"a shared mesh allows only what its OpenAI routes do; {what} needs an LLM(...) of your own"
    )


def _online_messages(given: list[Json]) -> list[Json]:
    """Tool calls only reach the template, so they may also be in Hugging Face's style."""
    calls = [{name: message.pop(name) for name in _TOOL_CALLS & message.keys()} for message in given]
    try:
        checked = ChatCompletionRequest(messages=given).messages
        for message in checked:  # pydantic checks the parts of a content only as they are read
            if not isinstance(message.get("content"), str | None):
                message["content"] = list(message["content"])
    except ValidationError as error:
        raise one_line(error, "messages") from None
    return [message | own for message, own in zip(checked, calls, strict=True)]
