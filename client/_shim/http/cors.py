"""Lets pages on other origins call the shim, by the same Starlette middleware as `vllm serve`."""

import json
from typing import Any

from aiohttp import web
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Message, Receive, Scope, Send

from dpmesh._config.shim import ShimSettings


class Cors:
    """Answers preflights, and marks every other reply, the shim's own refusals included."""

    def __init__(self, settings: ShimSettings) -> None:
        origins = json.loads(settings.allowed_origins)
        self.is_on = bool(origins)
        self._middleware = CORSMiddleware(
            _empty_reply,
            allow_origins=origins,
            allow_methods=json.loads(settings.allowed_methods),
            allow_headers=json.loads(settings.allowed_headers),
            allow_credentials=settings.allow_credentials,
        )

    async def preflight(self, request: web.Request) -> web.Response:
        head, body = await self._ask(request)
        return web.Response(status=head["status"], headers=_text(head["headers"]), body=body["body"])

    async def mark(self, request: web.Request, response: web.StreamResponse) -> None:
        if not is_preflight(request):
            (head,) = await self._ask(request)
            for name, value in _text(head["headers"]):
                if name != "vary":
                    response.headers[name] = value
                elif value not in response.headers.getall(name, ()):
                    response.headers.add(name, value)

    async def _ask(self, request: web.Request) -> list[Message]:
        headers = [(name.lower(), value) for name, value in request.raw_headers]
        sent: list[Message] = []

        async def exchange(message: Any = None) -> Any:
            sent.append(message)

        await self._middleware(
            {"type": "http", "method": request.method, "headers": headers}, exchange, exchange
        )
        return sent


def is_preflight(request: web.Request) -> bool:
    headers = request.headers
    return request.method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


async def _empty_reply(scope: Scope, receive: Receive, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": []})


def _text(headers: list[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode("latin-1")) for name, value in headers]
