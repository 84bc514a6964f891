"""Continues, beneath vLLM's serving code, an answer that another replica began.

The serving code sees the old tokens again, and then the new ones. Its tool and reasoning parsers so reach the
state that they had, and its usage counts the whole answer.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from dpmesh.replica._engines.engine import Work
from dpmesh.replica._engines.journal import Delta
from dpmesh.replica._engines.vllm.continuing import notes, resuming
from dpmesh.replica._engines.vllm.continuing.recording import Outputs, Recorder, Turns
from dpmesh.v1.fleet_pb2 import CONTINUATION_EXACT, CONTINUATION_NONE, Continuation

# Runs a prompt with these parameters and so many tokens of earlier output, and shows vLLM's state for it.
Submit = Callable[[Any, Any, int, Callable[[Any], None]], Outputs]

_TOKENS_PER_TURN = 8  # of the event loop, which hundreds of moved streams share with heartbeats
_UNRECORDED = ("trace_decode_token_ids", "prompt_logprob_token_ids")
# Each makes the next token depend on which of the tokens so far were the prompt.
_NEED_EXACT = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "watermarking",
)


def can_continue(ability: Continuation.ValueType, prompt: Any, params: Any) -> bool:
    is_whole = params.output_kind == RequestOutputKind.FINAL_ONLY and params.max_tokens != 1
    if not (is_whole or params.output_kind == RequestOutputKind.DELTA) or ability == CONTINUATION_NONE:
        return False
    if not isinstance(prompt, dict) or prompt.get("type") not in ("token", "multimodal"):
        return False
    if any(getattr(params, name, None) is not None for name in _UNRECORDED):
        return False
    if (params.extra_args or {}).get("kv_transfer_params"):
        return False
    has_budget = getattr(params, "thinking_token_budget", None) is not None
    return ability == CONTINUATION_EXACT or not (
        has_budget or any(getattr(params, n, 0) for n in _NEED_EXACT)
    )


class _Choice:
    """One of a prompt's `n` sequences, as far as the journal has it."""

    def __init__(self, index: int, detokenizer: Any, params: Any) -> None:
        self.index = index
        self.detokenizer = detokenizer  # over old and new tokens, to find a stop string that spans the join
        self.rows: notes.Rows = []
        self.last = notes.Notes()
        self._flat = params.flat_logprobs
        self._logprob = None if params.num_logprobs is None else 0.0

    def take(self, token_ids: list[int], noted: notes.Notes) -> None:
        ends_on_token = noted.finish_reason == "stop" and not isinstance(noted.stop_reason, str)
        self.detokenizer.update(token_ids, ends_on_token)
        self.last = noted
        if self._logprob is not None:
            # A replica of the last release recorded none, but had delivered them.
            noted.logprobs = noted.logprobs or [[] for _ in token_ids]
            self.rows += noted.logprobs
            for row in filter(None, noted.logprobs):
                self._logprob += row[0][1]

    def completion(self, token_ids: list[int], rows: notes.Rows | None, *, is_delta: bool) -> Any:
        return CompletionOutput(
            self.index,
            self.detokenizer.get_next_output_text(bool(self.last.finish_reason), is_delta),
            token_ids,
            self._logprob,
            None if self._logprob is None else notes.logprobs_of(rows or [], flat=self._flat),
            finish_reason=self.last.finish_reason,
            stop_reason=self.last.stop_reason,
        )

    def hand_over(self, state: Any, prompt_ids: list[int]) -> None:
        """Makes vLLM's state for the sequence what it would be had it made the old tokens itself."""
        done = self.detokenizer.num_output_tokens()
        state.request_index, state.detokenizer, state.sent_tokens_offset = self.index, self.detokenizer, done
        state.prompt_token_ids, state.prompt_len = prompt_ids, len(prompt_ids) + done
        if self._logprob is not None:
            state.logprobs_processor.logprobs.extend(notes.logprobs_of(self.rows, flat=self._flat))
            state.logprobs_processor.cumulative_logprob = self._logprob


