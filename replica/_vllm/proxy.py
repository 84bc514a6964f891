"""Stands between vLLM's serving code and its engine, to see each request arrive and to journal its tokens."""

from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from vllm.exceptions import VLLMValidationError

from dpmesh.replica._engine import Work
from dpmesh.replica._vllm.continuation import Outputs, can_continue, continued

current_work: ContextVar[Work] = ContextVar("current_work")


class EngineProxy:
    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        work = current_work.get()
        journal = work.journal
        records = journal.begin(faithful=can_continue(prompt, sampling_params))

        def submit(prompt: Any, params: Any, records: bool = False) -> Outputs:
            outputs = self._llm.generate(prompt, params, request_id, **options)
            return self._submit(work, request_id, outputs, records)

        if journal.earlier.token_ids:
            return continued(
                submit, self._llm.renderer.tokenizer, prompt, sampling_params, request_id, journal
            )
        return submit(prompt, sampling_params, records)

    def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> Outputs:
        outputs = self._llm.encode(prompt, pooling_params, request_id, **options)
        return self._submit(current_work.get(), request_id, outputs, records=False)

    async def _submit(self, work: Work, request_id: str, outputs: Outputs, records: bool) -> Outputs:
        work.on_submit()  # the engine takes the request on the first iteration, not on the call
        started = False
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not started:
                        started, cached_tokens = True, output.num_cached_tokens or 0
                        work.on_first_token(len(output.prompt_token_ids or ()), cached_tokens)
                        if records:
                            work.journal.note(cached_tokens=cached_tokens)
                    if records:
                        work.journal.record(output.outputs[0].token_ids, finished=output.finished)
                    yield output
        except Exception as error:
            if isinstance(cause := error.__cause__, UnicodeEncodeError | OverflowError):
                raise VLLMValidationError(f"a value cannot be sent to the engine: {cause}") from error
            raise
        finally:
            # vLLM counts a request for ever if it fails, or is cancelled, on the way to the engine core.
            if not started and not self._llm.errored:
                await self._llm.abort(request_id)
