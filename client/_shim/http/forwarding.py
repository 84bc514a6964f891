"""Carries a request to vLLM's app on a replica. Bodies pass through as bytes, both ways."""

import asyncio
import re
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from dpmesh import _bodies, _headers, _requests, _telemetry
from dpmesh._errors import MeshError
from dpmesh._routes import RESPONSES, HttpRoute, RouteKind
from dpmesh.client._calls.call import Call
from dpmesh.client._calls.demand import demand_of_http, order_of
from dpmesh.client._calls.direct import HttpAnswer
from dpmesh.client._control import Control
from dpmesh.client._orders.engines import Engines
from dpmesh.client._orders.training import Training
from dpmesh.client._shim.admission import AdmittedRequest, ShimAdmission
from dpmesh.client._shim.http.body import form_fields, read_body
from dpmesh.client._shim.http.chunks import Chunks
from dpmesh.client._shim.http.errors import error_response
from dpmesh.client._shim.http.relay import Relay, header_text
from dpmesh.client._shim.http.stored import StoredResponses
from dpmesh.client._shim.http.waiting import RequestWatch, Watched
from dpmesh.v1.operations_pb2 import ApiKey, Route
from dpmesh.v1.replica_pb2 import HttpRequest, Start

KEY = web.RequestKey[ApiKey | None]("key")
_CALLERS_ID = re.compile(r"[\x21-\x7e]{1,128}")
_CREDENTIALS = (b"authorization", b"x-api-key")
_REPLICA = "x-dpmesh-replica"


class Forwarding:
    """The handler of every route that a replica answers."""

    def __init__(self, control: Control, admission: ShimAdmission, root_path: str) -> None:
        self._control = control
        self._admission = admission
        self._router = admission.router
        self._root_path = root_path
        self._chunks = Chunks()
        self._stored = StoredResponses(self._router)
        self.watch = RequestWatch(self._router)

    async def forward(self, route: HttpRoute, request: web.Request) -> web.StreamResponse:
        request_id = _requests.new_request_id()
        callers_id = request.headers.get("x-request-id", "")
        callers_id = callers_id if _CALLERS_ID.fullmatch(callers_id) else ""
        headers = CIMultiDict({"x-request-id": callers_id or request_id})
        if self._admission.leaving:
            headers["connection"] = "close"
        try:
            with self._admission.admit(
                route.path, request.headers, request[KEY], method=request.method
            ) as admitted:
                limit_bytes = self._admission.max_request_bytes
                body = b"" if request.method == "GET" else await read_body(request, admitted, limit_bytes)
                fields = _bodies.parse(body) if route.has_json else await self._fields(route, request, body)
                model, demand = demand_of_http(route, fields, self._router.first_name)
                admitted.order = order_of(fields, request.headers.get("x-vllm-priority"))
                start = Start(
                    request_id=request_id,
                    demand=demand,
                    trace_context=_telemetry.trace_context(admitted.observed.span),
                    http=self._http_request(route, request, body),
                )
                relay = Relay(
                    request, route.path, headers, streams=route.generates and fields.get("stream") is True
                )
                stored_id = (
                    fields.get("previous_response_id") if route.path.startswith(RESPONSES.path) else None
                )
                del body, fields
                if route.kind in (RouteKind.ADMIN, RouteKind.PAUSING):
                    return await relay.whole(*await self._order(route, request, start.http, headers))
                only = await self._stored.holder(stored_id, start.http) if stored_id else None
                return await self._answer(route, admitted, model, start, relay, callers_id, only)
        except MeshError as error:
            if route.is_public:  # without a key, a caller may not learn the names of models or replicas
                error = MeshError(error.reason, "no replica can answer")
            response = error_response(error, route.path)
            response.headers["x-request-id"] = headers["x-request-id"]
            return response
        except ConnectionError:
            return web.Response(status=499)  # the caller has gone, so nobody sees it

    async def _fields(self, route: HttpRoute, request: web.Request, body: bytes) -> dict[str, Any]:
        """What a JSON body would have said, for a route that has none."""
        if route.is_form:
            return await form_fields(request, body)
        first = min((replica.models[0] for replica in self._router.directory.routes()), default="")
        stored_id = request.match_info.get("response_id")
        return {"model": request.query.get("model", first), "previous_response_id": stored_id}

    def _http_request(self, route: HttpRoute, request: web.Request, body: bytes) -> HttpRequest:
        sent: _headers.Headers = request.raw_headers
        if request[KEY] is None and (gate := self._admission.gate).credentials.token:
            sent = [
                (n, value) for n, value in sent if not (n.lower() in _CREDENTIALS and gate.holds_token(value))
            ]
        return HttpRequest(
            path=route.path.format_map(request.match_info) if request.match_info else route.path,
            method=request.method,
            query=request.rel_url.raw_query_string.encode(errors="surrogateescape"),
            content_type=header_text(request.headers.get("content-type", "")),
            headers=_headers.of_request(sent),
            body=body,
            client=request.remote or "",
            https=request.secure,
            root_path=self._root_path,
        )

    async def _answer(
        self,
        route: HttpRoute,
        admitted: AdmittedRequest,
        model: str,
        start: Start,
        relay: Relay,
        callers_id: str,
        only: Route | None,
    ) -> web.StreamResponse:
        can_check = route.kind is RouteKind.ENGINE and route.has_json
        watched = Watched(relay, model, start if can_check else None, asyncio.current_task())
        self.watch.open.add(watched)
        try:
            async with admitted.call(model, start, callers_id, only) as call:
                if route is not RESPONSES or not isinstance(call, Call):
                    return await relay.answer(call, self._chunks)
                self._stored.saw(first_part := call.first_part, call.lease)
                try:
                    return await relay.answer(call, self._chunks)
                finally:
                    self._stored.saw(first_part, call.lease)
        except asyncio.CancelledError:
            if not (watched.refusal and watched.handler) or watched.handler.uncancel():
                raise
            admitted.observed.answered(watched.refusal.status)
            return await relay.whole(*watched.refusal)
        except MeshError as error:
            if not relay.has_begun:
                raise
            admitted.observed.failed(error)
            return await relay.fail(error)
        finally:
            self.watch.open.remove(watched)
            await relay.dismiss_helpers()

    async def _order(
        self, route: HttpRoute, request: web.Request, http: HttpRequest, headers: CIMultiDict[str]
    ) -> HttpAnswer:
        engines = Engines(
            self._control, self._router, request.query.get("model", ""), request.headers.get(_REPLICA, "")
        )
        if route.is_for_trainers:
            return await Training(engines).answer(http)
        replica_id, answer = await engines.answer(http)
        headers[_REPLICA] = header_text(replica_id)
        return answer
