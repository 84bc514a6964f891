"""Gives each request its span, its measurements and its log line, by OpenTelemetry's conventions."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Self

from aiohttp import web
from opentelemetry import trace
from opentelemetry.metrics import Meter, NoOpMeter

from dpmesh import _errors, _logs, _telemetry
from dpmesh._errors import MeshError
from dpmesh._routes import ROUTES
from dpmesh.client._calls.call import Call
from dpmesh.client._calls.split import SplitCall
from dpmesh.client._control import Control
from dpmesh.client._health import move_name
from dpmesh.client._shim.metrics.gauges import Gauges
from dpmesh.client._shim.metrics.instruments import Metrics
from dpmesh.client._shim.usage import TenantUsages
from dpmesh.v1.error_pb2 import REPLICA_REFUSED
from dpmesh.v1.scheduler_pb2 import AssignRequest

_log = logging.getLogger(__name__)
MAX_MODEL_LABELS = 256
_REFRESH_INTERVAL_S = 5.0

_RPC_ROUTE, _RPC_METHOD = "Generate", "dpmesh.v1.Inference/Generate"
_PROVIDER = "dpmesh"
_OPERATIONS = {route.path: route.operation for route in ROUTES.values()} | {_RPC_ROUTE: "text_completion"}
# The others are refusals, which can come by the thousand each second.
_LOGGED_OUTCOMES = frozenset({"internal", "replica_lost", "timed_out", "reader_too_slow", "quarantined"})

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
# The conventions' own buckets, continued upwards for long answers and long queues.
_DURATIONS = tuple(0.01 * 2**power for power in range(17))
_FIRST_TOKENS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 90)
_CALLS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 90, 300)


class Observed:
    """What the shim has seen of one request so far. Leaving its `with` block reports it."""

    model = request_id = replica_id = ""
    first_output_s: float | None = None
    streamed = False
    outcome = "ok"
    grpc_code = "OK"
    http_status = 0  # none has gone out

    def __init__(self, observer: "Observer", route: str, method: str, span: trace.Span) -> None:
        self._observer = observer
        self.route = route
        self.method = method
        self.span = span
        self.operation = _OPERATIONS.get(route, "")
        self.started_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MeshError):
            self.failed(error)
        elif isinstance(error, asyncio.CancelledError | ConnectionError):
            self.outcome, self.grpc_code = "cancelled", "CANCELLED"
        elif isinstance(error, web.HTTPClientError):
            self.outcome, self.http_status = "invalid_request", error.status
        elif error:
            self.outcome, self.grpc_code, self.http_status = "internal", "UNKNOWN", 500
        self._observer.finish(self)

    def asked(self, model: str, request_id: str, *, chat: bool = False) -> None:
        """`request_id` is the one that the caller sees. `chat` tells the two kinds of Generate apart."""
        self.model, self.request_id = model, request_id
        if chat:
            self.operation = "chat"

    def began(self, call: Call | SplitCall) -> None:
        self.first_output_s = time.monotonic() - self.started_at
        self.replica_id = call.replica_id
        self.streamed = self.route == _RPC_ROUTE or call.content_type.startswith("text/event-stream")
        self.answered(call.status)

    def answered(self, http_status: int) -> None:
        self.http_status = http_status
        if http_status >= 400:
            self.outcome = "invalid_request" if http_status < 500 else "internal"

    def failed(self, error: MeshError) -> None:
        self.outcome, self.grpc_code = _errors.reason_name(error), _errors.grpc_status(error)
        if not self.streamed:
            self.http_status = _errors.http_status(error)


class Observer:
    """The shim's instruments, which turn each observed request into metrics, a span and a log line."""

    def __init__(self, control: Control, tracer: trace.Tracer, meter: Meter) -> None:
        self._tracer = tracer
        self._pushes = not isinstance(meter, NoOpMeter)
        self._models: set[str] = set()
        self.metrics = metrics = Metrics(meter)
        self.gauges = Gauges(control, metrics)
        self.usages = TenantUsages(metrics)
        self._duration = metrics.seconds(
            "dpmesh.request.duration", "Whole requests", ("route", "model", "outcome"), _SECONDS
        )
        self._first_output = metrics.seconds(
            "dpmesh.request.time_to_first_output",
            "From arrival to the first part of the answer",
            ("route", "model"),
            _SECONDS,
        )
        self._failed_attempts = metrics.counter(
            "dpmesh.request.failed_attempts", "Tries that a replica refused or failed", ("model", "reason")
        )
        self._moves = metrics.counter(
            "dpmesh.request.moves",
            "Running requests that went to another replica, hand-overs included",
            ("model", "reason"),
        )
        keys = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model")
        self._gen_ai_duration = metrics.seconds(
            "gen_ai.server.request.duration", "Whole requests to a model", (*keys, "error.type"), _DURATIONS
        )
        self._first_token = metrics.seconds(
            "gen_ai.server.time_to_first_token", "For streams that succeeded", keys, _FIRST_TOKENS
        )
        self._call_duration = metrics.seconds(
            "rpc.server.call.duration",
            "Whole gRPC calls",
            ("rpc.system.name", "rpc.method", "rpc.status_code", "error.type"),
            _CALLS,
        )

    def request(self, route: str, parent: Mapping[str, str], method: str) -> Observed:
        name = _RPC_METHOD if route == _RPC_ROUTE else f"{method} {route}"
        return Observed(self, route, method, _telemetry.start_span(self._tracer, name, parent))

    def attempt_failed(self, ask: AssignRequest, replica_id: str, error: MeshError) -> None:
        """A replica that is killed exports no span, so this one shows where the request was."""
        reason = _errors.reason_name(error)
        self._failed_attempts(1, (self._label(ask.model, is_served=True), reason))
        attributes = {"dpmesh.replica.id": replica_id, "error.type": reason}
        span = _telemetry.start_span(
            self._tracer, "attempt failed", ask.trace_context, attributes, trace.SpanKind.INTERNAL
        )
        span.set_status(trace.StatusCode.ERROR)
        span.end()
        level = logging.DEBUG if error.reason == REPLICA_REFUSED else logging.WARNING
        about = _logs.about(
            ask.request_id.rpartition(" ")[2], span, model=ask.model, replica=replica_id, outcome=reason
        )
        _log.log(level, "attempt failed", extra=about)

    def moved(self, ask: AssignRequest) -> None:
        reason = move_name(ask.move.reason)
        self._moves(1, (self._label(ask.model, is_served=True), reason))
        attributes = {"dpmesh.replica.id": ask.move.replica_id, "dpmesh.move.reason": reason}
        _telemetry.start_span(
            self._tracer, "moved", ask.trace_context, attributes, trace.SpanKind.INTERNAL
        ).end()

    def finish(self, seen: Observed) -> None:
        duration_s, first_s = time.monotonic() - seen.started_at, seen.first_output_s
        model = self._label(seen.model, is_served=first_s is not None)
        error_type = "" if seen.outcome == "ok" else seen.outcome
        self._duration(duration_s, (seen.route, model, seen.outcome))
        if first_s is not None:
            self._first_output(first_s, (seen.route, model))
        if seen.operation:
            self._gen_ai_duration(duration_s, (seen.operation, _PROVIDER, model, error_type))
            if first_s is not None and seen.streamed and not error_type:
                self._first_token(first_s, (seen.operation, _PROVIDER, model))
        if seen.route == _RPC_ROUTE:
            self._call_duration(duration_s, ("grpc", _RPC_METHOD, seen.grpc_code, error_type))
        if seen.span.is_recording():
            _end_span(seen, model)
        level = logging.WARNING if seen.outcome in _LOGGED_OUTCOMES else logging.DEBUG
        if _log.isEnabledFor(level):
            fields = {"route": seen.route, "model": model, "replica": seen.replica_id}
            times = {"first_output_s": first_s and round(first_s, 4), "duration_s": round(duration_s, 4)}
            about = _logs.about(seen.request_id, seen.span, **fields, outcome=seen.outcome, **times)
            _log.log(level, "request ended", extra=about)

    def _label(self, model: str, *, is_served: bool) -> str:
        """A name becomes a label only once a replica has shown that it is real."""
        if model not in self._models:
            if not is_served:
                return ""
            if len(self._models) >= MAX_MODEL_LABELS:
                return "_OTHER"
            self._models.add(model)
        return model

    async def keep_fresh(self) -> None:
        """Refreshes the gauges for an exporter that pushes. A scrape refreshes them for itself."""
        while self._pushes:
            await self.gauges.refresh()
            await asyncio.sleep(_REFRESH_INTERVAL_S)


def _end_span(seen: Observed, model: str) -> None:
    span = seen.span
    attributes: dict[str, str | float | None] = {
        "dpmesh.request.id": seen.request_id,
        "dpmesh.replica.id": seen.replica_id,
        "gen_ai.request.model": model,
    }
    if seen.route == _RPC_ROUTE:
        attributes |= {"rpc.system.name": "grpc", "rpc.method": _RPC_METHOD}
        attributes["rpc.status_code"] = seen.grpc_code
    else:
        attributes |= {"http.request.method": seen.method, "http.route": seen.route}
        attributes["http.response.status_code"] = seen.http_status
    if seen.operation:
        span.update_name(f"{seen.operation} {model}".rstrip())
        attributes |= {"gen_ai.operation.name": seen.operation, "gen_ai.provider.name": _PROVIDER}
        if seen.streamed:
            attributes["gen_ai.request.stream"] = True
            attributes["gen_ai.response.time_to_first_chunk"] = seen.first_output_s
    span.set_attributes({key: value for key, value in attributes.items() if value})
    failed = seen.grpc_code in _telemetry.SERVER_FAULTS or seen.http_status >= 500
    _telemetry.record_outcome(span, seen.outcome, failed=failed)
    span.end()
