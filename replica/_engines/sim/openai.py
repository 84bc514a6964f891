"""Answers the sim engine's chat and completions routes, in the shapes that vLLM gives them."""

import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from google.protobuf import json_format

from dpmesh._errors import invalid
from dpmesh.replica._engines.engine import HttpReply, Work
from dpmesh.replica._engines.sim.text import TEXTS, prompt_ids
from dpmesh.v1 import inference_pb2 as pb
from dpmesh.v1.replica_pb2 import HttpRequest

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_FINISH = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length", pb.FINISH_REASON_ABORT: "abort"}
Json = dict[str, Any]
Generate = Callable[[list[pb.GenerateRequest], Work, str], AsyncGenerator[pb.GenerateResponse, None]]


async def answer(generate: Generate, model: str, request: HttpRequest, work: Work, reply: HttpReply) -> None:
    if request.path == "/detokenize":
        return _detokenize(request.body, reply)
    if request.path not in (_CHAT, _COMPLETIONS):
        raise invalid(f"the sim engine answers only {_CHAT} and {_COMPLETIONS}")
    chat = request.path == _CHAT
    try:
        body = json.loads(request.body)
        typed = _typed_requests(body, chat)
        streamed = bool(body.get("stream"))
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
    except (ValueError, TypeError, KeyError, AttributeError, json_format.ParseError) as error:
        problem = f"{error} is required" if isinstance(error, KeyError) else error
        raise invalid(f"invalid request: {problem}") from error

    envelope: Json = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{work.request_id}",
        "object": ("chat.completion.chunk" if streamed else "chat.completion") if chat else "text_completion",
        "created": int(time.time()),
        "model": typed[0].model or model,
    }
    n = typed[0].sampling.n or 1
    parts: list[list[pb.Output]] = [[] for _ in range(n * len(typed))]
    if not streamed:
        work.journal.sources.append(lambda: None)  # the engine records each token by itself
    reply.start(200, "text/event-stream; charset=utf-8" if streamed else "application/json")
    async with aclosing(generate(typed, work, str(body.get("cache_salt") or ""))) as responses:
        async for response in responses:
            for output in response.outputs:
                first = not parts[output.index]
                if streamed:
                    choice = _choice([output], body, chat, "delta", with_role=first)
                    reply.write(_event({**envelope, "choices": [choice]}), last=False)
                if first or not streamed:
                    parts[output.index].append(output)

    prompt, completion = response.usage.prompt_tokens, response.usage.completion_tokens
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": response.usage.cached_tokens},
    }
    if streamed:
        usage_event = _event({**envelope, "choices": [], "usage": usage}) if wants_usage else b""
        reply.write(usage_event + b"data: [DONE]\n\n", last=True)
    else:
        choices = [_choice(outputs, body, chat, "message", with_role=True) for outputs in parts]
        if body.get("return_token_ids"):
            for index, holder in enumerate([envelope] if chat else choices):
                holder["prompt_token_ids"] = prompt_ids(typed[index // n])
        reply.write(_json({**envelope, "choices": choices, "usage": usage}), last=True)


def _detokenize(body: bytes, reply: HttpReply) -> None:
    try:
        text = "".join(map(TEXTS.__getitem__, json.loads(body)["tokens"]))
    except (KeyError, TypeError) as error:
        raise invalid("the sim engine detokenizes only the tokens that it generates") from error
    reply.start(200, "application/json")
    reply.write(_json({"prompt": text}), last=True)


def _typed_requests(body: Json, chat: bool) -> list[pb.GenerateRequest]:
    sampling = {name: body.get(name) for name in pb.SamplingParams.DESCRIPTOR.fields_by_name}
    if isinstance(sampling["stop"], str):
        sampling["stop"] = [sampling["stop"]]
    prompts: list[Json]
    if chat:
        sampling["logprobs"] = (body.get("top_logprobs") or 0) if body.get("logprobs") else None
        sampling["max_tokens"] = body.get("max_completion_tokens") or sampling["max_tokens"]
        turns = [{"role": turn["role"], "content": _text(turn.get("content"))} for turn in body["messages"]]
        prompts = [{"chat": {"messages": turns}}]
    else:
        sampling["max_tokens"] = body.get("max_tokens", 16)
        given = body["prompt"]
        several = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        prompts = [{"text": one} if isinstance(one, str) else {"token_ids": {"ids": one}} for one in several]
    fields = {"model": body.get("model"), "sampling": sampling}
    return [json_format.ParseDict(fields | prompt, pb.GenerateRequest()) for prompt in prompts]


def _text(content: str | Iterable[Json] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content or ())


def _choice(outputs: list[pb.Output], body: Json, chat: bool, message_key: str, *, with_role: bool) -> Json:
    text = "".join(output.text for output in outputs)
    positions = [position for output in outputs for position in output.logprobs]
    message = {"role": "assistant", "content": text} if with_role else {"content": text}
    return {
        "index": outputs[0].index,
        **({message_key: message} if chat else {"text": text}),
        "logprobs": _logprobs(positions, chat, body.get("return_tokens_as_token_ids")) if positions else None,
        "stop_reason": outputs[-1].stop_string or outputs[-1].stop_token_id or None,
        "token_ids": [i for output in outputs for i in output.token_ids]
        if body.get("return_token_ids")
        else None,
        "finish_reason": _FINISH.get(outputs[-1].finish_reason),
    }


def _logprobs(positions: list[pb.TokenLogprobs], chat: bool, as_ids: object) -> Json:
    def name(token: pb.Logprob) -> str:
        return f"token_id:{token.token_id}" if as_ids else token.text

    def entry(token: pb.Logprob) -> Json:
        return {"token": name(token), "logprob": token.logprob, "bytes": list(token.text.encode())}

    if chat:
        return {"content": [{**entry(p.sampled), "top_logprobs": list(map(entry, p.top))} for p in positions]}
    return {
        "tokens": [name(p.sampled) for p in positions],
        "token_logprobs": [p.sampled.logprob for p in positions],
        "top_logprobs": [{name(token): token.logprob for token in (p.sampled, *p.top)} for p in positions],
    }


def _json(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _event(value: Json) -> bytes:
    return b"data: " + _json(value) + b"\n\n"
