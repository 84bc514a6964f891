"""Stands between vLLM's serving code and its engine, to see each request arrive and to journal its tokens."""

from contextlib import aclosing
from contextvars import ContextVar
from itertools import count
from typing import Any

from vllm.exceptions import VLLMValidationError

from dpmesh._errors import MeshError
from dpmesh.replica._engines.engine import Work
from dpmesh.replica._engines.vllm.continuation import Outputs, can_continue, continued
from dpmesh.v1.error_pb2 import REPLICA_LOST

current_work: ContextVar[Work] = ContextVar("current_work")


class EngineProxy:
    """What vLLM's app takes for its engine. All but `generate` and `encode` passes straight through."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._attempts = count()
        self._prefilling: dict[str, Work] = {}
        self._core_aborts = False
        self.adapter_versions: dict[int, int] = {}  # by vLLM's id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    @property
    def is_dying(self) -> bool:
        """A signal makes the engine core abort its requests, and only later exit."""
        return self._core_aborts or bool(self._llm.errored)

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        work = current_work.get()
        journal = work.journal
        if lora := options.get("lora_request"):
            journal.bind_adapter(self.adapter_versions.get(lora.lora_int_id, 0))
        records = journal.begin(faithful=can_continue(prompt, sampling_params))

        def submit(prompt: Any, params: Any, records: bool = False) -> Outputs:
            return self._submit(self._llm.generate, work, records, prompt, params, request_id, options)

        if journal.earlier.token_ids:
            tokenizer = self._llm.renderer.tokenizer
            return continued(submit, tokenizer, prompt, sampling_params, request_id, journal)
        return submit(prompt, sampling_params, records)

    def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> Outputs:
        work = current_work.get()
        return self._submit(self._llm.encode, work, False, prompt, pooling_params, request_id, options)

    def report_first_tokens(self) -> None:
        """Call it after each step. An unstreamed request yields nothing until its end."""
        processor = self._llm.output_processor
        for engine_id in list(self._prefilling):
            for internal_id in processor.external_req_ids.get(engine_id, ())[:1]:
                if (state := processor.request_states.get(internal_id)) and not state.is_prefilling:
                    self._prefilling.pop(engine_id).on_first_token(state.prompt_len, state.num_cached_tokens)

    async def _submit(
        self, run: Any, work: Work, records: bool, prompt: Any, params: Any, request_id: str, options: Any
    ) -> Outputs:
        if work.check_only:
            tasks = await self._llm.get_supported_tasks()
            lora = options.get("lora_request")
            self._llm.input_processor.process_inputs(request_id, prompt, params, tasks, lora_request=lora)
            await work.stop_if_check()
        engine_id = f"{request_id}.{next(self._attempts)}"  # or aborting one attempt would abort its retry
        work.on_submit()  # the engine takes the request on the first iteration, not on the call
        self._prefilling[engine_id], started = work, False
        try:
            async with aclosing(run(prompt, params, engine_id, **options)) as outputs:
                async for output in outputs:
                    if isinstance(output.outputs, list):
                        for completion in output.outputs:
                            work.output_tokens += len(completion.token_ids)
                        if output.finished:
                            self._check_not_aborted(output.outputs)
                    if not started:
                        started, cached_tokens = True, output.num_cached_tokens or 0
                        if self._prefilling.pop(engine_id, None):
                            work.on_first_token(len(output.prompt_token_ids or ()), cached_tokens)
                        if records:
                            work.journal.note(cached_tokens=cached_tokens)
                    if records:
                        work.journal.record(output.outputs[0].token_ids, finished=output.finished)
                    output.request_id = request_id
                    yield output
        except Exception as error:
            if isinstance(cause := error.__cause__, UnicodeEncodeError | OverflowError):
                raise VLLMValidationError(f"a value cannot be sent to the engine: {cause}") from error
            raise
        finally:
            self._prefilling.pop(engine_id, None)
            # vLLM counts a request for ever if it fails, or is cancelled, on the way to the engine core.
            if not started and not self._llm.errored:
                await self._llm.abort(engine_id)

    def _check_not_aborted(self, completions: list[Any]) -> None:
        """vLLM's app would pass a cut answer off as a whole one."""
        if any(completion.finish_reason == "abort" for completion in completions):
            self._core_aborts = True
            raise MeshError(REPLICA_LOST, "the engine is shutting down")
