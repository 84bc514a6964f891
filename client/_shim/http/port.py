"""Runs the HTTP port: its connections and their limits, its TLS and its access log."""

import asyncio
import logging
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from aiohttp import web
from aiohttp.http import HttpProcessingError

from dpmesh import _logs
from dpmesh._config.shim import ShimSettings
from dpmesh._net.certificates import reloading_https
from dpmesh._net.credentials import Tls
from dpmesh._tasks import background, vital
from dpmesh.client._shim.http.app import Routes
from dpmesh.client._shim.http.errors import status_response

_log = logging.getLogger(__name__)
IDLE_LIMIT_S = 75.0  # for a connection to send a request's headers; just above load balancers' usual 60
UNREAD_LIMIT_S = 300  # for a caller whose connection is full to read something
_LOG_INTERVAL_S = 0.25
_quoted = lru_cache(partial(quote, errors="replace"))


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
            self._lines.append(
                f"{request.remote or '-'} {request.method} {_quoted(request.path[:256])} {status}"
            )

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


class HttpPort:
    """The servers on a shim's HTTP sockets."""

    def __init__(self, handler: web.Server) -> None:
        self._handler = handler
        self._servers: list[asyncio.Server] = []

    @property
    def requests(self) -> int:
        return self._handler.requests_count

    @property
    def connections(self) -> int:
        return len(self._handler.connections)

    async def accept_on(
        self, listener: socket.socket, connection: Callable[[], _Connection], tls: ssl.SSLContext | None
    ) -> None:
        """The server gets a copy to close, and must leave a Unix socket's file to the next shim."""
        loop = asyncio.get_running_loop()
        options: dict[str, Any] = {"sock": listener.dup(), "ssl": tls, "backlog": 4096}
        if listener.family == socket.AF_UNIX:
            options |= {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
            self._servers.append(await loop.create_unix_server(connection, **options))
        else:  # each connection inherits the option
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_LIMIT_S * 1000)
            self._servers.append(await loop.create_server(connection, **options))

    def stop_accepting(self) -> None:
        while self._servers:
            self._servers.pop().close()


@asynccontextmanager
async def serve_http(
    routes: Routes,
    listeners: Sequence[socket.socket],
    settings: ShimSettings,
    tls: Tls | None,
    grace_s: float,
) -> AsyncIterator[HttpPort]:
    async with AsyncExitStack() as stack:
        access, context = _AccessLog(settings), None
        await stack.enter_async_context(background(access.run()))
        await stack.enter_async_context(vital(routes.forwarding.watch.run()))
        if tls:
            contexts = reloading_https(
                tls, ciphers=settings.ssl_ciphers, optional_client=settings.ssl_cert_reqs == 1
            )
            context = contexts.value
            await stack.enter_async_context(background(contexts.follow(_log.debug)))  # gRPC's port logs it
        # A caller that leaves must abort its request, even an unstreamed one.
        runner = web.AppRunner(routes.app, handler_cancellation=True, shutdown_timeout=grace_s)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        assert runner.server
        port = HttpPort(runner.server)
        stack.callback(port.stop_accepting)
        for listener in listeners:
            await port.accept_on(listener, partial(_Connection, runner.server, settings, access), context)
        yield port
