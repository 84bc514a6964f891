"""Serves the dashboard: its page, and the data that the page asks for."""

import json
from base64 import b64encode
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

from dpmesh._errors import MeshError
from dpmesh._net.gate import Role
from dpmesh.client._control import Control
from dpmesh.client._health import Sight
from dpmesh.client._overview import describe
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.monitoring.lookout import Lookout
from dpmesh.client._shim.monitoring.scraping import ScrapeRoutes
from dpmesh.v1.error_pb2 import NO_SCHEDULER

PAGE_ROUTE, _DATA_ROUTE = "/dashboard", "/dashboard/data"
_WAYS_IN = {"/": "dashboard", "/dashboard/": "../dashboard"}  # relative, since a proxy may add a prefix
PAGE_ROUTES = (PAGE_ROUTE, _DATA_ROUTE, *_WAYS_IN)  # these check the key themselves, or need none
SCHEDULER_LIMIT_S = 1.5
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


class Monitoring:
    """The handlers of the monitoring routes. Those who watch the dashboard share one cached view."""

    def __init__(self, control: Control, admission: ShimAdmission) -> None:
        self._admission = admission
        self._lookout = Lookout(control, admission)
        self._scraping = ScrapeRoutes(control, admission, self._lookout)
        self._views: dict[bool, tuple[Sight, str]] = {}  # by whether it shows errors

    def routes(self) -> list[web.RouteDef]:
        ways_in = [web.get(path, partial(_redirect, location)) for path, location in _WAYS_IN.items()]
        pages = [web.get(PAGE_ROUTE, self._page), web.get(_DATA_ROUTE, self._data)]
        return [*pages, *ways_in, *self._scraping.routes()]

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
        gate = self._admission.gate
        try:
            with_errors = gate.admit(request.headers, Role.CALLER) is None
        except MeshError:
            if "authorization" in request.headers and self._admission.router.directory.error:
                message = "Unknown: no scheduler answers, and without one this shim cannot check the key"
                raise MeshError(NO_SCHEDULER, message) from None
            raise
        sight = await self._lookout.look(SCHEDULER_LIMIT_S)
        drawn, text = self._views.get(with_errors, (None, ""))
        if drawn != sight:
            text = json.dumps(describe(sight, with_errors=with_errors), separators=(",", ":"))
            self._views[with_errors] = sight, text
        return web.json_response(text=text, headers=_PRIVATE)


async def _redirect(location: str, request: web.Request) -> web.Response:
    return web.Response(status=307, headers={"location": location})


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
