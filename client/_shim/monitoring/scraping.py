"""Serves the routes that Prometheus reads: the mesh's metrics with the engines', and each engine's alone."""

import asyncio
from contextlib import suppress
from hashlib import blake2b

from aiohttp import web

from dpmesh._errors import MeshError, invalid
from dpmesh._lifecycle import EXITED
from dpmesh.client._control import Control
from dpmesh.client._health import Sight
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.metrics import gauges
from dpmesh.client._shim.metrics.engines import EngineScraper, read_metrics
from dpmesh.client._shim.monitoring.lookout import Lookout
from dpmesh.v1.error_pb2 import REPLICA_NOT_FOUND
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.monitor_pb2 import ScrapeClaim
from dpmesh.v1.monitor_pb2_grpc import MonitorStub
from dpmesh.v1.operations_pb2 import Route

_ONE_ENGINE_LIMIT_S = 10.0
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_GRANTS = 1024


class ScrapeRoutes:
    """The handlers of /metrics and of the routes under /replicas."""

    def __init__(self, control: Control, admission: ShimAdmission, lookout: Lookout) -> None:
        self._control, self._admission, self._lookout = control, admission, lookout
        self._engines = EngineScraper(admission.router)
        self._grants: dict[tuple[int, int], bool] = {}  # the scheduler's last word, for while it is away

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._metrics),
            web.get("/replicas/targets", self._targets),
            web.get("/replicas/{id}/metrics", self._replica_metrics),
        ]

    async def _metrics(self, request: web.Request) -> web.Response:
        if (engines := request.query.get("engines", "once")) not in ("once", "always", "never"):
            raise invalid("engines must be once, always or never")
        observer, looking = self._admission.observer, self._lookout.look(gauges.ANSWER_LIMIT_S, afresh=True)
        sight, with_engines = await asyncio.gather(looking, self._reports_engines(request, engines))
        observer.gauges.show(sight)
        body = await asyncio.to_thread(observer.metrics.text)  # a large fleet's would hold up the streams
        if with_engines:
            models = sight.overview.models if sight.overview and not sight.unheard else ()
            body += await self._engines.text(self._loaded(sight), models)
        return web.Response(body=body, headers={"content-type": _METRICS_TYPE})

    async def _reports_engines(self, request: web.Request, engines: str) -> bool:
        """Shims that a scraper reaches at one address, as workers or behind a balancer, are one target."""
        if engines != "once":
            return engines == "always"
        key = _hashed(request.headers.get("user-agent", "")), _hashed(request.headers.get("host", ""))
        granted = self._grants.pop(key, True)
        if not self._admission.router.directory.error:
            with suppress(MeshError, TimeoutError):
                async with asyncio.timeout(gauges.ANSWER_LIMIT_S), self._control._calling() as channel:
                    claim = ScrapeClaim(scraper=key[0], target=key[1])
                    granted = (await MonitorStub(channel).ClaimScrape(claim)).granted
        self._grants[key] = granted
        if len(self._grants) > _MAX_GRANTS:
            del self._grants[next(iter(self._grants))]
        return granted

    def _loaded(self, sight: Sight) -> list[Route]:
        if not sight.overview or sight.unheard:
            return self._admission.router.directory.routes()
        statuses = (activity.status for activity in sight.overview.replicas)
        return [_route(s.info) for s in statuses if s.info.HasField("capacity") and s.state not in EXITED]

    async def _targets(self, request: web.Request) -> web.Response:
        """Lists targets for Prometheus's http_sd_configs. Each engine is scraped through this shim."""
        targets = []
        for info in (replica.info for replica in await self._control.replicas()):
            if info.HasField("capacity") and info.engine != "sim":  # which has no metrics of its own
                labels = {"instance": info.id, "replica": info.id, "model": info.models[0], "host": info.host}
                labels["__metrics_path__"] = f"/replicas/{info.id}/metrics"
                targets.append({"targets": [request.host], "labels": labels})
        return web.json_response(targets)

    async def _replica_metrics(self, request: web.Request) -> web.Response:
        wanted, router = request.match_info["id"], self._admission.router
        routes = router.directory.routes()  # so that a scrape of each does not list them all
        for route in [route for route in routes if route.replica_id == wanted] or [
            _route(replica.info)
            for replica in await self._control.replicas()
            if replica.info.id == wanted and replica.info.HasField("capacity")
        ]:
            attempt, body = await read_metrics(router, route, _ONE_ENGINE_LIMIT_S)
            return web.Response(
                status=attempt.status, body=body, headers={"content-type": attempt.content_type}
            )
        raise MeshError(REPLICA_NOT_FOUND, f"no replica with the id {wanted!r} has a model loaded")


def _route(info: ReplicaInfo) -> Route:
    return Route(replica_id=info.id, address=info.address, models=info.models[:1])


def _hashed(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())
