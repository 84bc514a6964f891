"""Makes every gRPC channel and server, so that all hops agree on limits and keepalive."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import grpc

from dpmesh._errors import MeshError, StartError, abort
from dpmesh._net import certificates
from dpmesh._net.address import Address, listening_socket
from dpmesh._net.credentials import Credentials, Tls
from dpmesh._net.gate import Gate
from dpmesh._tasks import background

if TYPE_CHECKING:
    from grpc_health.v1.health import aio as health_aio

_log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 64 << 20
MAX_REPLY_BYTES = 256 << 20
_FRAMING_BYTES = 16 << 20  # beside the largest body: its journal, and the small messages that share its frame
# A peer that is stopped or cut off is given up within the sum of these two. gRPC's own threads answer the
# pings, so a peer whose Python is merely busy is not.
KEEPALIVE_S = 2.0
KEEPALIVE_TIMEOUT_S = 8.0
_QUICK_KEEPALIVE_S = 1.0, 1.5  # the same two for a scheduler that has a standby, where a mistake costs little
# Connections with no call, of which a scheduler has one to each replica, are given up later.
_UNUSED_KEEPALIVE_S = 10.0
_UNUSED_LIMIT_S = 600.0  # after which a server closes a connection with no call, since it does not ping those
_CONNECT_LIMIT_S = 5.0
# Calls that wait for a busy server's Python to take them. Left alone, gRPC cancels them past 1,000 or 30 s.
MAX_PENDING_CALLS = 20_000
PENDING_LIMIT_S = 600

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
# A generated add_..._to_server function, and the object to add. Streaming methods call context.write
# instead of yielding: gRPC leaves a cancelled generator to the garbage collector, which delays its cleanup.
Service: TypeAlias = tuple[Callable[[Any, grpc.aio.Server], None], object]


def _keepalive(period_s: float, timeout_s: float | None = None) -> list[tuple[str, int]]:
    timeout_ms = int((timeout_s or KEEPALIVE_TIMEOUT_S) * 1000)
    return [
        ("grpc.keepalive_time_ms", int(period_s * 1000)),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


class _SigningChannel:
    """Adds the token to each call. grpc.aio's own interceptors would cost a task and a queue for each."""

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self._channel = channel
        self._metadata = (("authorization", f"Bearer {token}"),)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._channel, name)
        if not name.startswith(("unary_", "stream_")):
            return member
        return lambda *args, **kwargs: partial(member(*args, **kwargs), metadata=self._metadata)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._channel.close()


class _Aborting:
    """Stands in for a service, so that its methods can end an RPC by raising a MeshError."""

    def __init__(self, service: object) -> None:
        self._service = service

    def __getattr__(self, name: str) -> Callable[[object, Context], Awaitable[object]]:
        method = getattr(self._service, name)

        async def handle(request: object, context: Context) -> object:
            try:
                return await method(request, context)
            except MeshError as error:
                await abort(context, error)

        return handle


def channel(
    address: str, credentials: Credentials, *, unused: bool = False, quick: bool = False
) -> grpc.aio.Channel:
    """Opens a channel. An `unused` one only shows whether it stays connected; a `quick` one gives up soon."""
    pings = _QUICK_KEEPALIVE_S if quick else (_UNUSED_KEEPALIVE_S if unused else KEEPALIVE_S,)
    options: list[tuple[str, int | str]] = [
        *_keepalive(*pings),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES + _FRAMING_BYTES),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.min_reconnect_backoff_ms", int(_CONNECT_LIMIT_S * 1000)),  # despite its name
        ("grpc.dns_min_time_between_resolutions_ms", 1000),  # a name that has moved; the default is 30 s
        ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's back-off
        ("grpc.enable_http_proxy", 0),  # a proxy set for downloads has no route to replicas
    ]
    if (tls := credentials.tls) and (pem := certificates.current_pem(tls)):
        options += [("grpc.ssl_target_name_override", tls.name)] if tls.name else []
        secure = grpc.ssl_channel_credentials(pem.ca, pem.key, pem.cert)
        made = grpc.aio.secure_channel(address, secure, options)
    else:
        made = grpc.aio.insecure_channel(address, options)
    return cast(grpc.aio.Channel, _SigningChannel(made, credentials.token)) if credentials.token else made


@dataclass(frozen=True)
class Server:
    """A gRPC server that is listening, and the health that it reports."""

    address: Address
    _health: "health_aio.HealthServicer"
    _services: tuple[str, ...]
    stop: Callable[
        [float], Coroutine[Any, Any, None]
    ]  # takes no more calls, and gives the open ones that long

    async def set_serving(self, serving: bool) -> None:
        from grpc_health.v1.health_pb2 import HealthCheckResponse

        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        for service in ("", *self._services):
            await self._health.set(service, status)


@asynccontextmanager
async def serve(
    listen: Address,
    services: Mapping[str, Service],
    gate: Gate,
    *,
    grace_s: float,
    shared: bool = False,
    tls: Tls | None = None,
) -> AsyncIterator[Server]:
    """Serves `services`, by full name, with health (at first NOT_SERVING) and reflection.

    A `shared` address is an IP address and a port that the caller has reserved for several processes.
    `tls` is what to show in place of the gate's own.
    """
    from grpc_health.v1 import health, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection

    options = [
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + _FRAMING_BYTES),
        ("grpc.server_handshake_timeout_ms", int(2 * _CONNECT_LIMIT_S * 1000)),
        ("grpc.so_reuseport", int(shared)),  # by default, a second server shares a used port silently
        ("grpc.http2.max_ping_strikes", 0),  # a quiet call survives any client's keepalive
        ("grpc.max_connection_idle_ms", int(_UNUSED_LIMIT_S * 1000)),
        ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", PENDING_LIMIT_S),
    ]
    server = grpc.aio.server(interceptors=[gate], options=_keepalive(KEEPALIVE_S) + options)
    for add, servicer in services.values():
        add(_Aborting(servicer), server)
    health_servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    # gRPC says only that a bind failed, and binds a name if any one of its addresses is free.
    resolved = listen
    if not shared:
        with listening_socket(listen) as probe:
            resolved = listen._replace(host=probe.getsockname()[0])
    tls = tls or gate.credentials.tls
    pem = tls and certificates.reloading_pem(tls)
    try:
        if tls and pem:
            secure = certificates.grpc_server_credentials(pem, mutual=tls.mutual)
            port = server.add_secure_port(str(resolved), secure)
        else:
            port = server.add_insecure_port(str(resolved))
    except RuntimeError as error:
        raise StartError(f"cannot listen on {listen}: another process has just taken it") from error
    running = Server(listen._replace(port=port), health_servicer, tuple(services), server.stop)
    await running.set_serving(False)
    await server.start()
    try:
        async with AsyncExitStack() as stack:
            if pem:
                await stack.enter_async_context(background(pem.follow(_log.warning)))
            yield running
    finally:
        await running.set_serving(False)
        await server.stop(grace_s)
