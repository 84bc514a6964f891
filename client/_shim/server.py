"""Runs the shim: its HTTP port, and its gRPC port with the routed Generate."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from opentelemetry import trace
from opentelemetry.metrics import Meter

from dpmesh import _telemetry
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import UsageError
from dpmesh._net import transport
from dpmesh._net.address import Address, Schedulers, listening_socket
from dpmesh._net.gate import Gate, Role, text_metadata
from dpmesh._net.transport import MAX_REQUEST_BYTES, Context
from dpmesh._tasks import background, cancel_and_wait, first_of, wait_up_to
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.starts import generate_start
from dpmesh.client._control import Control
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.client._shim.counters import OPEN_REQUESTS, Counters
from dpmesh.client._shim.http.app import Routes
from dpmesh.client._shim.http.port import HttpPort, serve_http
from dpmesh.client._shim.listeners import address_of
from dpmesh.client._shim.observer import Observer
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from dpmesh.v1.operations_pb2 import ShimDrainRequest, ShimDrainResponse, UsageRequest, UsageResponse
from dpmesh.v1.operations_pb2_grpc import add_ShimServicer_to_server

_FOLLOW_INTERVAL_S = 0.25
_LINGER_S = 1.0
_FAREWELL_LIMIT_S = 2.0  # for callers to be told that their requests were cut


@dataclass(frozen=True)
class Addresses:
    """The two addresses that a shim listens on."""

    http: Address
    grpc: Address


class _Service:
    """The `dpmesh.v1.Inference` and `dpmesh.v1.Shim` services on the shim's gRPC port."""

    server: transport.Server

    def __init__(self, admission: ShimAdmission) -> None:
        self._admission = admission

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        metadata = text_metadata(context.invocation_metadata())
        key = self._admission.gate.admit(metadata, Role.CALLER)
        with self._admission.admit("Generate", metadata, key, context.time_remaining()) as admitted:
            admitted.hold(request.ByteSize())
            start = generate_start(
                request, _telemetry.trace_context(admitted.observed.span), self._admission.router.first_name
            )
            async with admitted.call(request.model, start) as call:
                async for part in call:
                    await context.write(GenerateResponse.FromString(part))

    async def Drain(self, request: ShimDrainRequest, context: Context) -> ShimDrainResponse:
        self._admission.counters.set_draining(not request.undo)
        await self.server.set_serving(self._admission.is_open)
        return ShimDrainResponse(open_requests=self._admission.counters.total(OPEN_REQUESTS))

    async def GetUsage(self, request: UsageRequest, context: Context) -> UsageResponse:
        return await asyncio.to_thread(self._admission.observer.usages.totals)

    async def follow_counters(self) -> None:
        """Another worker may be the one that is told to drain."""
        while True:
            await self.server.set_serving(self._admission.is_open)
            await asyncio.sleep(_FOLLOW_INTERVAL_S)


@asynccontextmanager
async def serve_shim(
    listen: Addresses,
    scheduler: Schedulers,
    gate: Gate,
    tracer: trace.Tracer,
    meter: Meter,
    *,
    drain_limit_s: float,
    max_request_bytes: int = MAX_REQUEST_BYTES,
    listeners: Sequence[socket.socket] = (),
    counters: Counters | None = None,
    settings: ShimSettings = ShimSettings(),  # noqa: B008
) -> AsyncIterator[Addresses]:
    """Leaving lets open requests finish for up to `drain_limit_s`, and then fails them.

    With `listeners`, HTTP is served on those, and other processes may share both ports.
    """
    credentials, tls, shared = gate.credentials, settings.tls(gate.credentials.tls), bool(listeners)
    gate.counts_tokens = True
    async with AsyncExitStack() as stack:
        listeners = listeners or [stack.enter_context(listening_socket(listen.http))]
        client = Control(str(scheduler), credentials)
        stack.push_async_callback(client.close)
        router = Router(str(scheduler), credentials, lambda directory: gate.learn(directory.keys))
        stack.push_async_callback(router.close)
        await router.open()
        if (error := router.directory.error) and not error.retryable:
            raise UsageError(f"the scheduler at {scheduler} refuses this shim: {error}")
        observer = Observer(client, tracer, meter)
        admission = ShimAdmission(router, gate, observer, counters or Counters(), max_request_bytes)
        router.on_failed_attempt, router.on_move = observer.attempt_failed, observer.moved
        await stack.enter_async_context(background(observer.keep_fresh()))

        service = _Service(admission)
        services: dict[str, transport.Service] = {
            "dpmesh.v1.Inference": (add_InferenceServicer_to_server, service),
            "dpmesh.v1.Shim": (add_ShimServicer_to_server, service),
        }
        stopping: list[asyncio.Task[None]] = []
        stack.push_async_callback(lambda: cancel_and_wait(*stopping))
        service.server = await stack.enter_async_context(
            transport.serve(listen.grpc, services, gate, grace_s=_FAREWELL_LIMIT_S, shared=shared, tls=tls)
        )
        routes = Routes(client, admission, settings)
        http = await stack.enter_async_context(
            serve_http(routes, listeners, settings, tls, _FAREWELL_LIMIT_S)
        )
        stack.push_async_callback(router.close)  # before the ports close, so that callers hear why
        await service.server.set_serving(admission.is_open)
        await stack.enter_async_context(background(service.follow_counters()))
        try:
            yield Addresses(listen.http._replace(port=address_of(listeners[0]).port), service.server.address)
        finally:
            if admission.counters.has_successor():
                admission.leaving = True
                http.stop_accepting()
                stopping.append(asyncio.create_task(service.server.stop(drain_limit_s + _FAREWELL_LIMIT_S)))
                await first_of(_until_unused(admission, http), asyncio.sleep(drain_limit_s))
            else:
                admission.stopping = True
                await service.server.set_serving(False)
                await wait_up_to(admission.empty, drain_limit_s)


async def _until_unused(admission: ShimAdmission, http: HttpPort) -> None:
    """A caller may be about to use a connection that it has kept. The reply tells it to make another."""
    while True:
        await admission.empty.wait()
        before = http.requests
        await asyncio.sleep(_LINGER_S if http.connections else _FOLLOW_INTERVAL_S)
        if admission.empty.is_set() and http.requests == before:
            return
