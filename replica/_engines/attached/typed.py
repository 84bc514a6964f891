"""Turns a GenerateRequest into a streamed OpenAI request, and the server's chunks into GenerateResponses."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dpmesh._errors import MeshError, invalid
from dpmesh.v1 import inference_pb2 as pb
from dpmesh.v1.error_pb2 import INTERNAL
from dpmesh.v1.replica_pb2 import HttpRequest

Json = dict[str, Any]
_FINISH = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}
_NO_TOKEN = re.compile(rb'"choices":\[\]|"role":"assistant","content":""')
_ID_PREFIX = "token_id:"


def as_http(request: pb.GenerateRequest) -> HttpRequest:
    body: Json = {"max_tokens": None}  # the default for completions is 16
    for field, value in request.sampling.ListFields():
        body[field.name] = value if isinstance(value, int | float) else list(value)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    if request.model:
        body["model"] = request.model
    if is_chat := request.HasField("chat"):
        body["messages"] = [{"role": turn.role, "content": turn.content} for turn in request.chat.messages]
        if "logprobs" in body:
            body["logprobs"], body["top_logprobs"] = True, body["logprobs"]
    else:
        body["prompt"] = request.text or list(request.token_ids.ids)
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    return HttpRequest(path=path, content_type="application/json", body=json.dumps(body).encode())


def carries_token(event: bytes) -> bool:
    """Whether a server-sent event of any route has new output. Two tokens now and then share one."""
    return not _NO_TOKEN.search(event) and (event.startswith(b"data: {") or b"delta" in event[:50])


def refusal(status: int, body: bytes) -> MeshError:
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, TypeError, LookupError):
        message = f"the server answers with status {status}: {body.decode(errors='replace')}"
    return invalid(message) if status < 500 else MeshError(INTERNAL, message)


def check_sendable(body: bytes) -> None:
    """vLLM answers 500 to a value that its engine cannot take, which must not count against the server."""
    try:
        json.dumps(json.loads(body, parse_int=_within_64_bits), ensure_ascii=False).encode()
    except (UnicodeEncodeError, OverflowError):
        raise invalid(
            "a lone surrogate, or an integer of over 64 bits, cannot be sent to the engine"
        ) from None
    except ValueError:
        pass  # a form


def _within_64_bits(digits: str) -> int:
    if len(digits) > 20 or not -(2**63) <= int(digits) < 2**64:
        raise OverflowError
    return 0


def read_event(event: bytes, top: int) -> pb.GenerateResponse:
    """The tokens in its logprobs have ids and no text. `top` is SamplingParams.logprobs."""
    response, data = pb.GenerateResponse(), event.removeprefix(b"data: ")
    if not data.startswith(b"{"):  # a comment, or [DONE]
        return response
    chunk = json.loads(data)
    if "error" in chunk:
        raise refusal(chunk["error"].get("code") or 500, data)
    outputs = (_output(choice, top) for choice in chunk["choices"])
    response.outputs.extend(each for each in outputs if each.token_ids or each.text or each.finish_reason)
    if (usage := chunk.get("usage")) and not chunk["choices"]:
        response.usage.prompt_tokens = usage["prompt_tokens"]
        response.usage.completion_tokens = usage["completion_tokens"]
        response.usage.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return response


def _output(choice: Json, top: int) -> pb.Output:
    delta, finish = choice.get("delta") or {}, choice.get("finish_reason")
    if finish not in _FINISH:
        raise MeshError(INTERNAL, f"the engine ended a sequence with {finish!r}")
    output = pb.Output(
        index=choice["index"],
        text=choice.get("text") or (delta.get("reasoning") or "") + (delta.get("content") or ""),
        token_ids=choice.get("token_ids"),
        finish_reason=_FINISH[finish],
    )
    if isinstance(stop := choice.get("stop_reason"), str):
        output.stop_string = stop
    elif stop is not None:
        output.stop_token_id = stop
    for name, logprob, rivals in _positions(choice.get("logprobs") or {}):
        ranked = sorted(rivals, key=rivals.__getitem__, reverse=True)[:top]
        likeliest = [_logprob(each, rivals[each], rank) for rank, each in enumerate(ranked, 1)]
        rank = ranked.index(name) + 1 if name in ranked else 0
        output.logprobs.add(sampled=_logprob(name, logprob, rank), top=likeliest)
    return output


def _positions(logprobs: Json) -> Iterator[tuple[str, float, dict[str, float]]]:
    """The sampled token, its log probability, and the likeliest tokens, in either route's form."""
    for entry in logprobs.get("content") or ():
        yield entry["token"], entry["logprob"], {e["token"]: e["logprob"] for e in entry["top_logprobs"]}
    if "tokens" in logprobs:
        yield from zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)


def _logprob(name: str, logprob: float, rank: int) -> pb.Logprob:
    return pb.Logprob(token_id=int(name.removeprefix(_ID_PREFIX)), logprob=logprob, rank=rank)
