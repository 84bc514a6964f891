"""Makes every gRPC channel and server, so that all hops agree on limits and keepalive."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import grpc

from dpmesh._address import Address, listening_socket
from dpmesh._errors import StartError

if TYPE_CHECKING:
    from grpc_health.v1.health import aio as health_aio

MAX_REQUEST_BYTES = 64 << 20
MAX_REPLY_BYTES = 256 << 20
KEEPALIVE_S = 10.0
_KEEPALIVE_TIMEOUT_S = 20.0

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
# A generated add_..._to_server function, and the object to add. Streaming methods call context.write
# instead of yielding: gRPC leaves a cancelled generator to the garbage collector, which delays its cleanup.
Service: TypeAlias = tuple[Callable[[Any, grpc.aio.Server], None], object]


def _common_options() -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES + (1 << 20)),
        ("grpc.keepalive_time_ms", int(KEEPALIVE_S * 1000)),
        ("grpc.keepalive_timeout_ms", int(_KEEPALIVE_TIMEOUT_S * 1000)),
        ("grpc.http2.ping_timeout_ms", int(_KEEPALIVE_TIMEOUT_S * 1000)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def channel(address: str) -> grpc.aio.Channel:
    options = [
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),  # a new channel must not inherit an old one's back-off
        ("grpc.enable_http_proxy", 0),  # a proxy set for downloads has no route to replicas
    ]
    return grpc.aio.insecure_channel(address, options=_common_options() + options)


@dataclass(frozen=True)
class Server:
    address: Address
    _health: "health_aio.HealthServicer"
    _services: tuple[str, ...]

    async def set_serving(self, serving: bool) -> None:
        from grpc_health.v1.health_pb2 import HealthCheckResponse

        status = HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
        for service in ("", *self._services):
            await self._health.set(service, status)


@asynccontextmanager
async def serve(listen: Address, services: Mapping[str, Service], *, grace_s: float) -> AsyncIterator[Server]:
    """Serves `services`, by full name, with health (at first NOT_SERVING) and reflection."""
    from grpc_health.v1 import health, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection

    options = [
        ("grpc.so_reuseport", 0),  # otherwise a second server shares a used port silently
        ("grpc.http2.max_ping_strikes", 0),  # a quiet call survives any client's keepalive
    ]
    server = grpc.aio.server(options=_common_options() + options)
    for add, servicer in services.values():
        add(servicer, server)
    health_servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    # gRPC says only that a bind failed, and binds a name if any one of its addresses is free.
    with listening_socket(listen) as probe:
        resolved = listen._replace(host=probe.getsockname()[0])
    try:
        port = server.add_insecure_port(str(resolved))
    except RuntimeError as error:
        raise StartError(f"cannot listen on {listen}: another process has just taken it") from error
    running = Server(listen._replace(port=port), health_servicer, tuple(services))
    await running.set_serving(False)
    await server.start()
    try:
        yield running
    finally:
        await running.set_serving(False)
        await server.stop(grace_s)
