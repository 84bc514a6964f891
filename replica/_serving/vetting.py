"""Looks over an HTTP request before the engine runs it: whether it is allowed, and can succeed."""

import asyncio
import json

from dpmesh import _bodies, _errors, _headers
from dpmesh._errors import MeshError, invalid
from dpmesh._routes import METRICS, RouteKind, not_served, route_of
from dpmesh._tasks import first_of
from dpmesh.replica._engines.engine import Engine, Work
from dpmesh.replica._serving.reply import Reply
from dpmesh.v1.error_pb2 import FORBIDDEN, INVALID_REQUEST
from dpmesh.v1.replica_pb2 import HttpRequest


def vetted(request: HttpRequest, trusted: bool) -> HttpRequest:
    """The request as the engine may have it. A caller with a key gets the checks that a shim makes."""
    route = route_of(request.path)
    if not route or (
        route.kind in (RouteKind.SHIM, RouteKind.PAUSING, RouteKind.CLOSED) and route is not METRICS
    ):
        raise invalid(not_served(request.path))
    request.method = request.method or route.methods[0]
    if request.method not in route.methods:
        raise invalid(f"{request.path!r} takes {' or '.join(route.methods)}")
    if not trusted:
        if route.kind is RouteKind.ADMIN:
            raise MeshError(FORBIDDEN, f"an API key may only generate; {request.path} needs the mesh token")
        if route.is_form:
            raise MeshError(FORBIDDEN, f"with an API key, {request.path} is served only through a shim")
        if route.has_json:
            _bodies.parse(request.body)
        headers = _headers.of_request([(header.name, header.value) for header in request.headers])
        for name in ("headers", "client", "https", "root_path"):
            request.ClearField(name)
        request.headers.extend(headers)
    return request


class _Refusal:
    """Keeps an HTTP answer, in case it is a refusal."""

    def __init__(self) -> None:
        self.head: tuple[int, str, _headers.Headers] = (0, "", ())
        self.body = b""

    def start(self, status: int, content_type: str, headers: _headers.Headers = ()) -> None:
        self.head = status, content_type, headers

    def write(self, body: bytes, *, last: bool) -> None:
        self.body += body


async def check(engine: Engine, request: HttpRequest, request_id: str, reply: Reply) -> None:
    """Answers with the refusal that the request would get, or with nothing. The engine runs none of it."""
    found, passed = _Refusal(), asyncio.Event()
    try:
        if engine.can_check(request):
            work = Work(request_id, {}, on_submit=passed.set, check_only=True)
            await first_of(engine.http(request, work, found), passed.wait())
    except Exception as error:  # any other failure is for the request itself to meet
        if isinstance(error, MeshError) and error.reason == INVALID_REQUEST:
            found.start(_errors.http_status(error), "application/json")
            found.body = json.dumps(_errors.http_body_of(error, request.path)).encode()
    if found.head[0] not in (400, 422):  # a 404 may be only this replica's, which lacks an adapter
        return reply.end()
    reply.start(*found.head)
    reply.write(found.body, last=True)
