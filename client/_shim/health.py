"""Answers the routes that load balancers and orchestrators poll."""

from aiohttp import web

from dpmesh._errors import MeshError
from dpmesh.client._control import Control
from dpmesh.client._health import judge
from dpmesh.client._overview import health_row
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.counters import OPEN_REQUESTS
from dpmesh.client._shim.monitoring.lookout import Lookout
from dpmesh.v1 import error_pb2 as reasons

SCHEDULER_LIMIT_S = 0.25  # a replica's own answer decides, so the scheduler's is not worth a wait


class HealthRoutes:
    """The handlers of /health, /ping and /load."""

    def __init__(self, control: Control, admission: ShimAdmission) -> None:
        self._lookout = Lookout(control, admission)
        self._admission = admission

    def routes(self) -> list[web.RouteDef]:
        pings = [web.get("/ping", self._ping), web.post("/ping", self._ping)]
        return [web.get("/health", self._health), *pings, web.get("/load", self._load)]

    async def _health(self, request: web.Request) -> web.Response:
        """It needs no key, so it names no model and no replica."""
        self._admission.check_open()
        verdict = judge(await self._lookout.look(SCHEDULER_LIMIT_S))
        if not verdict.serves:
            row = health_row(verdict)
            message = f"no replica is ready ({row['health']}: {', '.join(row['reasons'])})"
            raise MeshError(reasons.NO_REPLICA, message)
        return web.json_response({"status": "ok", **health_row(verdict)})

    async def _ping(self, request: web.Request) -> web.Response:
        """SageMaker's name for /health. It expects no body."""
        await self._health(request)
        return web.Response()

    async def _load(self, request: web.Request) -> web.Response:
        return web.json_response({"server_load": self._admission.counters.total(OPEN_REQUESTS)})
