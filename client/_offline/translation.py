"""Puts offline requests in the words of the OpenAI routes, and their replies back, for replicas that need it.

Those are attached servers, the sim engine, and replicas of the last release. The routes lose some detail: the
rank of an unlikely token, a log probability below -9999, and the text of a part of a character.
"""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from dpmesh._bodies import to_json
from dpmesh.client._batch.dispatch import BatchReply, BatchRequest, Dispatcher
from dpmesh.client._client import Client
from dpmesh.client._offline.model import ServedModel
from dpmesh.client._offline.requests import Json, Prompt

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
_ID_PREFIX = "token_id:"
_MAX_LOGPROBS = 20  # vLLM's default limit
_APPLIED_HERE = ("detokenize", "flat_logprobs", "prompt_text", "method", "task")
# The routes ignore a field that they do not know, so only these are sent.
_TRANSLATABLE = frozenset(
    """model priority cache_salt prompt messages tools chat_template chat_template_kwargs
    add_generation_prompt continue_final_message mm_processor_kwargs truncate_prompt_tokens truncation_side
    add_special_tokens dimensions use_activation n presence_penalty frequency_penalty repetition_penalty
    temperature top_p top_k min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs
    prompt_logprobs logprob_token_ids skip_special_tokens spaces_between_special_tokens structured_outputs
    include_stop_str_in_output logit_bias allowed_token_ids extra_args bad_words thinking_token_budget
    repetition_detection watermarking""".split()  # noqa: SIM905
)


def translated(prompt: Prompt, max_model_len: int) -> tuple[str, Json]:
    """The route and its body. Raises ValueError for what no OpenAI route can be asked."""
    if prompt.method not in ("generate", "embed"):
        raise _needs_own_replicas(prompt.method)
    body = prompt.body
    for group in ("sampling_params", "pooling_params", "tokenization_kwargs"):
        body |= body.pop(group, {})
    if "prompt_logprobs" in body:  # which has the same effect
        body.pop("skip_reading_prefix_cache", None)
    for name in sorted(body.keys() - _TRANSLATABLE):
        if body.pop(name) and name not in _APPLIED_HERE:
            raise _needs_own_replicas(name)
    if prompt.method == "embed":
        body["input"] = body.pop("prompt")
        return EMBEDDINGS, body
    path = CHAT if "messages" in body else COMPLETIONS
    if "extra_args" in body:
        body["vllm_xargs"] = body.pop("extra_args")
    # Offline, any limit means "up to the end of the context". The routes refuse one that is longer than it.
    limit = body.pop("max_tokens", max_model_len)
    if limit < max_model_len or path == COMPLETIONS:
        body["max_tokens"] = min(limit, max_model_len)
    if "logprob_token_ids" in body:
        body.setdefault("logprobs", len(body["logprob_token_ids"]))
    if "logprobs" in body:
        top = body["logprobs"] = int(body["logprobs"])
        body["return_tokens_as_token_ids"] = True
        if path == CHAT:  # which counts the sampled token as one of the likeliest
            body |= {"logprobs": True, "top_logprobs": top + 1 if 0 < top < _MAX_LOGPROBS else top}
    if path == CHAT:
        body["return_prompt_text"] = True
        if tools := body.pop("tools", None):  # the route's own field would also parse the answer
            body["chat_template_kwargs"] = body.get("chat_template_kwargs", {}) | {"tools": tools}
    return path, body | {"return_token_ids": True}


def _needs_own_replicas(what: str) -> ValueError:
    return ValueError(
        f"{what} needs vLLM replicas of this release, and not attached servers or the sim engine"
    )


