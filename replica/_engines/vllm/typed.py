"""Runs a GenerateRequest through vLLM's own rendering and defaults, so it matches the OpenAI routes."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.v1.engine.exceptions import EngineGenerateError

from dpmesh._errors import MeshError, invalid
from dpmesh.replica._engines.engine import Work
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import inference_pb2 as pb

_FINISH = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "abort": pb.FINISH_REASON_ABORT,
}
_REASONS = {
    400: reasons.INVALID_REQUEST,
    404: reasons.MODEL_NOT_FOUND,
    422: reasons.INVALID_REQUEST,
    503: reasons.REPLICA_REFUSED,
}


async def generate(
    state: Any, request: pb.GenerateRequest, work: Work
) -> AsyncGenerator[pb.GenerateResponse, None]:
    engine = state.engine_client
    lora = state.openai_serving_models.lora_requests.get(request.model)  # now: it may be removed meanwhile
    try:
        prompt, params = await _prepare(state, request)
        outputs = engine.generate(
            prompt,
            params,
            work.request_id,
            lora_request=lora,
            trace_headers=work.trace_context if state.args.otlp_traces_endpoint else None,
        )
        completion_tokens = 0
        async with aclosing(outputs):
            async for result in outputs:
                for completion in result.outputs:  # one response for each, as the journal replays them
                    response = pb.GenerateResponse(outputs=[_output(completion, params.logprobs)])
                    completion_tokens += len(completion.token_ids)
                    if result.finished and completion is result.outputs[-1]:
                        response.usage.prompt_tokens = len(result.prompt_token_ids)
                        response.usage.completion_tokens = completion_tokens
                        response.usage.cached_tokens = result.num_cached_tokens or 0
                    yield response
    except MeshError:
        raise
    except Exception as error:
        if engine.errored:
            raise MeshError(reasons.REPLICA_LOST, "the engine died") from error
        cause = error.__cause__ if isinstance(error, EngineGenerateError) else error
        if (refusal := _mesh_error(create_error_response(cause))).reason == reasons.INTERNAL:
            raise
        raise refusal from error


async def _prepare(state: Any, request: pb.GenerateRequest) -> tuple[Any, Any]:
    """The engine's prompt and sampling parameters."""
    given = {
        field.name: value if isinstance(value, int | float) else list(value)
        for field, value in request.sampling.ListFields()
        if field.name != "logprobs"
    }
    body = {"max_tokens": None, **given, "model": request.model or None, "stream": True}
    logprobs = request.sampling.logprobs if request.sampling.HasField("logprobs") else None
    is_chat = request.HasField("chat")
    serving = getattr(state, "openai_serving_chat" if is_chat else "openai_serving_completion", None)
    if serving is None:
        raise invalid("this model does not generate text")
    if is_chat:
        messages = [{"role": turn.role, "content": turn.content} for turn in request.chat.messages]
        parsed = ChatCompletionRequest(
            messages=messages, logprobs=logprobs is not None, top_logprobs=logprobs or 0, **body
        )
        _, (prompt,) = _unless_error(await serving.render_chat_request(parsed))
    else:
        text_or_ids = request.text or list(request.token_ids.ids)
        parsed = CompletionRequest(prompt=text_or_ids, logprobs=logprobs, **body)
        (prompt,) = _unless_error(await serving.render_completion_request(parsed))
    max_tokens = get_max_tokens(
        serving.model_config.max_model_len,
        parsed.max_tokens,
        extract_prompt_len(serving.model_config, prompt),
        serving.default_sampling_params,
        serving.override_max_tokens,
    )
    return prompt, parsed.to_sampling_params(max_tokens, serving.default_sampling_params)


def _unless_error(result: Any) -> Any:
    if isinstance(result, ErrorResponse):
        raise _mesh_error(result)
    return result


def _mesh_error(response: Any) -> MeshError:
    return MeshError(_REASONS.get(response.error.code, reasons.INTERNAL), response.error.message)


def _output(completion: Any, top: int | None) -> pb.Output:
    if completion.finish_reason not in _FINISH:
        raise MeshError(reasons.INTERNAL, f"the engine ended a sequence with {completion.finish_reason!r}")
    output = pb.Output(
        index=completion.index,
        text=completion.text,
        token_ids=completion.token_ids,
        finish_reason=_FINISH[completion.finish_reason],
    )
    if isinstance(completion.stop_reason, str):
        output.stop_string = completion.stop_reason
    elif completion.stop_reason is not None:
        output.stop_token_id = completion.stop_reason
    if top is not None:
        for token_id, candidates in zip(completion.token_ids, completion.logprobs or (), strict=False):
            if candidates:  # the last release journaled none
                output.logprobs.append(_position(token_id, candidates, top))
    return output


def _position(sampled_id: int, candidates: Mapping[int, Any], top: int) -> pb.TokenLogprobs:
    found = {
        token_id: pb.Logprob(token_id=token_id, text=c.decoded_token, logprob=c.logprob, rank=c.rank)
        for token_id, c in candidates.items()
    }
    return pb.TokenLogprobs(sampled=found[sampled_id], top=sorted(found.values(), key=lambda c: c.rank)[:top])
