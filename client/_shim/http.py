"""The HTTP routes. Inference bodies and replies pass through as bytes."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import prometheus_client
from aiohttp import web

from dpmesh import _errors, _requests, _telemetry
from dpmesh._errors import MeshError
from dpmesh._transport import MAX_REQUEST_BYTES
from dpmesh.client._client import Client
from dpmesh.client._link import Call
from dpmesh.client._router import Router, too_large
from dpmesh.client._shim import body as bodies
from dpmesh.client._shim.observer import Observed, Observer
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.replica_pb2 import HttpRequest, Start

_CALLERS_ID = re.compile(r"[\x21-\x7e]{1,128}")
_NOT_HEADER_TEXT = re.compile(r"[^\x20-\x7e]")


class Routes:
    def __init__(self, client: Client, router: Router, observer: Observer) -> None:
        self._client = client
        self._router = router
        self._observer = observer
        self._started_at = int(time.time())

    def app(self) -> web.Application:
        app = web.Application(middlewares=[_json_errors], client_max_size=MAX_REQUEST_BYTES)
        for path in _requests.ENGINE_ROUTES + _requests.TOKENIZER_ROUTES:
            app.router.add_post(path, self._infer)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/replicas/{id}/metrics", self._replica_metrics)
        return app

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        request_id = _requests.new_request_id()
        callers_id = request.headers.get("x-request-id", "")
        headers = {"x-request-id": callers_id if _CALLERS_ID.fullmatch(callers_id) else request_id}
        try:
            with self._observer.request(request.path, request.headers) as observed:
                body = await _read(request)
                model, demand = bodies.describe(request.path, body)
                content_type = _header_text(request.headers.get("content-type", ""))
                start = Start(
                    request_id=request_id,
                    demand=demand,
                    trace_context=_telemetry.trace_context(observed.span),
                    http=HttpRequest(path=request.path, content_type=content_type, body=body),
                )
                async with self._router.call(model, start) as call:
                    observed.began(model, request_id, call)
                    headers["x-dpmesh-replica"] = _header_text(call.replica_id)
                    return await _relay(request, call, headers, observed)
        except MeshError as error:
            response = _error_response(error)
            response.headers.update(headers)
            return response
        except ConnectionError:
            return web.Response(status=499)  # the caller has gone, so nobody sees it

    async def _served(self) -> list[dict[str, Any]]:
        common = {"object": "model", "created": self._started_at, "owned_by": "dpmesh"}
        return [
            {"id": name, **common, "root": status.model, "max_model_len": status.max_model_len or None}
            for status in await self._client.status()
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
        if not any(model.ready_replicas for model in await self._client.status()):
            raise MeshError(reasons.NO_REPLICA, "no replica is ready")
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        await self._observer.refresh()
        headers = {"content-type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    async def _replica_metrics(self, request: web.Request) -> web.Response:
        wanted = request.match_info["id"]
        for replica in await self._client.replicas():
            if replica.info.id == wanted and replica.info.HasField("capacity"):
                start = Start(http=HttpRequest(path=_requests.METRICS_ROUTE))
                call = await self._router.begin_on(replica.info.address, start)
                body = b"".join([part async for part in call])
                return web.Response(
                    status=call.status, body=body, headers={"content-type": call.content_type}
                )
        raise MeshError(reasons.REPLICA_NOT_FOUND, f"no replica with the id {wanted!r} has a model loaded")


async def _read(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large()
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except web.RequestPayloadError:
        raise MeshError(reasons.INVALID_REQUEST, "the body does not match its length or encoding") from None


async def _relay(
    request: web.Request, call: Call, headers: dict[str, str], observed: Observed
) -> web.StreamResponse:
    if not call.content_type.startswith("text/event-stream"):
        body = b"".join([part async for part in call])
        return web.Response(
            status=call.status, body=body, headers={**headers, "content-type": call.content_type}
        )
    response = web.StreamResponse(
        status=call.status,
        headers={**headers, "content-type": call.content_type, "cache-control": "no-cache"},
    )
    await response.prepare(request)
    try:
        async for part in call:
            await response.write(part)
    except MeshError as error:
        # The status has gone out. OpenAI's and Anthropic's SDKs both raise on this event.
        observed.failed(error)
        await response.write(b"event: error\ndata: %s\n\n" % json.dumps(_error_body(error)).encode())
    return response


@web.middleware
async def _json_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except MeshError as error:
        return _error_response(error)
    except web.HTTPClientError as error:
        message = _errors.one_line(f"{error.reason}: {request.method} {request.path}")
        return web.json_response(_openai_error(message, error.status, None), status=error.status)


def _error_response(error: MeshError) -> web.Response:
    headers = {"retry-after": str(_errors.RETRY_AFTER_S)} if error.retryable else None
    return web.json_response(_error_body(error), status=_errors.http_status(error), headers=headers)


def _error_body(error: MeshError) -> dict[str, Any]:
    return _openai_error(error.message, _errors.http_status(error), _errors.reason_name(error))


def _openai_error(message: str, status: int, code: str | None) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"  # as vLLM names them
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _header_text(text: str) -> str:
    return _NOT_HEADER_TEXT.sub("?", text)