class ContinuedPrompt:
    """One prompt of a continued answer. Read `replayed` to its end, and then `rest`."""

    def __init__(self, llm: Any, work: Work, prompt: Any, params: Any, request_id: str) -> None:
        self._work, self._prompt, self._params, self._request_id = work, prompt, params, request_id
        self._model = llm.model_config
        self._prompt_ids = prompt["prompt_token_ids"]
        self._streams = params.output_kind == RequestOutputKind.DELTA
        self._first: notes.PromptNotes | None = None
        tokenizer = llm.renderer.tokenizer if params.detokenize else None
        original = SimpleNamespace(
            request_id=request_id,
            sampling_params=params,
            prompt_token_ids=self._prompt_ids,
            prompt_embeds=None,
        )
        self._choices = [
            _Choice(index, IncrementalDetokenizer.from_new_request(tokenizer, original), params)
            for index in range(params.n)
        ]
        work.prompt_tokens += len(self._prompt_ids)

    async def replayed(self, deltas: Iterable[Delta], turns: Turns | None) -> Outputs:
        for number, delta in enumerate(deltas, 1):
            is_first = self._first is None
            choice, noted = self._take(delta)
            if self._streams:
                completion = choice.completion(delta.token_ids, noted.logprobs, is_delta=True)
                if turns:
                    await turns.wait(delta.position)
                yield self._output([completion], with_prompt_logprobs=is_first)
                if turns:
                    turns.advance()
            if number % _TOKENS_PER_TURN == 0 or len(delta.token_ids) > _TOKENS_PER_TURN:
                await asyncio.sleep(0)

    def _take(self, delta: Delta) -> tuple[_Choice, notes.Notes]:
        """The journal comes from a client, and vLLM's engine would die of a token that it does not have."""
        journal = self._work.journal
        try:
            choice, noted = self._choices[delta.choice], notes.decode(delta.notes)
        except (IndexError, ValueError):
            raise journal.refuse("its journal is of another kind of engine or request") from None
        room = self._model.max_model_len - len(self._prompt_ids)
        count = choice.detokenizer.num_output_tokens() + len(delta.token_ids) + (not noted.finish_reason)
        if choice.last.finish_reason or count > min(room, self._params.max_tokens or room):
            raise journal.refuse("it is longer than this replica allows")
        if max(delta.token_ids, default=0) >= self._model.get_vocab_size():
            raise journal.refuse("it has a token that this model lacks")
        if self._first is None:
            self._first = noted.prompt or notes.PromptNotes(journal.earlier.cached_tokens, None, None)
            self._work.cached_tokens += self._first.cached_tokens or 0
        choice.take(delta.token_ids, noted)
        return choice, noted

    async def rest(self, submit: Submit, recorder: Recorder, *, exact: bool) -> Outputs:
        """Each sequence that has yet to end is a request of its own, as vLLM makes it for `n` above 1."""
        counts = {each.index: each.detokenizer.num_output_tokens() for each in self._choices}
        recorder.counts |= counts if self._first else {}
        running = [self._run(c, submit, recorder, exact) for c in self._choices if not c.last.finish_reason]
        output = None
        async with aclosing(merge_async_iterators(*running)) as outputs:
            async for _, output in outputs:
                for completion in output.outputs:
                    self._choices[completion.index].last.finish_reason = completion.finish_reason
                    if len(self._work.journal.weight_versions) < 2:  # or where each began is not known
                        for span in (getattr(completion, "weight_versions", None) or ())[:1]:
                            span.start = 0
                    if not self._streams:
                        recorder.ended[completion.index] = completion
                if is_first := self._first is None:
                    self._first = notes.PromptNotes(
                        output.num_cached_tokens,
                        output.num_cache_creation_tokens,
                        notes.rows_of(output.prompt_logprobs),
                    )
                    self._work.cached_tokens += output.num_cached_tokens or 0
                if self._streams:
                    yield self._output(output.outputs, output, with_prompt_logprobs=is_first)
        if not self._streams:
            whole = [
                recorder.ended.get(each.index)
                or each.completion(each.detokenizer.output_token_ids, each.rows, is_delta=False)
                for each in self._choices
            ]
            yield self._output(whole, output, with_prompt_logprobs=True)

    def _run(self, choice: _Choice, submit: Submit, recorder: Recorder, exact: bool) -> Outputs:
        prompt, params, old_ids = self._prompt, self._params.clone(), choice.detokenizer.output_token_ids
        params.n = 1
        if params.seed is not None:
            params.seed += choice.index
        if self._first:
            for name in {"prompt_logprobs", "prompt_logprob_start"}.intersection(params.__struct_fields__):
                setattr(params, name, None)
        if old_ids and exact:
            resuming.put_output(params, old_ids)
        elif old_ids:
            prompt = {**prompt, "prompt_token_ids": self._prompt_ids + old_ids}
            params.max_tokens = params.max_tokens and params.max_tokens - len(old_ids)
            params.min_tokens = max(0, params.min_tokens - len(old_ids))

        def adopt(state: Any) -> None:
            choice.hand_over(state, self._prompt_ids)
            recorder.follow(state)

        return submit(prompt, params, len(old_ids), adopt)

    def _output(self, completions: list[Any], new: Any = None, *, with_prompt_logprobs: bool) -> Any:
        """`new` is what the engine yielded, if anything."""
        assert self._first
        output = new or RequestOutput(
            self._request_id, self._prompt.get("prompt"), self._prompt_ids, None, [], False
        )
        output.outputs, output.finished = completions, all(each.last.finish_reason for each in self._choices)
        output.num_cached_tokens = self._first.cached_tokens
        output.num_cache_creation_tokens = self._first.cache_creation_tokens
        if (rows := self._first.logprobs) and with_prompt_logprobs:
            output.prompt_logprobs = notes.logprobs_of(rows, flat=self._params.flat_logprobs)
        return output
