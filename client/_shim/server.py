"""Runs the shim: its HTTP port, and its gRPC port with the routed Generate."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from opentelemetry import trace
from opentelemetry.metrics import Meter

from dpmesh import _errors, _telemetry, _transport
from dpmesh._address import Address, listening_socket
from dpmesh._errors import MeshError
from dpmesh._tasks import background
from dpmesh._transport import Context
from dpmesh.client._client import Client
from dpmesh.client._router import Router, generate_start
from dpmesh.client._shim.http import Routes
from dpmesh.client._shim.observer import Observer
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.inference_pb2_grpc import add_InferenceServicer_to_server


@dataclass(frozen=True)
class Addresses:
    http: Address
    grpc: Address


@dataclass(frozen=True)
class _RoutedInference:
    router: Router
    observer: Observer

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        parent = _telemetry.text_metadata(context.invocation_metadata())
        try:
            with self.observer.request("Generate", parent) as observed:
                start = generate_start(request, _telemetry.trace_context(observed.span))
                async with self.router.call(request.model, start) as call:
                    observed.began(request.model, start.request_id, call)
                    async for part in call:
                        await context.write(GenerateResponse.FromString(part))
        except MeshError as error:
            await _errors.abort(context, error)


@asynccontextmanager
async def serve_shim(
    listen: Addresses, scheduler: Address, tracer: trace.Tracer, meter: Meter, drain_limit_s: float
) -> AsyncIterator[Addresses]:
    """Leaving lets open requests finish, for up to `drain_limit_s` on each port."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(str(scheduler)))
        router = Router(str(scheduler))
        stack.push_async_callback(router.close)
        observer = Observer(client, tracer, meter)
        await stack.enter_async_context(background(observer.keep_fresh()))

        http_socket = stack.enter_context(listening_socket(listen.http))
        services = {
            "dpmesh.v1.Inference": (add_InferenceServicer_to_server, _RoutedInference(router, observer))
        }
        server = await stack.enter_async_context(
            _transport.serve(listen.grpc, services, grace_s=drain_limit_s)
        )
        runner = web.AppRunner(
            Routes(client, router, observer).app(),
            access_log=None,
            handler_cancellation=True,  # a caller that leaves must abort its request, even an unstreamed one
            shutdown_timeout=drain_limit_s,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, http_socket, backlog=4096).start()
        await server.set_serving(True)
        yield Addresses(listen.http._replace(port=http_socket.getsockname()[1]), server.address)
