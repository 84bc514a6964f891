"""Stands between vLLM's serving code and its engine, to see each request arrive and to journal its tokens."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from dpmesh._errors import MeshError
from dpmesh.replica._engines.engine import Work
from dpmesh.replica._engines.journal import Delta
from dpmesh.replica._engines.vllm.continuing import ids
from dpmesh.replica._engines.vllm.continuing.prompt import ContinuedPrompt, Submit, can_continue
from dpmesh.replica._engines.vllm.continuing.recording import Outputs, Recorder, Turns
from dpmesh.replica._engines.vllm.continuing.resuming import OUTPUT_KEY
from dpmesh.replica._engines.vllm.kv.cache import CoreCache
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.fleet_pb2 import CONTINUATION_EXACT, CONTINUATION_NONE


class _Answer:
    """What the prompts of one request have in common."""

    def __init__(self, work: Work, joins_deltas: bool) -> None:
        self.work = work
        self.joins_deltas = joins_deltas
        self.ids = ids.AnswerIds(work.journal)
        self.prompts = 0
        self.has_begun = False
        self._holding_id = work.holding_id

    def take_holding_id(self) -> int:
        """It is for the first prompt."""
        holding_id, self._holding_id = self._holding_id, 0
        return holding_id

    @cached_property
    def turns(self) -> Turns:
        return Turns(len(self.work.journal.earlier.delta_sizes))

    @cached_property
    def deltas(self) -> dict[int, list[Delta]]:
        by_prompt = defaultdict[int, list[Delta]](list)
        for delta in self.work.journal.replay():
            by_prompt[delta.prompt].append(delta)
        return by_prompt


_current: ContextVar[_Answer] = ContextVar("answer")


class EngineProxy:
    """What vLLM's app takes for its engine. All but `generate` and `encode` passes straight through."""

    def __init__(self, llm: Any, cache: CoreCache) -> None:
        self._llm, self._cache = llm, cache
        self._attempts = count()
        self._prefilling: dict[str, Work] = {}
        self._followers: dict[str, Callable[[Any], None]] = {}
        self._core_aborts = False
        self._aborted: set[str] = set()  # on purpose
        self.adapter_versions: dict[int, int] = {}  # by vLLM's id
        self.continuation = CONTINUATION_NONE
        processor, add_request = llm.output_processor, llm.output_processor.add_request

        def add_and_show(request: Any, *args: Any, **kwargs: Any) -> None:
            add_request(request, *args, **kwargs)
            cache.put_order(request)
            if follow := self._followers.get(request.external_req_id):
                follow(processor.request_states[request.request_id])

        processor.add_request = add_and_show
        ids.take_over(lambda: answer.ids if (answer := _current.get(None)) else None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    @property
    def is_dying(self) -> bool:
        """A signal makes the engine core abort its requests, and only later exit."""
        return self._core_aborts or bool(self._llm.errored)

    def enter(self, work: Work, *, joins_deltas: bool) -> None:
        """What this task and its children ask from now on is for `work`. See `Journal.replay`."""
        work.journal.begin(
            faithful=self.continuation != CONTINUATION_NONE
        )  # some routes write before they ask
        _current.set(_Answer(work, joins_deltas))

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        answer, params = _current.get(), sampling_params
        work, journal = answer.work, answer.work.journal
        if OUTPUT_KEY in (params.extra_args or ()):
            raise VLLMValidationError(f"the extra argument {OUTPUT_KEY!r} is dpmesh's own")
        if lora := options.get("lora_request"):
            journal.bind_adapter(self.adapter_versions.get(lora.lora_int_id, 0))
        submit = partial(
            self._submit, self._llm.generate, work, answer.take_holding_id(), request_id, options
        )

        if answer.has_begun:  # this prompt depends on what a tool or an earlier prompt gave
            journal.give_up()
        elif journal.begin(faithful=can_continue(self.continuation, prompt, params)):
            answer.prompts += 1
            return self._journaled(answer, answer.prompts - 1, submit, prompt, params, request_id)
        return submit(prompt, params, 0, None)

    async def _journaled(
        self, answer: _Answer, number: int, submit: Submit, prompt: Any, params: Any, request_id: str
    ) -> Outputs:
        journal, streams = answer.work.journal, params.output_kind == RequestOutputKind.DELTA
        recorder = Recorder(journal, number, self._llm.output_processor.request_states)
        turns = answer.turns if streams and answer.prompts > 1 else None
        if journal.is_continued:
            continued = ContinuedPrompt(self._llm, answer.work, prompt, params, request_id)
            alone = answer.prompts == 1
            deltas = journal.replay(joining=answer.joins_deltas) if alone else answer.deltas[number]
            async for output in continued.replayed(deltas, turns):
                answer.has_begun = True
                yield output
            outputs = continued.rest(submit, recorder, exact=self.continuation == CONTINUATION_EXACT)
        else:
            outputs = submit(prompt, params, 0, recorder.follow)
        if not streams:
            journal.sources.append(recorder.checkpoint)
        async with aclosing(turns.taken(outputs) if turns else outputs) as outputs:
            async for output in outputs:
                answer.has_begun = True
                recorder.note_delta(output) if streams else recorder.note_end(output)
                yield output

    def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> Outputs:
        answer = _current.get()
        submit = partial(self._submit, self._llm.encode, answer.work, answer.take_holding_id(), request_id)
        return submit(options, prompt, pooling_params, 0, None)

    async def abort_all(self) -> None:
        self._aborted.update(running := list(self._llm.output_processor.external_req_ids))
        await self._llm.abort(running)

    def report_first_tokens(self) -> None:
        """Call it after each step. An unstreamed request yields nothing until its end."""
        processor = self._llm.output_processor
        for engine_id in list(self._prefilling):
            for internal_id in processor.external_req_ids.get(engine_id, ())[:1]:
                if (state := processor.request_states.get(internal_id)) and not state.is_prefilling:
                    self._report_first_token(engine_id, state.prompt_len, state.num_cached_tokens)

    def _report_first_token(self, engine_id: str, prompt_tokens: int, cached_tokens: int) -> None:
        if work := self._prefilling.pop(engine_id, None):
            work.fetched = self._cache.fetched(engine_id, cached_tokens)
            work.on_first_token(prompt_tokens, cached_tokens)

    async def _submit(
        self,
        run: Any,
        work: Work,
        holding_id: int,
        request_id: str,
        options: Any,
        prompt: Any,
        params: Any,
        done: int,
        follow: Callable[[Any], None] | None,
    ) -> Outputs:
        """`done` counts an earlier replica's output. `follow` gets vLLM's state for each sequence."""
        lora = options.get("lora_request")
        if work.check_only:
            tasks = await self._llm.get_supported_tasks()
            self._llm.input_processor.process_inputs(request_id, prompt, params, tasks, lora_request=lora)
            await work.stop_if_check()
        engine_id = f"{request_id}.{next(self._attempts)}"  # or aborting one attempt would abort its retry
        work.on_submit()  # the engine takes the request on the first iteration, not on the call
        self._prefilling[engine_id], started = work, False
        adapter_version = self.adapter_versions.get(lora.lora_int_id, 0) if lora else 0
        self._cache.expect(engine_id, work, holding_id, adapter_version)
        if follow:
            self._followers[engine_id] = follow
        try:
            async with aclosing(run(prompt, params, engine_id, **options)) as outputs:
                async for output in outputs:
                    if not started:
                        started = True
                        prompt_tokens = len(output.prompt_token_ids or ()) + done
                        self._report_first_token(engine_id, prompt_tokens, output.num_cached_tokens or 0)
                        if done and params.output_kind != RequestOutputKind.DELTA:
                            work.output_tokens -= done
                    if isinstance(output.outputs, list):
                        for completion in output.outputs:
                            work.output_tokens += len(completion.token_ids)
                        if output.finished and engine_id not in self._aborted:
                            self._check_not_aborted(output.outputs)
                    output.request_id = request_id
                    yield output
        except Exception as error:
            if isinstance(cause := error.__cause__, UnicodeEncodeError | OverflowError):
                raise VLLMValidationError(f"a value cannot be sent to the engine: {cause}") from error
            raise
        finally:
            self._prefilling.pop(engine_id, None)
            self._followers.pop(engine_id, None)
            self._aborted.discard(engine_id)
            self._cache.forget(engine_id)
            # vLLM counts a request for ever if it fails, or is cancelled, on the way to the engine core.
            if not started and not self._llm.errored:
                await self._llm.abort(engine_id)

    def _check_not_aborted(self, completions: list[Any]) -> None:
        """vLLM's app would pass a cut answer off as a whole one."""
        if any(completion.finish_reason == "abort" for completion in completions):
            self._core_aborts = True
            raise MeshError(REPLICA_LOST, "the engine is shutting down")
