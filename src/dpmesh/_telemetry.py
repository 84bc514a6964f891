"""Sets up OpenTelemetry for the servers, from the standard OTEL_* variables."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dpmesh._errors import MeshError, UsageError, grpc_status, reason_name

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter
    from opentelemetry.sdk.resources import Resource

SERVER_FAULTS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_W3C = TraceContextTextMapPropagator()


def start_span(
    tracer: trace.Tracer,
    name: str,
    parent: Mapping[str, str],
    attributes: Mapping[str, str | int] | None = None,
    kind: trace.SpanKind = trace.SpanKind.SERVER,
) -> trace.Span:
    """Continues the trace in `parent`, which is headers, metadata or a proto's trace_context."""
    if "traceparent" in parent:
        return tracer.start_span(name, _W3C.extract(parent), kind, attributes)
    if type(tracer) is trace.NoOpTracer:
        return trace.INVALID_SPAN
    return tracer.start_span(name, None, kind, attributes)


def start_rpc_span(
    tracer: trace.Tracer,
    method: str,
    parent: Mapping[str, str],
    attributes: Mapping[str, str | int] | None = None,
) -> trace.Span:
    """Starts the span of one request to `method`. Its status is OK unless another is recorded."""
    span = start_span(tracer, method, parent, attributes)
    if span.is_recording():
        span.set_attributes({"rpc.system.name": "grpc", "rpc.method": method, "rpc.status_code": "OK"})
    return span


def trace_context(span: trace.Span | None = None) -> dict[str, str]:
    """What the next hop needs in order to continue from `span`, or else from the current one."""
    carrier: dict[str, str] = {}
    if (span := span or trace.get_current_span()) is not trace.INVALID_SPAN:
        _W3C.inject(carrier, trace.set_span_in_context(span))
    return carrier


def record_error(span: trace.Span, error: MeshError) -> None:
    """Records how an RPC ended. It leaves out the message, which can quote the prompt."""
    span.set_attribute("rpc.status_code", code := grpc_status(error))
    record_outcome(span, reason_name(error), failed=code in SERVER_FAULTS)


def record_outcome(span: trace.Span, outcome: str, *, failed: bool) -> None:
    """By OpenTelemetry's conventions, a server's span has not failed if the fault was its caller's."""
    span.set_attribute("dpmesh.outcome", outcome)
    if failed:
        span.set_attribute("error.type", outcome)
        span.set_status(trace.StatusCode.ERROR)


def record_cancel(span: trace.Span) -> trace.Span:
    span.set_attribute("rpc.status_code", "CANCELLED")
    return span


@contextmanager
def tracing(service: str) -> Iterator[trace.Tracer]:
    """A tracer that only passes context on, unless an exporter is configured."""
    exporter = _exporter("TRACES", "trace_exporter", "SpanExporter")
    if exporter is None:
        yield trace.NoOpTracer()
        return
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=_resource(service), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("dpmesh")
    finally:
        provider.shutdown()


@contextmanager
def metering(service: str) -> Iterator["Meter"]:
    """A meter that does nothing, unless an exporter is configured."""
    from opentelemetry.metrics import NoOpMeter

    exporter = _exporter("METRICS", "metric_exporter", "MetricExporter")
    if exporter is None:
        yield NoOpMeter("dpmesh")
        return
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    reader = PeriodicExportingMetricReader(exporter)
    provider = MeterProvider([reader], _resource(service), shutdown_on_exit=False)
    try:
        yield provider.get_meter("dpmesh")
    finally:
        provider.shutdown()


def _resource(service: str) -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # The id keeps apart the counts of a shim's workers.
    own = {"service.name": service, "service.instance.id": str(uuid4()), "host.name": socket.gethostname()}
    return Resource.create(own).merge(OTELResourceDetector().detect())


def _otlp_setting(signal: str, name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(signal: str, module: str, suffix: str) -> Any:
    variable = f"OTEL_{signal}_EXPORTER"
    kind = os.environ.get(variable, "").lower() or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "none")
    if kind in ("none", "prometheus"):
        return None
    if kind == "console":
        sdk_module = {"TRACES": "trace", "METRICS": "metrics"}[signal]
        return getattr(import_module(f"opentelemetry.sdk.{sdk_module}.export"), f"Console{suffix}")()
    if kind != "otlp":
        raise UsageError(f"{variable} is {kind!r}; dpmesh supports otlp, console and none")
    protocol = _otlp_setting(signal, "PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise UsageError(f"the OTLP protocol is {protocol!r}; dpmesh supports grpc and http/protobuf")
    package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
    return getattr(import_module(f"{package}.{module}"), f"OTLP{suffix}")()
