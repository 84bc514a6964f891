"""Puts the shim's routes together, behind the check of the caller's key."""

import os
from functools import partial
from typing import Any

from aiohttp import web

from dpmesh._config.shim import ShimSettings
from dpmesh._errors import MeshError
from dpmesh._net.gate import Role
from dpmesh._routes import DEV_MODE_VARIABLE, METRICS, ROUTES, HttpRoute, RouteKind, route_of
from dpmesh.client._control import Control
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.health import HealthRoutes
from dpmesh.client._shim.http.cors import Cors, is_preflight
from dpmesh.client._shim.http.errors import error_response, status_response
from dpmesh.client._shim.http.forwarding import KEY, Forwarding
from dpmesh.client._shim.models import ModelRoutes
from dpmesh.client._shim.monitoring.routes import PAGE_ROUTES, Monitoring

_METRICS_PATHS = (METRICS.path, "/load", "/replicas/targets", "/replicas/{id}/metrics")


class Routes:
    """All of the shim's HTTP routes. Each is served with and without --root-path, as in vLLM."""

    def __init__(self, control: Control, admission: ShimAdmission, settings: ShimSettings) -> None:
        self._admission = admission
        self._root_path = (settings.root_path or "").rstrip("/")
        self._cors = Cors(settings)
        self.forwarding = Forwarding(control, admission, self._root_path)
        self.app = web.Application()
        if self._cors.is_on:
            self.app.on_response_prepare.append(self._cors.mark)

        serves_trainers = os.environ.get(DEV_MODE_VARIABLE, "0") not in ("", "0")
        defined = [
            *HealthRoutes(control, admission).routes(),
            *ModelRoutes(control, admission.router.directory).routes(),
            *Monitoring(control, admission).routes(),
        ]
        for route in (route for route in ROUTES.values() if route.kind is not RouteKind.SHIM):
            is_off = route.kind is RouteKind.CLOSED or (route.is_for_trainers and not serves_trainers)
            handler = _refuse if is_off else self.forwarding.forward
            # Without HEAD, which aiohttp would add to each GET and vLLM does not take.
            options = {"allow_head": False} if route.methods == ("GET",) else {}
            defined += [
                web.route(way, route.path, partial(handler, route), **options) for way in route.methods
            ]
        public = {*PAGE_ROUTES, *(_METRICS_PATHS if settings.public_metrics else ())}
        for prefix in {"", self._root_path}:
            for each in defined:  # with no aiohttp middleware, which would cost 2% of a request
                guarded = partial(
                    self._guard, Role.ANYONE if each.path in public else _role(each.path), each.handler
                )
                self.app.router.add_routes(
                    [web.route(each.method, prefix + each.path, guarded, **each.kwargs)]
                )
        self._known = list(self.app.router.resources())
        self.app.router.add_route("*", "/{other:(?s:.*)}", partial(self._guard, Role.CALLER, self._unknown))

    async def _guard(self, role: Role, handler: Any, request: web.Request) -> web.StreamResponse:
        try:
            if is_preflight(request):  # a browser sends no key with it
                return await self._cors.preflight(request)
            request[KEY] = self._admission.gate.admit(request.headers, role)
            response: web.StreamResponse = await handler(request)
        except MeshError as error:
            response = error_response(error, self._path(request))
        except web.HTTPClientError as error:
            response = self._status_response(request, error.status, error.reason)
        if self._admission.leaving:
            response.force_close()
        return response

    async def _unknown(self, request: web.Request) -> web.Response:
        if request.path.endswith("/") and route_of(self._path(request).rstrip("/")):
            url = request.rel_url.with_path(request.path.rstrip("/"), keep_query=True)
            return web.Response(status=307, headers={"location": str(url)})
        allowed = {method for resource in self._known for method in (await resource.resolve(request))[1]}
        if not allowed:
            return self._status_response(request, 404, "Not Found")
        response = self._status_response(request, 405, "Method Not Allowed")
        response.headers["allow"] = ", ".join(sorted(allowed))
        return response

    def _path(self, request: web.Request) -> str:
        is_under = request.path.startswith(f"{self._root_path}/")
        return request.path.removeprefix(self._root_path) if is_under else request.path

    def _status_response(self, request: web.Request, status: int, reason: str) -> web.Response:
        return status_response(status, f"{reason}: {request.method} {request.path}", self._path(request))


def _role(path: str) -> Role:
    route = ROUTES.get(path)
    if route and route.kind in (RouteKind.ADMIN, RouteKind.PAUSING, RouteKind.CLOSED):
        return Role.ADMIN
    return Role.ANYONE if route and route.is_public else Role.CALLER


async def _refuse(route: HttpRoute, request: web.Request) -> web.Response:
    reason = route.reason or f"start the shim and the replicas with {DEV_MODE_VARIABLE}=1"
    return status_response(404, f"dpmesh does not serve {route.path}: {reason}", route.path)
