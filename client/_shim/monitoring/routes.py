"""Serves the routes for watching the mesh: the dashboard, the mesh's metrics, and each engine's own."""

import asyncio
import json
import time
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

from dpmesh._errors import MeshError
from dpmesh._net.gate import Role
from dpmesh._routes import METRICS
from dpmesh.client._control import Control
from dpmesh.client._overview import describe
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.v1.error_pb2 import REPLICA_LOST, REPLICA_NOT_FOUND
from dpmesh.v1.replica_pb2 import HttpRequest, Start

PAGE_ROUTE = "/dashboard"
PAGE_ROUTES = (PAGE_ROUTE,)  # these check the key themselves, or need none
SHARED_FOR_S = 1.0  # however many are watching, the scheduler is asked no more often
_SCRAPE_LIMIT_S = 10.0
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Monitoring:
    """The handlers of the monitoring routes. Those who watch the dashboard share one cached view."""

    def __init__(self, control: Control, admission: ShimAdmission) -> None:
        self._control = control
        self._admission = admission
        self._views: dict[bool, tuple[float, str]] = {}  # each with its time, by whether it shows errors
        self._asking = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(PAGE_ROUTE, self._page),
            web.get(f"{PAGE_ROUTE}/data", self._data),
            web.get("/metrics", self._metrics),
            web.get("/replicas/targets", self._targets),
            web.get("/replicas/{id}/metrics", self._replica_metrics),
        ]

    async def _page(self, request: web.Request) -> web.Response:
        """A browser cannot send a key for the page, which holds no data. So the refusal is the page too."""
        html, policy = _assemble_page()
        headers = {**_PRIVATE, "content-security-policy": policy, "referrer-policy": "no-referrer"}
        response = web.Response(text=html, content_type="text/html", headers=headers)
        try:
            self._admission.gate.admit(request.headers, Role.CALLER)
        except MeshError:
            response.set_status(401)
            response.headers["www-authenticate"] = "Bearer"
        return response

    async def _data(self, request: web.Request) -> web.Response:
        with_errors = self._admission.gate.admit(request.headers, Role.CALLER) is None
        if error := self._admission.router.directory.error:
            raise MeshError(error.reason, error.message)
        async with self._asking:
            made_at, text = self._views.get(with_errors, (0, ""))
            if not text or time.monotonic() - made_at >= SHARED_FOR_S:
                view = describe(await self._control.overview(), with_errors=with_errors)
                text = json.dumps(view, separators=(",", ":"))
                self._views[with_errors] = time.monotonic(), text
        return web.json_response(text=text, headers=_PRIVATE)

    async def _metrics(self, request: web.Request) -> web.Response:
        observer = self._admission.observer
        await observer.gauges.refresh()
        body = await asyncio.to_thread(observer.metrics.text)  # a large fleet's would hold up the streams
        return web.Response(body=body, headers={"content-type": _METRICS_TYPE})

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
        wanted = request.match_info["id"]
        routes = self._admission.router.directory.routes()  # so that a scrape of each does not list them all
        for address in [route.address for route in routes if route.replica_id == wanted] or [
            replica.info.address
            for replica in await self._control.replicas()
            if replica.info.id == wanted and replica.info.HasField("capacity")
        ]:
            start = Start(http=HttpRequest(path=METRICS.path))
            attempt, body = self._admission.router.link(address).start(start), b""
            silent = MeshError(REPLICA_LOST, f"replica {wanted!r} does not answer")
            timer = asyncio.get_running_loop().call_later(_SCRAPE_LIMIT_S, attempt.abort, silent)
            try:
                while not attempt.complete:
                    await attempt.wait()
                    body += b"".join(iter(attempt.take, None))
            finally:
                timer.cancel()
                attempt.close()
            headers = {"content-type": attempt.content_type}
            return web.Response(status=attempt.status, body=body, headers=headers)
        raise MeshError(REPLICA_NOT_FOUND, f"no replica with the id {wanted!r} has a model loaded")


@cache
def _assemble_page() -> tuple[str, str]:
    """The page with its style and script inside, and a policy that allows those two and nothing else."""
    folder = files(__package__) / "dashboard"
    html, style, script = ((folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace('<script type="module"></script>', f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return html, policy


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
