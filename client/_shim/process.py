"""Runs `dpctl shim`: as the one process, as the parent of several workers, or as one of those."""

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from dpmesh import _telemetry
from dpmesh._config.shim import ShimSettings
from dpmesh._net.address import Address, Schedulers, check_exposure
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._net.keys import KeyFile
from dpmesh._net.reloading import Reloading
from dpmesh._process.child import Command
from dpmesh._process.liveness import Liveness
from dpmesh._tasks import background
from dpmesh.client._shim import listeners, workers
from dpmesh.client._shim.counters import Counters
from dpmesh.client._shim.saturation import warn_when_saturated
from dpmesh.client._shim.server import Addresses, serve_shim

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShimProcess:
    """What `dpctl shim` was told."""

    settings: ShimSettings
    scheduler: Schedulers
    credentials: Credentials
    keys: Reloading[KeyFile]
    drain_limit_s: float
    insecure: bool

    async def run_worker(self, config: workers.WorkerConfig, announce: Callable[[str], None]) -> None:
        grpc = Address.parse(config.grpc)
        async with (
            background(config.die_with_parent()),
            self._serving(listeners.inherited(), grpc, config.counters()),
        ):
            announce("up")
            await workers.told_to_stop()

    async def run(self, size: int, worker: Command, liveness: Liveness, *, take_over: bool) -> None:
        """Returns once another shim has taken over, and this one's requests have finished."""
        settings = self.settings
        async with AsyncExitStack() as stack:
            held = listeners.inherited()
            old = await stack.enter_async_context(listeners.predecessor(settings)) if take_over else None
            http = held or (old.listeners if old else stack.enter_context(listeners.bound(settings, size)))
            for address in map(listeners.address_of, http):  # another process may have chosen it
                check_exposure(address, has_token=bool(self.credentials.token), insecure=self.insecure)
            if old and settings.grpc_port in (0, old.grpc.port):
                grpc = old.grpc
            else:
                grpc = listeners.free_address(Address(settings.host.strip("[]"), settings.grpc_port))
            if size == 1:
                await stack.enter_async_context(self._serving(http, grpc, counters := Counters()))
            else:
                counters = await stack.enter_async_context(
                    workers.running(size, http, grpc, worker, self.keys)
                )
            if old:
                await asyncio.to_thread(old.dismiss)
            address, scheme = (
                listeners.address_of(http[0]),
                "https" if settings.tls(self.credentials.tls) else "http",
            )
            _log.info(
                "shim listening on %s, and for gRPC on %s", settings.uds or f"{scheme}://{address}", grpc
            )
            liveness.announce(str(grpc))
            await stack.enter_async_context(background(warn_when_saturated(size, liveness.warn)))
            if held:  # whoever holds the sockets starts the next shim
                counters.expect_successor()
                await asyncio.Future()
            await listeners.until_taken_over(settings, http, grpc)
            counters.expect_successor()
            _log.info("another shim has taken over; this one ends when its requests have finished")

    @asynccontextmanager
    async def _serving(
        self, http: Sequence[socket.socket], grpc: Address, counters: Counters
    ) -> AsyncIterator[None]:
        gate = Gate(self.credentials, self.keys.value.keys)
        with _telemetry.tracing("dpmesh-shim") as tracer, _telemetry.metering("dpmesh-shim") as meter:
            async with (
                background(self.keys.follow(_log.warning, lambda file: gate.replace_keys(file.keys))),
                serve_shim(
                    Addresses(listeners.address_of(http[0]), grpc),
                    self.scheduler,
                    gate,
                    tracer,
                    meter,
                    drain_limit_s=self.drain_limit_s,
                    max_request_bytes=self.settings.max_request_mib << 20,
                    listeners=http,
                    counters=counters,
                    settings=self.settings,
                ),
            ):
                gc.freeze()
                yield
