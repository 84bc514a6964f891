"""What a request goes through on either port: the key, the limits, the drain and the measurements."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from dpmesh._errors import MeshError
from dpmesh._gate import Gate, Role
from dpmesh.client._call import Call
from dpmesh.client._router import Router
from dpmesh.client._shim.observer import Observed, Observer
from dpmesh.client._starts import too_large
from dpmesh.v1.error_pb2 import INVALID_REQUEST, QUEUE_FULL, SHUTTING_DOWN
from dpmesh.v1.replica_pb2 import Start

MAX_HELD_BYTES = 2 << 30  # of all open requests together
_MAX_TIMEOUT_S = 7 * 24 * 3600


@dataclass(slots=True)
class Visit:
    observed: Observed
    _door: "Door"
    _priority: str
    _tenant: str
    _timeout_s: float | None
    held_bytes: int = 0

    def hold(self, size_bytes: int) -> None:
        """Counts more of the request's body against the limits."""
        door = self._door
        self.held_bytes += size_bytes
        door.held_bytes += size_bytes
        if self.held_bytes > door.max_request_bytes:
            raise too_large(door.max_request_bytes)
        if door.held_bytes > MAX_HELD_BYTES:
            raise MeshError(QUEUE_FULL, f"the shim holds its limit of {MAX_HELD_BYTES >> 30} GiB of requests")

    @asynccontextmanager
    async def call(self, model: str, start: Start, callers_id: str = "") -> AsyncIterator[Call]:
        calling = self._door.router.call(
            model, start, self._timeout_s, priority=self._priority, tenant=self._tenant, callers_id=callers_id
        )
        async with calling as call:
            self.observed.began(model, start.request_id, call)
            yield call


class Door:
    def __init__(self, router: Router, gate: Gate, observer: Observer, max_request_bytes: int) -> None:
        self.router = router
        self.gate = gate
        self.observer = observer
        self.max_request_bytes = max_request_bytes
        self.draining = False
        self.open_requests = self.held_bytes = 0
        self.empty = asyncio.Event()
        self.empty.set()

    def check_open(self) -> None:
        if self.draining:
            raise MeshError(SHUTTING_DOWN, "this shim is draining, and takes no new requests")

    @contextmanager
    def visit(
        self, route: str, headers: Mapping[str, str], timeout_s: float | None = None
    ) -> Iterator[Visit]:
        with self.observer.request(route, headers) as observed:
            self.check_open()
            key = self.gate.admit(headers, Role.CALLER)
            priority = headers.get("x-dpmesh-priority", "interactive").lower()
            tenant = headers.get("x-dpmesh-tenant", "").encode(errors="replace").decode()
            if key:
                priority, tenant = "batch" if key.batch_only else priority, key.tenant
            if text := headers.get("x-dpmesh-timeout"):
                timeout_s = _seconds(text)
            with self.gate.counting(key):
                self.open_requests += 1
                self.empty.clear()
                visit = Visit(observed, self, priority, tenant, timeout_s)
                try:
                    yield visit
                finally:
                    self.held_bytes -= visit.held_bytes
                    self.open_requests -= 1
                    if not self.open_requests:
                        self.empty.set()


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT_S:
        raise MeshError(
            INVALID_REQUEST, f"x-dpmesh-timeout must be seconds, above 0 and up to {_MAX_TIMEOUT_S}"
        )
    return seconds