def restored(prompt: Prompt, reply: Json) -> Json:
    """An OpenAI reply as an offline route would have given it, but that its sampled tokens have no text."""
    if prompt.method == "embed":
        return {"outputs": {"embedding": reply["data"][0]["embedding"]}}
    first, params, text = reply["choices"][0], prompt.shared["sampling_params"], prompt.fields.get("prompt")
    # Completions put these in each choice, and chats beside the choices.
    about_prompt = first if "text" in first else reply
    positions = about_prompt.get("prompt_logprobs")
    return {
        "prompt": text
        if isinstance(text, str)
        else prompt.fields.get("prompt_text", reply.get("prompt_text")),
        "prompt_token_ids": about_prompt.get("prompt_token_ids"),
        "prompt_logprobs": positions and [each and list(map(_entry, each.items())) for each in positions],
        "num_cached_tokens": (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens"),
        "choices": [_choice(choice, params) for choice in reply["choices"]],
        "usage": reply["usage"],
    }


def _entry(item: tuple[str, Json]) -> list[Any]:
    token_id, about = item
    return [int(token_id), about["logprob"], about.get("rank"), about.get("decoded_token")]


def _choice(choice: Json, params: Json) -> Json:
    message = choice.get("message") or {}
    text = choice.get("text") or message.get("content") or ""
    output = {
        "index": choice["index"],
        "text": text if params.get("detokenize", True) else "",
        "token_ids": choice.get("token_ids") or [],
        "finish_reason": choice["finish_reason"],
        "stop_reason": choice.get("stop_reason"),
        "reasoning": message.get("reasoning"),
    }
    if choice.get("logprobs"):
        top = None if "logprob_token_ids" in params else int(params["logprobs"])
        pairs = list(zip(output["token_ids"], _candidates(choice["logprobs"]), strict=False))
        output["logprobs"] = [_position(token_id, found, top) for token_id, found in pairs]
        output["cumulative_logprob"] = sum(found[token_id] for token_id, found in pairs)
    return output


def _candidates(logprobs: Json) -> Iterator[dict[int, float]]:
    """For each position, the log probabilities by token id."""
    positions = logprobs.get("top_logprobs") or (
        {entry["token"]: entry["logprob"] for entry in (sampled, *sampled["top_logprobs"])}
        for sampled in logprobs.get("content") or ()
    )
    for position in positions:
        yield {int(name.removeprefix(_ID_PREFIX)): logprob for name, logprob in position.items()}


def _position(sampled_id: int, found: dict[int, float], top: int | None) -> list[list[Any]]:
    """The sampled token first, as in vLLM. `top` is None when the caller chose the tokens itself."""
    likeliest = sorted(found, key=lambda token_id: -found[token_id])
    ranked = () if top is None else likeliest if top < 0 else likeliest[:top]
    ranks = {token_id: rank for rank, token_id in enumerate(ranked, 1)}
    wanted = dict.fromkeys((sampled_id, *(likeliest if top is None else ranked)))
    return [[token_id, found[token_id], ranks.get(token_id), None] for token_id in wanted]


class TokenTexts:
    """Fills in the text of each candidate token, since an OpenAI reply has only its id."""

    def __init__(self, client: Client, served: ServedModel) -> None:
        self._client, self._model = client, served.model
        self._texts: dict[int, str | None] = {}  # bounded by the vocabulary
        self._asking = asyncio.Lock()

    async def fill(self, prompt: Prompt, reply: Json) -> None:
        positions = (
            position for choice in reply.get("choices", ()) for position in choice.get("logprobs", ())
        )
        entries = [entry for position in positions for entry in position]
        if entries and prompt.shared["sampling_params"].get("detokenize", True):
            async with self._asking:
                if unknown := {entry[0] for entry in entries} - self._texts.keys():
                    await Dispatcher(self._client).run(map(self._question, unknown), self._learn)
            for entry in entries:
                entry[-1] = self._texts[entry[0]]

    def _question(self, token_id: int) -> BatchRequest[int]:
        return BatchRequest(token_id, "/detokenize", to_json({"model": self._model, "tokens": [token_id]}))

    async def _learn(self, token_id: int, reply: BatchReply) -> None:
        self._texts[token_id] = None if reply.error else json.loads(reply.body)["prompt"]
