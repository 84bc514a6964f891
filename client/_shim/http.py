"""Serves the shim's HTTP routes. Inference bodies and replies pass through as bytes."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web

from dpmesh import _errors, _requests, _telemetry
from dpmesh._errors import MeshError, invalid
from dpmesh._net.gate import Role
from dpmesh.client._calls.call import Call
from dpmesh.client._calls.starts import http_start, too_large
from dpmesh.client._control import Control
from dpmesh.client._shim.admission import AdmittedRequest, ShimAdmission
from dpmesh.client._shim.chunks import UNSENT_LIMIT_BYTES, Chunks
from dpmesh.client._shim.monitoring.routes import PAGE_ROUTE, Monitoring
from dpmesh.client._shim.observer import Observed
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.fleet_pb2 import ModelStatus
from dpmesh.v1.operations_pb2 import ApiKey

HEALTH_ROUTE = "/health"  # the only one that needs no key
BODY_GRACE_S = 30.0  # a body gets this long, and more for each byte that arrives
SLOWEST_BODY_BYTES_PER_S = 16 << 10
_CALLERS_ID = re.compile(r"[\x21-\x7e]{1,128}")
_NOT_HEADER_TEXT = re.compile(r"[^\x20-\x7e]")
_KEY = web.RequestKey[ApiKey | None]("key")
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _EventStream(web.StreamResponse):
    """A streamed response that holds its headers back, to save a write."""

    _send_headers_immediately = False  # but with the first part, which is already here


class Routes:
    """The handlers of the inference, model and health routes, behind the check of the caller's key."""

    def __init__(self, client: Control, admission: ShimAdmission) -> None:
        self._client = client
        self._admission = admission
        self._chunks = Chunks()
        self._started_at = int(time.time())

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        for path in _requests.ENGINE_ROUTES + _requests.TOKENIZER_ROUTES:
            app.router.add_post(path, self._infer)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_get(HEALTH_ROUTE, self._health)
        app.router.add_routes(Monitoring(self._client, self._admission).routes())
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            role = Role.ANYONE if request.path in (HEALTH_ROUTE, PAGE_ROUTE) else Role.CALLER
            request[_KEY] = self._admission.gate.admit(request.headers, role)
            return await handler(request)
        except MeshError as error:
            return _error_response(error)
        except web.HTTPClientError as error:
            message = _errors.one_line(f"{error.reason}: {request.method} {request.path}")
            return web.json_response(_openai_error(message, error.status, None), status=error.status)

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        request_id = _requests.new_request_id()
        callers_id = request.headers.get("x-request-id", "")
        callers_id = callers_id if _CALLERS_ID.fullmatch(callers_id) else ""
        headers = {"x-request-id": callers_id or request_id}
        try:
            with self._admission.admit(request.path, request.headers, request[_KEY]) as admitted:
                body = await _read(request, admitted, self._admission.max_request_bytes)
                content_type = _header_text(request.headers.get("content-type", ""))
                trace_context = _telemetry.trace_context(admitted.observed.span)
                model, start = http_start(request.path, body, trace_context, content_type, request_id)
                del body
                async with admitted.call(model, start, callers_id) as call:
                    headers["x-dpmesh-replica"] = _header_text(call.replica_id)
                    headers["x-dpmesh-expected-cached-tokens"] = str(call.expected_cached_tokens)
                    return await _relay(request, call, headers, admitted.observed, self._chunks)
        except MeshError as error:
            response = _error_response(error)
            response.headers.update(headers)
            return response
        except ConnectionError:
            return web.Response(status=499)  # the caller has gone, so nobody sees it

    async def _status(self) -> list[ModelStatus]:
        """The scheduler's word, or while it is away or new, the replicas that were last known."""
        directory = self._admission.router.directory
        try:
            if directory.error:
                raise MeshError(directory.error.reason, directory.error.message)
            if (status := await self._client.status()) or directory.is_current:
                return status
        except MeshError:
            if not directory.routes():
                raise
        names = {route.models[0]: route.models[1:] for route in directory.routes()}
        return [ModelStatus(model=name, aliases=names[name], ready_replicas=1) for name in sorted(names)]

    async def _served(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": self._started_at, "owned_by": "dpmesh"}
        return [
            {"id": name, **common, "root": status.model, "max_model_len": status.max_model_len or None}
            for status in await self._status()
            for name in (status.model, *status.aliases)
        ]

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": await self._served()})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        for model in await self._served():
            if model["id"] == name:
                return web.json_response(model)
        raise MeshError(reasons.MODEL_NOT_FOUND, f"model {name!r} does not exist")

    async def _health(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        # A model that scales to zero is woken by a request, which a load balancer must therefore send.
        if not any(m.ready_replicas or m.min_replicas == 0 < m.max_replicas for m in await self._status()):
            raise MeshError(reasons.NO_REPLICA, "no replica is ready")
        return web.json_response({"status": "ok"})


async def _read(request: web.Request, admitted: AdmittedRequest, limit_bytes: int) -> bytes:
    if (request.content_length or 0) > limit_bytes:
        raise too_large(limit_bytes)
    body = bytearray()
    try:
        if request.content.is_eof():  # it came with its headers, as most do, and needs no timer
            whole = request.content.read_nowait()
            admitted.hold(len(whole))
            return whole
        async with asyncio.timeout(BODY_GRACE_S) as limit:
            async for chunk in request.content.iter_any():
                body += chunk
                admitted.hold(len(chunk))
                if not request.content.at_eof():
                    limit.reschedule((limit.when() or 0) + len(chunk) / SLOWEST_BODY_BYTES_PER_S)
    except TimeoutError:
        raise web.HTTPRequestTimeout(reason="The body arrives too slowly") from None
    except web.RequestPayloadError:
        raise invalid("the body does not match its length or encoding") from None
    return bytes(body)


async def _relay(
    request: web.Request, call: Call, headers: dict[str, str], observed: Observed, chunks: Chunks
) -> web.StreamResponse:
    if not call.content_type.startswith("text/event-stream"):
        body = b"".join([part async for part in call])
        whole = web.Response(
            status=call.status, body=body, headers={**headers, "content-type": call.content_type}
        )
        if len(body) > UNSENT_LIMIT_BYTES:  # it must count as open, for drains and limits, until it is read
            await whole.prepare(request)
            await whole.write_eof()
        return whole
    response = _EventStream(
        status=call.status,
        headers={**headers, "content-type": call.content_type, "cache-control": "no-cache"},
    )
    await response.prepare(request)
    chunked = response.headers.get("transfer-encoding") == "chunked"  # not in HTTP/1.0
    sink = chunks.to(request.transport) if chunked and request.transport else None
    try:
        async for part in call:
            await response.write(part)
            call.sink = sink
    except MeshError as error:
        # The status has gone out. OpenAI's and Anthropic's SDKs both raise on this event.
        observed.failed(error)
        await response.write(b"event: error\ndata: %s\n\n" % json.dumps(_error_body(error)).encode())
    return response


def _error_response(error: MeshError) -> web.Response:
    headers = {"retry-after": str(_errors.RETRY_AFTER_S)} if error.retryable else {}
    if error.reason == reasons.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    return web.json_response(_error_body(error), status=_errors.http_status(error), headers=headers)


def _error_body(error: MeshError) -> dict[str, Any]:
    return _openai_error(error.message, _errors.http_status(error), _errors.reason_name(error))


def _openai_error(message: str, status: int, code: str | None) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"  # as vLLM names them
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _header_text(text: str) -> str:
    return _NOT_HEADER_TEXT.sub("?", text)
