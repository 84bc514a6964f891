"""Results in the shapes that vLLM gives them, read from its OpenAI replies."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from dpmesh._errors import MeshError

Json = Mapping[str, Any]
_ID_PREFIX = "token_id:"


@dataclass(slots=True)
class Logprob:
    """The log probability of one token at one position, as in vLLM."""

    logprob: float
    rank: int | None = None  # None for a sampled token outside the likeliest that were asked for
    decoded_token: str | None = None


@dataclass(slots=True)
class CompletionOutput:
    """One of the sequences that were generated for a prompt, as in vLLM."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    reasoning: str | None = None  # what a reasoning parser took out of a chat's text

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt, as in vLLM. If the prompt failed, `error` says why."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int] | None
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int | None = None
    finished: bool = True
    error: MeshError | None = None


@dataclass(slots=True)
class EmbeddingOutput:
    """The vector of one prompt, as in vLLM."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class EmbeddingRequestOutput:
    """The result of embedding one prompt, as in vLLM. If the prompt failed, `error` says why."""

    request_id: str
    outputs: EmbeddingOutput
    finished: bool = True
    error: MeshError | None = None


def generated(request_id: str, body: Json, reply: Json, top_logprobs: int | None) -> RequestOutput:
    first, prompt = reply["choices"][0], body.get("prompt")
    # Completions put these in each choice, and chats beside the choices.
    about_prompt = first if "text" in first else reply
    positions = about_prompt.get("prompt_logprobs")
    return RequestOutput(
        request_id,
        prompt=prompt if isinstance(prompt, str) else reply.get("prompt_text"),
        prompt_token_ids=about_prompt.get("prompt_token_ids"),
        outputs=[_completion(choice, top_logprobs) for choice in reply["choices"]],
        prompt_logprobs=positions
        and [each and {int(key): Logprob(**value) for key, value in each.items()} for each in positions],
        num_cached_tokens=(reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
    )


def failed(request_id: str, body: Json, error: MeshError) -> RequestOutput:
    prompt = body.get("prompt")
    outputs = [CompletionOutput(index, "", [], finish_reason="error") for index in range(body.get("n", 1))]
    return RequestOutput(request_id, prompt if isinstance(prompt, str) else None, None, outputs, error=error)


def _completion(choice: Json, top_logprobs: int | None) -> CompletionOutput:
    message = choice.get("message") or {}
    output = CompletionOutput(
        choice["index"],
        text=choice.get("text") or message.get("content") or "",
        token_ids=choice.get("token_ids") or [],
        finish_reason=choice["finish_reason"],
        stop_reason=choice.get("stop_reason"),
        reasoning=message.get("reasoning"),
    )
    if choice.get("logprobs"):
        pairs = list(zip(output.token_ids, _candidates(choice["logprobs"]), strict=False))
        output.logprobs = [_position(token_id, found, top_logprobs) for token_id, found in pairs]
        output.cumulative_logprob = sum(found[token_id] for token_id, found in pairs)
    return output


def _candidates(logprobs: Json) -> Iterator[dict[int, float]]:
    """For each position, the log probabilities by token id."""
    positions = logprobs.get("top_logprobs") or (
        {entry["token"]: entry["logprob"] for entry in (sampled, *sampled["top_logprobs"])}
        for sampled in logprobs.get("content") or ()
    )
    for position in positions:
        yield {int(name.removeprefix(_ID_PREFIX)): logprob for name, logprob in position.items()}


def _position(sampled_id: int, found: Mapping[int, float], top: int | None) -> dict[int, Logprob]:
    """The sampled token first, as in vLLM. `top` is None when the caller chose the tokens itself."""
    likeliest = sorted(found, key=lambda token_id: -found[token_id])
    ranked = () if top is None else likeliest if top < 0 else likeliest[:top]
    ranks = {token_id: rank for rank, token_id in enumerate(ranked, 1)}
    wanted = (sampled_id, *(likeliest if top is None else ranked))
    return {token_id: Logprob(found[token_id], ranks.get(token_id)) for token_id in wanted}
