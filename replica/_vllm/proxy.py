"""Stands between vLLM's serving code and its engine, to see the moment that a request reaches the engine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from vllm.exceptions import VLLMValidationError

from dpmesh.replica._engine import Work

Outputs = AsyncGenerator[Any, None]
current_work: ContextVar[Work] = ContextVar("current_work")


class EngineProxy:
    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm, name)

    def generate(self, prompt: Any, sampling_params: Any, request_id: str, **options: Any) -> Outputs:
        outputs = self._llm.generate(prompt, sampling_params, request_id, **options)
        return self._submit(current_work.get(), request_id, outputs)

    def encode(self, prompt: Any, pooling_params: Any, request_id: str, **options: Any) -> Outputs:
        outputs = self._llm.encode(prompt, pooling_params, request_id, **options)
        return self._submit(current_work.get(), request_id, outputs)

    async def _submit(self, work: Work, request_id: str, outputs: Outputs) -> Outputs:
        work.on_submit()  # the engine takes the request on the first iteration, not on the call
        started = False
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not started:
                        started = True
                        work.on_first_token(len(output.prompt_token_ids or ()), output.num_cached_tokens or 0)
                    yield output
        except Exception as error:
            if isinstance(error.__cause__, UnicodeEncodeError | OverflowError):
                raise VLLMValidationError(
                    f"a value cannot be sent to the engine: {error.__cause__}"
                ) from error
            raise
        finally:
            # vLLM counts a request for ever if it fails, or is cancelled, on the way to the engine core.
            if not started and not self._llm.errored:
                await self._llm.abort(request_id)
