"""Takes a request on either port through the key's limits, the size limits and the drain."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from dpmesh._errors import MeshError, invalid
from dpmesh._net.gate import Gate, too_many_requests
from dpmesh.client._calls.call import Call, calling
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.split import SplitCall, spread
from dpmesh.client._calls.starts import too_large
from dpmesh.client._shim.counters import OPEN_REQUESTS, Counters, cell_of
from dpmesh.client._shim.observer import Observed, Observer
from dpmesh.client._shim.usage import TokenQuota
from dpmesh.v1.error_pb2 import QUEUE_FULL, SHUTTING_DOWN, TIMED_OUT
from dpmesh.v1.operations_pb2 import ApiKey, Route
from dpmesh.v1.replica_pb2 import Start

MAX_HELD_BYTES = 2 << 30  # of all open requests together, in each worker
_MAX_TIMEOUT_S = 7 * 24 * 3600


@dataclass(slots=True)
class AdmittedRequest:
    """A request that the shim has let in, with its priority, its tenant and the memory that it holds."""

    observed: Observed
    _admission: "ShimAdmission"
    _priority: str
    _tenant: str
    _timeout_s: float | None
    _quota_key: ApiKey | None
    held_bytes: int = 0
    order: int = 0  # AssignRequest.order

    def hold(self, size_bytes: int) -> None:
        """Counts more of the request's body against the limits."""
        admission = self._admission
        self.held_bytes += size_bytes
        admission.held_bytes += size_bytes
        if self.held_bytes > admission.max_request_bytes:
            raise too_large(admission.max_request_bytes)
        if admission.held_bytes > MAX_HELD_BYTES:
            raise MeshError(QUEUE_FULL, f"the shim holds its limit of {MAX_HELD_BYTES >> 30} GiB of requests")

    @asynccontextmanager
    async def call(
        self, model: str, start: Start, callers_id: str = "", only: Route | None = None
    ) -> AsyncIterator[Call | SplitCall]:
        self.observed.asked(model, callers_id or start.request_id, chat=start.generate.HasField("chat"))
        begun = calling(
            self._admission.router,
            model,
            start,
            self._timeout_s,
            priority=self._priority,
            order=self.order,
            tenant=self._tenant,
            callers_id=callers_id,
            only=only,
        )
        admission, runs, estimate = self._admission, start.demand.sequences > 0, start.demand.prompt_tokens
        if key := runs and self._quota_key:
            admission.quota.take(key, estimate)
        call, was_refused = None, False
        try:
            async with spread(admission.router, model, start, begun) as call:
                self.observed.began(call)
                yield call
        except MeshError as error:
            was_refused = call is None and error.reason != TIMED_OUT
            raise
        finally:
            if runs and call and call.usage and call.status < 400:
                admission.observer.usages.add(self._tenant, call.usage)
            if key:
                admission.quota.settle(
                    key, (0 if was_refused else _tokens_used(call, start, estimate)) - estimate
                )


class ShimAdmission:
    """Admits or refuses requests for both of a shim's ports, and counts them while they are open."""

    def __init__(
        self, router: Router, gate: Gate, observer: Observer, counters: Counters, max_request_bytes: int
    ) -> None:
        self.router = router
        self.gate = gate
        self.observer = observer
        self.max_request_bytes = max_request_bytes
        self.counters = counters
        self.quota = TokenQuota(counters)
        self.stopping = False
        self.leaving = False  # it still answers, and another shim takes the new connections
        self.held_bytes = 0
        self.empty = asyncio.Event()
        self.empty.set()

    @property
    def is_open(self) -> bool:
        return not self.stopping and not self.counters.is_draining()

    def check_open(self) -> None:
        if not self.is_open:
            raise MeshError(SHUTTING_DOWN, "this shim is draining, and takes no new requests")

    @contextmanager
    def admit(
        self,
        route: str,
        headers: Mapping[str, str],
        key: ApiKey | None,
        timeout_s: float | None = None,
        *,
        method: str = "POST",
    ) -> Iterator[AdmittedRequest]:
        with self.observer.request(route, headers, method) as observed:
            priority = headers.get("x-dpmesh-priority", "interactive").lower()
            tenant = headers.get("x-dpmesh-tenant", "").encode(errors="replace").decode()
            if key:
                priority, tenant = "batch" if key.batch_only else priority, key.tenant
            if text := headers.get("x-dpmesh-timeout"):
                timeout_s = _seconds(text)
            quota_key = key if key and key.tokens_per_minute else None
            admitted = AdmittedRequest(observed, self, priority, tenant, timeout_s, quota_key)
            cells = (OPEN_REQUESTS, cell_of(key.digest)) if key else (OPEN_REQUESTS,)
            for cell in cells:  # before the checks, so that no other worker's check or drain misses it
                self.counters.add(cell, 1)
            self.empty.clear()
            try:
                self.check_open()
                if key and self.counters.total(cells[-1]) > key.max_requests:
                    raise too_many_requests(key)
                yield admitted
            finally:
                self.held_bytes -= admitted.held_bytes
                for cell in cells:
                    self.counters.add(cell, -1)
                if not self.counters.own[OPEN_REQUESTS]:
                    self.empty.set()


def _tokens_used(call: Call | SplitCall | None, start: Start, estimate: int) -> int:
    """An answer that was cut short has no usage. Its prompt counts as estimated, and each part as a token."""
    if call is None:
        return estimate if start.HasField("lease") else 0
    if call.status >= 400:
        return 0
    return (call.usage.prompt or estimate) + call.usage.output if call.usage else estimate + call.parts


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT_S:
        raise invalid(f"x-dpmesh-timeout must be seconds, above 0 and up to {_MAX_TIMEOUT_S}")
    return seconds
