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
from dpmesh.v1.error_pb2 import INVALID_REQUEST, SHUTTING_DOWN
from dpmesh.v1.replica_pb2 import Start

_MAX_TIMEOUT_S = 7 * 24 * 3600


@dataclass(slots=True)
class Visit:
    observed: Observed
    _router: Router
    _priority: str
    _tenant: str
    _timeout_s: float | None

    @asynccontextmanager
    async def call(self, model: str, start: Start) -> AsyncIterator[Call]:
        calling = self._router.call(
            model, start, self._timeout_s, priority=self._priority, tenant=self._tenant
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
        self.open_requests = 0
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
                try:
                    yield Visit(observed, self.router, priority, tenant, timeout_s)
                finally:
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
