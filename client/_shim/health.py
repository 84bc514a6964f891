"""Answers the routes that load balancers and orchestrators poll."""

from aiohttp import web

from dpmesh._errors import MeshError
from dpmesh.client._control import Control
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.counters import OPEN_REQUESTS
from dpmesh.client._shim.models import known_models
from dpmesh.v1 import error_pb2 as reasons


class HealthRoutes:
    """The handlers of /health, /ping and /load."""

    def __init__(self, control: Control, admission: ShimAdmission) -> None:
        self._control = control
        self._admission = admission

    def routes(self) -> list[web.RouteDef]:
        pings = [web.get("/ping", self._ping), web.post("/ping", self._ping)]
        return [web.get("/health", self._health), *pings, web.get("/load", self._load)]

    async def _health(self, request: web.Request) -> web.Response:
        self._admission.check_open()
        models = await known_models(self._control, self._admission.router.directory)
        # A model that scales to zero is woken by a request, which a load balancer must therefore send.
        if not any(m.ready_replicas or m.min_replicas == 0 < m.max_replicas for m in models):
            raise MeshError(reasons.NO_REPLICA, "no replica is ready")
        return web.json_response({"status": "ok"})

    async def _ping(self, request: web.Request) -> web.Response:
        """SageMaker's name for /health. It expects no body."""
        await self._health(request)
        return web.Response()

    async def _load(self, request: web.Request) -> web.Response:
        return web.json_response({"server_load": self._admission.counters.total(OPEN_REQUESTS)})
