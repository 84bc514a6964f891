"""The shim's span and measurements for each request, and the fleet's gauges."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace
from opentelemetry.metrics import Meter, Observation

from dpmesh import _errors, _telemetry
from dpmesh._errors import MeshError
from dpmesh.client._call import Call
from dpmesh.client._client import Client
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus

_REFRESH_INTERVAL_S = 5.0  # for exporters that push; a scrape refreshes for itself
_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)

_MODEL_GAUGES: dict[str, tuple[str, Callable[[ModelStatus], float]]] = {
    "utilization_percent": ("Mean use of the ready replicas' fullest resource", lambda m: m.utilization),
    "ready_replicas": ("Replicas that take requests", lambda m: m.ready_replicas),
    "queued_requests": ("Requests in the scheduler's queue", lambda m: m.queued_requests),
    "queued_tokens": ("Prompt tokens not yet prefilled, queue included", lambda m: m.queued_tokens),
}
_REPLICA_GAUGES: dict[str, tuple[str, Callable[[ReplicaStatus], float]]] = {
    "queued_tokens": ("Prompt tokens not yet prefilled", lambda r: r.load.queued_tokens),
    "free_blocks": ("KV cache blocks that no sequence holds", lambda r: r.load.free_blocks),
    "seq_headroom": ("Room left under max_num_seqs", lambda r: r.load.seq_headroom),
    "running": ("Sequences in the batch", lambda r: r.load.running),
    "restarts": ("Times that its supervisor has launched it again", lambda r: r.restarts),
}


@dataclass(slots=True)
class Observed:
    span: trace.Span
    labels: dict[str, str]
    started_at: float = field(default_factory=time.monotonic)
    first_output_s: float | None = None
    outcome: str = "ok"

    def began(self, model: str, request_id: str, call: Call) -> None:
        """The model becomes a label only here, once a replica has shown that the name is real."""
        self.first_output_s = time.monotonic() - self.started_at
        self.labels["model"] = model
        self.span.set_attributes(
            {
                "gen_ai.request.model": model,
                "dpmesh.request.id": request_id,
                "dpmesh.replica.id": call.replica_id,
            }
        )
        if call.status >= 400:
            self.outcome = "invalid_request" if call.status < 500 else "internal"
            self.span.set_attribute("error.type", self.outcome)

    def failed(self, error: MeshError) -> None:
        self.outcome = _errors.reason_name(error)
        _telemetry.record_error(self.span, error)


class Observer:
    def __init__(self, client: Client, tracer: trace.Tracer, meter: Meter) -> None:
        self._client = client
        self._tracer = tracer
        self._models: list[ModelStatus] = []
        self._replicas: list[ReplicaStatus] = []
        self._duration = meter.create_histogram(
            "dpmesh.request.duration", "s", "Whole requests", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self._first_output = meter.create_histogram(
            "dpmesh.request.time_to_first_output",
            "s",
            "From arrival to the first part of the answer",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        _gauges(meter, "model", _MODEL_GAUGES, lambda: [(m, {"model": m.model}) for m in self._models])
        _gauges(
            meter,
            "replica",
            _REPLICA_GAUGES,
            lambda: [(r, {"model": r.info.models[0], "replica": r.info.id}) for r in self._replicas],
        )

    @contextmanager
    def request(self, route: str, parent: Mapping[str, str]) -> Iterator[Observed]:
        span = _telemetry.start_span(self._tracer, f"shim {route}", parent)
        observed = Observed(span, {"route": route, "model": ""})
        try:
            yield observed
        except MeshError as error:
            observed.failed(error)
            raise
        except (asyncio.CancelledError, ConnectionError):
            observed.outcome = "cancelled"
            raise
        finally:
            span.end()
            if observed.first_output_s is not None:
                self._first_output.record(observed.first_output_s, observed.labels)
            labels = {**observed.labels, "outcome": observed.outcome}
            self._duration.record(time.monotonic() - observed.started_at, labels)

    async def refresh(self) -> None:
        try:
            self._models, self._replicas = await self._client.status(), await self._client.replicas()
        except MeshError:
            self._models, self._replicas = [], []

    async def keep_fresh(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_REFRESH_INTERVAL_S)


def _gauges(
    meter: Meter,
    subject: str,
    gauges: Mapping[str, tuple[str, Callable[[Any], float]]],
    rows: Callable[[], Iterable[tuple[Any, dict[str, str]]]],
) -> None:
    for name, (description, read) in gauges.items():

        def observe(_options: object, read: Callable[[Any], float] = read) -> list[Observation]:
            return [Observation(read(row), labels) for row, labels in rows()]

        meter.create_observable_gauge(f"dpmesh.{subject}.{name}", [observe], description=description)
