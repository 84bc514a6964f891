"""Puts the shim's routes together, behind the check of the caller's key."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from dpmesh._config.shim import ShimSettings
from dpmesh._errors import MeshError
from dpmesh._net.gate import Role
from dpmesh._routes import METRICS, ROUTES, HttpRoute, RouteKind, route_of
from dpmesh.client._control import Control
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.health import HealthRoutes
from dpmesh.client._shim.http.cors import Cors, is_preflight
from dpmesh.client._shim.http.errors import error_response, status_response
from dpmesh.client._shim.http.forwarding import KEY, Forwarding
from dpmesh.client._shim.models import ModelRoutes
from dpmesh.client._shim.monitoring.routes import PAGE_ROUTES, Monitoring

_METRICS_PATHS = (METRICS.path, "/load", "/replicas/targets", "/replicas/{id}/metrics")
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Routes:
    """All of the shim's HTTP routes. Each is served with and without --root-path, as in vLLM."""

    def __init__(self, control: Control, admission: ShimAdmission, settings: ShimSettings) -> None:
        self._admission = admission
        self._root_path = (settings.root_path or "").rstrip("/")
        self._cors = Cors(settings)
        self._roles: dict[object, Role] = {}  # by aiohttp's resource
        self.forwarding = Forwarding(admission, self._root_path)
        self.app = web.Application(middlewares=[self._guard])
        if self._cors.is_on:
            self.app.on_response_prepare.append(self._cors.mark)

        defined = [
            *HealthRoutes(control, admission).routes(),
            *ModelRoutes(control, admission.router.directory).routes(),
            *Monitoring(control, admission).routes(),
        ]
        for route in (route for route in ROUTES.values() if route.kind is not RouteKind.SHIM):
            handler = _refuse if route.kind is RouteKind.CLOSED else self.forwarding.forward
            # Without HEAD, which aiohttp would add to each GET and vLLM does not take.
            options = {"allow_head": False} if route.methods == ("GET",) else {}
            defined += [
                web.route(way, route.path, partial(handler, route), **options) for way in route.methods
            ]
        public = {*PAGE_ROUTES, *(_METRICS_PATHS if settings.public_metrics else ())}
        for prefix in {"", self._root_path}:
            for each in defined:
                prefixed = web.route(each.method, prefix + each.path, each.handler, **each.kwargs)
                for added in prefixed.register(self.app.router):
                    self._roles[added.resource] = Role.ANYONE if each.path in public else _role(each.path)

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            if is_preflight(request):  # a browser sends no key with it
                return await self._cors.preflight(request)
            role = self._roles.get(request.match_info.route.resource, Role.CALLER)
            request[KEY] = self._admission.gate.admit(request.headers, role)
            response = await handler(request)
            if self._admission.leaving:
                response.force_close()
            return response
        except MeshError as error:
            return error_response(error, request.path.removeprefix(self._root_path))
        except web.HTTPClientError as error:
            return self._unanswered(request, error)

    def _unanswered(self, request: web.Request, error: web.HTTPClientError) -> web.Response:
        path = request.path.removeprefix(self._root_path)
        if error.status == 404 and path.endswith("/") and route_of(path.rstrip("/")):
            url = request.rel_url.with_path(request.path.rstrip("/"), keep_query=True)
            return web.Response(status=307, headers={"location": str(url)})
        response = status_response(error.status, f"{error.reason}: {request.method} {request.path}", path)
        if allowed := error.headers.get("allow"):
            response.headers["allow"] = allowed
        return response


def _role(path: str) -> Role:
    route = ROUTES.get(path)
    if route and route.kind in (RouteKind.ADMIN, RouteKind.CLOSED):
        return Role.ADMIN
    return Role.ANYONE if route and route.is_public else Role.CALLER


async def _refuse(route: HttpRoute, request: web.Request) -> web.Response:
    return status_response(404, f"dpmesh does not serve {route.path}: {route.reason}", route.path)
