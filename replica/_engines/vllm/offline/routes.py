"""Adds the routes of `dpmesh.LLM` to vLLM's app, whose middleware and error handlers they share."""

import json
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from vllm import envs
from vllm.exceptions import VLLMClientError, VLLMError, VLLMNotFoundError
from vllm.lora.request import LoRARequest
from vllm.tracing import extract_trace_headers
from vllm.v1.engine.exceptions import EngineGenerateError

from dpmesh import _routes
from dpmesh._bodies import to_json
from dpmesh._errors import MeshError, one_line
from dpmesh._tasks import first_of
from dpmesh.replica._engines.vllm.adapters import Library
from dpmesh.replica._engines.vllm.offline import bodies, guard, methods, replies
from dpmesh.replica._engines.vllm.offline.bodies import Json, OfflineBody
from dpmesh.replica._engines.vllm.offline.hosting import BlockingEngine, LlmHost

Answer = Callable[[OfflineBody, Request], Awaitable[Json]]
Method = Callable[[LlmHost, BlockingEngine, OfflineBody, Any], Awaitable[Json]]
_PRIVATE_VARIABLE = "DPMESH_ADAPTER_PATHS"  # `dpmesh.LLM` sets it for its own mesh, which only it can call


def add_routes(app: Any, library: Library) -> None:
    """Call it once the app has its state."""
    routes = _OfflineRoutes(app.state, library.served)
    answers: dict[_routes.HttpRoute, Answer] = {
        _routes.OFFLINE_MODEL: routes.describe,
        _routes.OFFLINE_GENERATE: partial(routes.run, methods.generate),
        _routes.OFFLINE_BEAM_SEARCH: partial(routes.run, methods.beam_search),
        _routes.OFFLINE_POOL: partial(routes.run, methods.pool),
    }
    for route, answer in answers.items():
        app.router.add_route(route.path, partial(_respond, answer), ["POST"], route.path, False)


async def _respond(answer: Answer, request: Request) -> Response:
    async def answered(body: OfflineBody) -> Response:
        return Response(to_json(await answer(body, request)), media_type="application/json")

    async def disconnected() -> Response:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        return Response()

    try:
        body = OfflineBody.model_validate(json.loads(await request.body()))
        return await first_of(answered(body), disconnected())
    except ValidationError as error:
        raise bodies.one_line(error) from None
    except EngineGenerateError as error:
        if isinstance(error.__cause__, ValueError | TypeError):  # some of vLLM's own checks raise these
            raise ValueError(one_line(str(error.__cause__))) from None
        raise
    except (MeshError, VLLMError):
        raise
    except Exception as error:  # not the engine's; `vllm.LLM` meets a malformed prompt with any exception
        kind = "" if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: "
        raise VLLMClientError(one_line(f"{kind}{error}")) from None


class _OfflineRoutes:
    """The handlers of one app."""

    def __init__(self, state: Any, served: Any) -> None:
        self._state, self._served = state, served
        self._is_private = bool(os.environ.get(_PRIVATE_VARIABLE))
        self._host: LlmHost | None = None

    async def _hosting(self) -> LlmHost:
        tasks = await self._state.engine_client.get_supported_tasks()
        self._host = self._host or LlmHost(self._state, tasks)
        return self._host

    async def describe(self, body: OfflineBody, request: Request) -> Json:
        host = await self._hosting()
        config = replies.described(host.llm.model_config, is_private=self._is_private)
        return {"model_config": config, "supported_tasks": host.tasks, "defaults": host.model_defaults}

    async def run(self, method: Method, body: OfflineBody, request: Request) -> Json:
        if not self._is_private:
            guard.restrict(body, self._state, is_beam_search=method is methods.beam_search)
        host, lora, headers = await self._hosting(), await self._adapter(body.model), request.headers
        tracing = extract_trace_headers(headers) if self._state.args.otlp_traces_endpoint else None
        async with BlockingEngine(host, f"offline-{headers['x-request-id']}", tracing) as engine:
            return await method(host, engine, body, lora)

    async def _adapter(self, name: str | None) -> Any:
        served = self._served
        if not name or served.is_base_model(name):
            return None
        if lora := served.lora_requests.get(name):
            return lora
        if not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            hint = "LLM needs enable_lora=True" if self._is_private else "see `dpctl lora list`"
            raise VLLMNotFoundError(f"the adapter {name[:200]!r} does not exist: {hint}")
        if not isinstance(found := await served.resolve_lora(name), LoRARequest):
            raise VLLMNotFoundError(found.error.message)
        return found
