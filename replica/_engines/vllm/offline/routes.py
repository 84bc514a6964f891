"""Adds the routes of `dpmesh.LLM` to vLLM's app."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dpmesh.replica._engines.vllm.adapters import Library


def add_routes(app: Any, library: Library) -> None:
    """Call it once the app has its state."""

    async def describe(request: Request) -> Response:
        return JSONResponse({"max_model_len": library.llm.model_config.max_model_len})

    app.routes.append(Route("/dpmesh/offline/model", describe, methods=["POST"], include_in_schema=False))
