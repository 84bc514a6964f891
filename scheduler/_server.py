"""Runs the scheduler."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from opentelemetry import trace

from dpmesh import _transport
from dpmesh._address import Address
from dpmesh._tasks import background
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._service import SchedulerService
from dpmesh.scheduler._settings import Settings
from dpmesh.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server


@asynccontextmanager
async def serve_scheduler(
    listen: Address, settings: Settings, tracer: trace.Tracer
) -> AsyncIterator[Address]:
    service = SchedulerService(Core(settings), tracer)
    services = {"dpmesh.v1.Scheduler": (add_SchedulerServicer_to_server, service)}
    async with _transport.serve(listen, services, grace_s=0.2) as server, background(service.keep_time()):
        await server.set_serving(True)
        try:
            yield server.address
        finally:
            service.stop()
