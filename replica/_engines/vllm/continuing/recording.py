"""Puts vLLM's output in the journal: each delta of a stream, and now and then an unstreamed answer's gain."""

import asyncio
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from typing import Any

from dpmesh.replica._engines.journal import Journal
from dpmesh.replica._engines.vllm.continuing.notes import Notes, PromptNotes, encode, rows_of

Outputs = AsyncGenerator[Any, None]


class Recorder:
    """Records the sequences of one prompt."""

    def __init__(self, journal: Journal, prompt: int, running: Container[str]) -> None:
        """`running` has the ids of the requests that the engine's front end has yet to finish."""
        self.counts: dict[int, int] = {}  # of tokens recorded, for each sequence that has any
        self.states: dict[int, Any] = {}  # vLLM's RequestState for each, until its end is recorded
        self.ended: dict[int, Any] = {}  # an unstreamed sequence's CompletionOutput
        self._journal = journal
        self._prompt = prompt
        self._running = running

    def follow(self, state: Any) -> None:
        self.states[state.request_index] = state

    def note_delta(self, output: Any) -> None:
        for each in output.outputs:
            if self.counts and not (each.logprobs or each.finish_reason):
                self._journal.record(each.token_ids, self._prompt, each.index)
            else:
                notes = Notes(rows_of(each.logprobs), each.finish_reason, each.stop_reason)
                self._record(each.index, each.token_ids, notes, output, output.prompt_logprobs)

    def note_end(self, output: Any) -> None:
        self.ended |= {each.index: each for each in output.outputs}

    def checkpoint(self) -> None:
        """vLLM yields nothing of an unstreamed prompt until all its sequences end, so this looks inside."""
        for index, state in list(self.states.items()):
            done, parent = self.counts.get(index, 0), state.parent_req
            end = self.ended.get(index) or (parent and parent.output_aggregator[index])
            if end and end.finish_reason in ("abort", "error"):
                continue
            token_ids = state.detokenizer.output_token_ids[done:]
            if end or (token_ids and state.request_id in self._running):
                logprobs = state.logprobs_processor
                notes = Notes(rows_of(logprobs.logprobs and logprobs.logprobs[done:]))
                if end:
                    notes.finish_reason, notes.stop_reason = end.finish_reason, end.stop_reason
                    del self.states[index]
                self._record(index, token_ids, notes, state, logprobs.prompt_logprobs)

    def _record(self, index: int, token_ids: list[int], notes: Notes, cache: Any, of_prompt: Any) -> None:
        if not self.counts:
            notes.prompt = PromptNotes(
                cache.num_cached_tokens, cache.num_cache_creation_tokens, rows_of(of_prompt)
            )
            if not self._prompt:
                self._journal.note(cached_tokens=cache.num_cached_tokens or 0)
        self.counts[index] = self.counts.get(index, 0) + len(token_ids)
        self._journal.record(token_ids, self._prompt, index, b"" if notes == Notes() else encode(notes))


class Turns:
    """Hands the deltas of a stream's several prompts to vLLM's app one at a time, in the journal's order.

    The app reads ahead on each prompt, and would otherwise write their events in an order of its own.
    """

    def __init__(self, replayed: int) -> None:
        self._replayed = replayed
        self._position = 0
        self._due: dict[int, asyncio.Event] = {}
        self._live = asyncio.Lock()

    async def wait(self, position: int) -> None:
        if self._position < position:
            await self._due.setdefault(position, asyncio.Event()).wait()

    def advance(self) -> None:
        self._position += 1
        if due := self._due.pop(self._position, None):
            due.set()

    async def taken(self, outputs: Outputs) -> Outputs:
        """For new deltas. Each keeps the turn until the app asks for the next."""
        async with aclosing(outputs):
            async for output in outputs:
                await self.wait(self._replayed)
                async with self._live:
                    yield output
