"""OpenTelemetry for the servers, set up by the standard OTEL_* variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dpmesh._errors import MeshError, UsageError, reason_name

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter
    from opentelemetry.sdk.resources import Resource

_W3C = TraceContextTextMapPropagator()


def start_span(
    tracer: trace.Tracer,
    name: str,
    parent: Mapping[str, str],
    attributes: Mapping[str, str | int] | None = None,
) -> trace.Span:
    """Continues the trace in `parent`, which is headers, metadata or a proto's trace_context."""
    context = _W3C.extract(parent) if parent else None
    return tracer.start_span(name, context, trace.SpanKind.SERVER, attributes)


def trace_context(span: trace.Span | None = None) -> dict[str, str]:
    """What the next hop needs in order to continue from `span`, or else from the current one."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, trace.set_span_in_context(span) if span else None)
    return carrier


def record_error(span: trace.Span, error: MeshError) -> None:
    """Leaves out the message, which can quote the prompt."""
    span.set_attribute("error.type", reason_name(error))
    span.set_status(trace.StatusCode.ERROR)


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
    """A meter that feeds Prometheus's default registry, and an exporter if one is configured."""
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    readers: list[MetricReader] = [PrometheusMetricReader()]
    if exporter := _exporter("METRICS", "metric_exporter", "MetricExporter"):
        readers.append(PeriodicExportingMetricReader(exporter))
    provider = MeterProvider(readers, _resource(service), shutdown_on_exit=False)
    try:
        yield provider.get_meter("dpmesh")
    finally:
        provider.shutdown()


def _resource(service: str) -> "Resource":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    return Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())


def _otlp_setting(signal: str, name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )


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
