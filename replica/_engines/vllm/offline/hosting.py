"""Runs the methods of vLLM's own `LLM` class on the replica's engine, so that they give what it gives.

Those methods block, so the ones that wait for the engine run in threads. Whatever touches the engine, the
tokenizer's settings or the cache of media goes back to the event loop, where the OpenAI routes use them too.
"""

import asyncio
import contextvars
import copy
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

from vllm import LLM, PoolingParams
from vllm.exceptions import GenerationError

from dpmesh._tasks import cancel_and_wait

MAX_THREADS = 256  # each request to pool or to search holds one, and the others wait their turn
T = TypeVar("T")
_Work = Callable[[], Awaitable[Any]]


class _UnrenderedError(Exception):
    """Stops a method of `vllm.LLM` where it would wait for the renderer, and holds that work."""


class LlmHost:
    """Lends each request a `vllm.LLM` that has no engine of its own."""

    def __init__(self, state: Any, tasks: tuple[str, ...]) -> None:
        """`state` is that of vLLM's app, and `tasks` are those that its model supports."""
        self.state, self.tasks, client = state, tasks, state.engine_client
        self.threads = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="offline")
        self.model_defaults = client.model_config.get_diff_sampling_param()
        self.llm = llm = LLM.__new__(LLM)  # its __init__ would load the model again
        llm.llm_engine, llm.renderer, llm.input_processor = client, client.renderer, client.input_processor
        llm.model_config, llm.runner_type = client.model_config, client.model_config.runner_type
        llm.supported_tasks, llm.chat_template = tasks, state.online_renderer.chat_template
        super(LLM, llm).__init__()  # which sets up pooling


class BlockingEngine:
    """What one request's `vllm.LLM` takes for its LLMEngine. Leaving `async with` aborts all that it runs."""

    def __init__(self, host: LlmHost, request_id: str, trace_headers: Mapping[str, str] | None) -> None:
        self._host, self._client = host, host.state.engine_client
        self._request_id, self._trace_headers = request_id, trace_headers
        self._loop = asyncio.get_running_loop()
        self._added: list[_Work] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._is_closed = True
        await cancel_and_wait(*self._tasks)

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `vllm.LLM` in a thread."""
        run = partial(contextvars.copy_context().run, self._method(method, self._wait), *args, **kwargs)
        return await self._loop.run_in_executor(self._host.threads, run)

    async def enqueue(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Calls a method that waits only to render one prompt: up to there, and again with the result.

        That needs no thread, and hundreds of them would cost more than all else that a request does.
        """

        def stop(work: _Work) -> Any:
            raise _UnrenderedError(work)

        try:
            self._method(method, stop)(*args, **kwargs)
        except _UnrenderedError as stopped:
            rendered = await stopped.args[0]()
            self._method(method, lambda work: rendered)(*args, **kwargs)

    def _method(self, name: str, wait: Callable[[_Work], Any]) -> Any:
        llm = copy.copy(self._host.llm)
        llm.llm_engine, llm.request_counter = self, count()
        llm.renderer = _BlockingRenderer(self._client.renderer, wait)
        return getattr(llm, name)

    async def outputs(self) -> list[Any]:
        """Runs the requests that have been added, each to its end."""
        added, self._added = self._added, []
        tasks = [self._loop.create_task(self._owned(each)) for each in added]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await cancel_and_wait(*tasks)

    # LLMEngine's own methods follow, which `vllm.LLM` calls.

    def add_request(self, request_id: str, prompt: Any, params: Any, **options: Any) -> str:
        self._added.append(partial(self._run, request_id, prompt, params, **options))
        return request_id

    def has_unfinished_requests(self) -> bool:
        return bool(self._added)

    def abort_request(self, request_ids: list[str], internal: bool = False) -> None:
        self._added.clear()

    def step(self) -> list[Any]:
        return self._wait(self.outputs)

    def _wait(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._is_closed:
            raise CancelledError
        return asyncio.run_coroutine_threadsafe(self._owned(work), self._loop).result()

    async def _owned(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._is_closed or not (task := asyncio.current_task()):
            raise asyncio.CancelledError
        self._tasks.add(task)
        try:
            return await work()
        finally:
            self._tasks.remove(task)

    async def _run(self, own_id: str, prompt: Any, params: Any, lora_request: Any, priority: int) -> Any:
        if lora_request:  # a modality's default adapter has another id in the app than `vllm.LLM` gives it
            served = self._host.state.openai_serving_models.lora_requests
            lora_request = served.get(lora_request.lora_name, lora_request)
        run = self._client.encode if isinstance(params, PoolingParams) else self._client.generate
        options = {"lora_request": lora_request, "priority": priority, "trace_headers": self._trace_headers}
        async with aclosing(run(prompt, params, f"{self._request_id}-{own_id}", **options)) as outputs:
            *_, output = [each async for each in outputs]
        if isinstance(output.outputs, list) and any(each.finish_reason == "error" for each in output.outputs):
            raise GenerationError("the engine failed on this prompt")
        output.request_id = own_id
        return output


class _BlockingRenderer:
    """vLLM's renderer, whose blocking methods wait for their asynchronous twins."""

    def __init__(self, renderer: Any, wait: Callable[[_Work], Any]) -> None:
        self._renderer, self._wait = renderer, wait

    def __getattr__(self, name: str) -> Any:
        return getattr(self._renderer, name)

    def render_cmpl(self, *args: Any, **kwargs: Any) -> Any:
        return self._wait(partial(self._renderer.render_cmpl_async, *args, **kwargs))

    def render_chat(self, *args: Any, **kwargs: Any) -> Any:
        return self._wait(partial(self._renderer.render_chat_async, *args, **kwargs))
