"""Runs the HTTP port: its connections and their limits, its TLS and its access log."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dpmesh import _logs
from dpmesh._config.shim import ShimSettings
from dpmesh._tasks import background
from dpmesh.client._shim.http.app import Routes
from dpmesh.client._shim.http.errors import status_response

_log = logging.getLogger(__name__)
IDLE_LIMIT_S = 75.0  # for a connection to send a request's headers; just above load balancers' usual 60
UNREAD_LIMIT_S = 300  # for a caller whose connection is full to read something
_LOG_INTERVAL_S = 0.25


class _AccessLog:
    """Gathers a line for each request, and writes them together: a record each would cost 5% more CPU."""

    def __init__(self, settings: ShimSettings) -> None:
        self._is_on = settings.logs_access and _log.isEnabledFor(logging.INFO)
        self._unlogged = {
            path.strip() for path in (settings.disable_access_log_for_endpoints or "").split(",")
        }
        self._lines: list[str] = []

    def add(self, request: web.BaseRequest, status: int) -> None:
        if (
            self._is_on and request.path not in self._unlogged
        ):  # the query is left out, as it may hold a secret
            path = quote(request.path[:256], errors="replace")
            self._lines.append(f"{request.remote or '-'} {quote(request.method)} {path} {status}")

    async def run(self) -> None:
        while self._is_on:
            try:
                await asyncio.sleep(_LOG_INTERVAL_S)
            finally:
                _logs.info_in_bulk(_log, self._lines)
                self._lines.clear()


class _Connection(web.RequestHandler):
    """One caller's connection, which logs each request and words its own errors."""

    __slots__ = ("_access",)

    def __init__(self, server: web.Server, settings: ShimSettings, access: _AccessLog) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            logger=_log,
            keepalive_timeout=IDLE_LIMIT_S,
            max_headers=settings.h11_max_header_count,
            max_field_size=settings.h11_max_incomplete_event_size,
            max_line_size=settings.h11_max_incomplete_event_size,
        )
        self._access = access

    def log_access(self, request: web.BaseRequest, response: web.StreamResponse, time: float | None) -> None:
        self._access.add(request, response.status)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log and echo the bytes that it cannot parse, which may hold a key or a prompt."""
        if isinstance(exc, HttpProcessingError):
            limits = f"{self.max_headers} headers of {self.max_field_size} bytes each"
            message = f"the request is not valid HTTP, or is over the limit of {limits}"
        else:
            super().handle_error(request, status, exc, message)
            message = "the shim failed; its log has the cause"
        response = status_response(status, message, request.path)
        response.force_close()
        return response


@asynccontextmanager
async def serve_http(
    routes: Routes,
    listener: socket.socket,
    settings: ShimSettings,
    tls: ssl.SSLContext | None,
    grace_s: float,
) -> AsyncIterator[asyncio.Server]:
    if listener.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):  # connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_LIMIT_S * 1000)
    # A caller that leaves must abort its request, even an unstreamed one.
    runner = web.AppRunner(routes.app, handler_cancellation=True, shutdown_timeout=grace_s)
    await runner.setup()
    assert runner.server
    access = _AccessLog(settings)
    connection = partial(_Connection, runner.server, settings, access)
    async with background(access.run()), background(routes.forwarding.watch.run()):
        server = await asyncio.get_running_loop().create_server(
            connection, sock=listener, ssl=tls, backlog=4096
        )
        try:
            yield server
        finally:
            server.close()
            await runner.cleanup()
