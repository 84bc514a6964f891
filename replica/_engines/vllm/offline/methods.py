"""Answers each kind of offline request by calling the method of `vllm.LLM` that it stands for."""

import inspect
from typing import Any

from vllm import LLM, PoolingParams, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.sampling_params import BeamSearchParams

from dpmesh.replica._engines.vllm.offline import replies
from dpmesh.replica._engines.vllm.offline.bodies import Json, OfflineBody, build
from dpmesh.replica._engines.vllm.offline.hosting import BlockingEngine, LlmHost

_CHAT_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message", "tools")
_LISTWISE = "JinaForRanking"  # it puts all documents in one prompt, and a pair alone would score differently


async def generate(host: LlmHost, engine: BlockingEngine, body: OfflineBody, lora: Any) -> Json:
    _check_generates(host)
    params = build(SamplingParams, host.model_defaults | body.sampling())
    options = _options(body, lora, "priority", "tokenization_kwargs", "mm_processor_kwargs")
    if body.messages is None:
        await engine.enqueue("enqueue", [body.vllm_prompt()], params, **options)
        return replies.generated(*await engine.outputs())

    online = host.state.online_renderer  # which holds the defaults that flags gave
    template_kwargs = online.default_chat_template_kwargs | (body.chat_template_kwargs or {})
    content_format = body.chat_template_content_format
    options |= _options(body, lora, *_CHAT_OPTIONS) | {
        "chat_template_kwargs": template_kwargs,
        "chat_template_content_format": (
            online.chat_template_content_format if content_format == "auto" else content_format
        ),
    }
    splitter = _ReasoningSplitter(online, template_kwargs, params)
    await engine.enqueue("enqueue_chat", [body.messages], params, **options)
    reply = replies.generated(*await engine.outputs())
    return reply | {"choices": list(map(splitter.split, reply["choices"]))}


class _ReasoningSplitter:
    """Moves the reasoning out of a chat's text, if the model was given a reasoning parser."""

    def __init__(self, online: Any, template_kwargs: Json, params: Any) -> None:
        self._make_parser = None
        if online.parser and online.parser.reasoning_parser_cls and params.detokenize:
            options = {"chat_template_kwargs": template_kwargs, "model_config": online.model_config}
            self._make_parser = lambda: online.parser(online.renderer.get_tokenizer(), None, **options)
            request = ChatCompletionRequest(messages=[], skip_special_tokens=params.skip_special_tokens)
            self._request = self._make_parser().adjust_request(request=request)
            params.skip_special_tokens = self._request.skip_special_tokens  # some parsers look for them

    def split(self, choice: Json) -> Json:
        if not self._make_parser:
            return choice
        parser, token_ids = self._make_parser(), choice["token_ids"]
        reasoning, text, _ = parser.parse(choice["text"], self._request, model_output_token_ids=token_ids)
        return choice | {"reasoning": reasoning, "text": text or ""}


async def beam_search(host: LlmHost, engine: BlockingEngine, body: OfflineBody, lora: Any) -> Json:
    _check_generates(host)
    fields = body.sampling()
    fields["beam_width"] = fields.pop("n")
    params, options = build(BeamSearchParams, fields), _supported("beam_search", body, lora, "priority")
    return replies.searched(*await engine.call("beam_search", [body.vllm_prompt()], params, **options))


async def pool(host: LlmHost, engine: BlockingEngine, body: OfflineBody, lora: Any) -> Json:
    if not body.method:
        raise ValueError("method is required")
    inputs: list[Any]
    if body.method != "score":
        inputs, names = [[body.vllm_prompt()]], ["pooling_task"]
    elif host.llm.model_config.architecture == _LISTWISE:
        raise ValueError("this model ranks all documents at once, and LLM sends pairs; use the /rerank route")
    else:
        inputs, names = [body.prompt, body.document], ["chat_template", "chat_template_content_format"]
    options = _supported(body.method, body, lora, "tokenization_kwargs", *names)
    params = build(PoolingParams, body.pooling_params)
    return replies.pooled(*await engine.call(body.method, *inputs, pooling_params=params, **options))


def _check_generates(host: LlmHost) -> None:
    if host.llm.runner_type != "generate":
        raise ValueError('this model does not generate; use embed, classify or score, or runner="generate"')


def _options(body: OfflineBody, lora: Any, *names: str) -> Json:
    return {name: getattr(body, name) for name in names} | {"lora_request": lora, "use_tqdm": False}


def _supported(method: str, body: OfflineBody, lora: Any, *names: str) -> Json:
    """Passes only what the caller has set, since not every version of vLLM takes each of these."""
    given = [name for name in names if getattr(body, name) != OfflineBody.model_fields[name].default]
    if given and (unknown := given - inspect.signature(getattr(LLM, method)).parameters.keys()):
        raise ValueError(f"in this version of vLLM, {method} takes no {min(unknown)}")
    return _options(body, lora, *given)
