"""Continues, beneath vLLM's serving code, a stream that another replica began.

The serving code sees the old tokens again, in their old groups, and then the new ones. Its tool and reasoning
parsers so reach the state that they had, and its usage counts the whole answer.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from dpmesh.replica._engines.journal import Journal

Outputs = AsyncGenerator[Any, None]
_DELTAS_PER_TURN = 8  # of the event loop, which hundreds of moved streams share with heartbeats

# Each makes the next token depend on more than the tokens so far, or on which of them were the prompt.
_STATEFUL = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "trace_decode_token_ids",
    "watermarking",
)
_STATEFUL_IF_SET = ("thinking_token_budget", "prompt_logprobs", "prompt_logprob_token_ids")


def can_continue(prompt: Any, params: Any) -> bool:
    return (
        params.output_kind == RequestOutputKind.DELTA
        and params.n == 1
        and prompt.get("type") in ("token", "multimodal")
        and not any(getattr(params, name, None) for name in _STATEFUL)
        and all(getattr(params, name, None) is None for name in _STATEFUL_IF_SET)
    )


async def continued(
    generate: Callable[[Any, Any], Outputs],
    tokenizer: Any,
    prompt: Any,
    params: Any,
    request_id: str,
    journal: Journal,
) -> Outputs:
    prompt_ids, old_ids = prompt["prompt_token_ids"], list(journal.earlier.token_ids)
    # One detokenizer over old and new tokens finds a stop string, or a character, that spans the join.
    original = SimpleNamespace(
        request_id=request_id, sampling_params=params, prompt_token_ids=prompt_ids, prompt_embeds=None
    )
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer if params.detokenize else None, original)

    def output(completion: Any) -> Any:
        if stop := detokenizer.update(list(completion.token_ids), completion.finish_reason == "stop"):
            completion.finish_reason, completion.stop_reason = "stop", stop
        finished = completion.finish_reason is not None
        completion.text = detokenizer.get_next_output_text(finished, True)
        return RequestOutput(
            request_id,
            prompt.get("prompt"),
            prompt_ids,
            None,
            [completion],
            finished,
            num_cached_tokens=journal.earlier.cached_tokens,
        )

    for number, token_ids in enumerate(journal.replay(), 1):
        yield output(CompletionOutput(0, "", token_ids, None, [None] * len(token_ids)))
        if number % _DELTAS_PER_TURN == 0:
            await asyncio.sleep(0)

    rest = params.clone()
    rest.max_tokens -= len(old_ids)
    rest.min_tokens = max(0, rest.min_tokens - len(old_ids))
    rest.stop, rest.output_text_buffer_length = [], 0
    async with aclosing(generate({**prompt, "prompt_token_ids": prompt_ids + old_ids}, rest)) as results:
        async for result in results:
            result = output(result.outputs[0])
            journal.record(result.outputs[0].token_ids, finished=result.finished)
            yield result
            if result.finished:
                return
