"""Traces and metrics as an OTLP collector receives them, and the logs that go with them."""

import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from dpmesh import _logs
from dpmesh._errors import UsageError
from dpmesh.v1.inference_pb2 import GenerateRequest
from tests.support.caller import CHAT
from tests.support.processes import THIS_BIN, running, sim_up
from tests.support.waiting import until

CALLERS_SPAN = "c3" * 8
EXCHANGE = "dpmesh.v1.Replica/Exchange"
SECRET = [{"role": "user", "content": "a secret"}]


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


class Collector:
    def __init__(self):
        self.spans, self.metrics = [], {}

    def take_spans(self, request, context):
        for group in request.resource_spans:
            service = attributes(group.resource)["service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def take_metrics(self, request, context):
        scopes = [scope for group in request.resource_metrics for scope in group.scope_metrics]
        self.metrics |= {metric.name: metric for scope in scopes for metric in scope.metrics}
        return metrics_service_pb2.ExportMetricsServiceResponse()

    def names(self, trace_id):
        return {span.name for _, span in self.spans if span.trace_id.hex() == trace_id}

    async def trace(self, trace_id, count):
        """The shim's span, and those under it in order of their start."""

        def arrived():
            spans = [(service, span) for service, span in self.spans if span.trace_id.hex() == trace_id]
            return len(spans) >= count and sorted(spans, key=lambda pair: pair[1].start_time_unix_nano)

        (service, root), *children = await until(arrived)
        assert (service, root.parent_span_id.hex()) == ("dpmesh-shim", CALLERS_SPAN)
        assert {span.parent_span_id for _, span in children} == {root.span_id}
        return root, children


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    spans, metrics = (SimpleNamespace(Export=take) for take in (collector.take_spans, collector.take_metrics))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(spans, server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
    collector.env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
    }
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def up(collector):
    """Its one replica is slow, so that a long answer outlasts any test."""
    env = collector.env | {"DPCTL_LOG_FORMAT": "json", "DPCTL_LOG_LEVEL": "debug"}
    with sim_up("--sim-speed", 0.02, env=env) as up:
        yield up
        assert "secret" not in f"{collector.spans} {collector.metrics} {up.logs()}"


def parent(trace_id):
    return {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-01"}


@pytest.mark.slow
async def test_a_grpc_call_has_spans_and_metrics_by_the_conventions(up, collector):
    async with up.calling() as caller:
        request = GenerateRequest(model="m", text="a secret", sampling={"max_tokens": 1})
        assert [r async for r in caller.stub.Generate(request, metadata=[*parent("b2" * 16).items()])]
    root, children = await collector.trace("b2" * 16, 3)
    assert root.name == "text_completion m"
    calls = [attributes(span) for span in (root, *(span for _, span in children))]
    assert [(call["rpc.system.name"], call["rpc.method"], call["rpc.status_code"]) for call in calls] == [
        ("grpc", "dpmesh.v1.Inference/Generate", "OK"),
        ("grpc", "dpmesh.v1.Scheduler/Assign", "OK"),
        ("grpc", EXCHANGE, "OK"),
    ]
    wanted = {"gen_ai.server.time_to_first_token", "rpc.server.call.duration", "dpmesh.model.ready_replicas"}
    await until(lambda: wanted <= collector.metrics.keys())
    points = collector.metrics["gen_ai.server.time_to_first_token"].histogram.data_points
    assert {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "dpmesh",
        "gen_ai.request.model": "m",
    } in map(attributes, points)


@pytest.mark.slow
async def test_a_stream_whose_replica_is_killed_has_one_trace_and_logs_that_name_it(up, collector):
    trace_id, body = "a1" * 16, {"model": "m", "messages": SECRET, "stream": True, "max_tokens": 1000}
    flags = ["--engine=sim", "--sim-speed=100", "--replica-id=spare", f"--scheduler={up.scheduler}"]
    async with up.calling() as caller:
        (first,) = await caller.ready()
        headers = parent(trace_id) | {"x-request-id": "mine"}
        async with caller.http.post(up.url + CHAT, json=body, headers=headers) as response:
            await response.content.readline()
            with running(THIS_BIN / "dpctl", "replica", "m", *flags, env=collector.env):
                await caller.until_ready(2)
                os.kill(first.info.pid, signal.SIGKILL)
                assert (await response.read()).endswith(b"data: [DONE]\n\n")
                await until(lambda: {"chat m", EXCHANGE} <= collector.names(trace_id))
    root, children = await collector.trace(trace_id, 5)

    assert (root.name, root.status.code) == ("chat m", root.status.STATUS_CODE_UNSET)
    expected = {
        "gen_ai.operation.name": "chat",
        "dpmesh.request.id": "mine",
        "http.response.status_code": 200,
    }
    assert expected.items() <= attributes(root).items()
    steps = [(service, span.name, attributes(span)["dpmesh.replica.id"]) for service, span in children]
    assert steps[:2] == [
        ("dpmesh-scheduler", "dpmesh.v1.Scheduler/Assign", first.info.id),
        ("dpmesh-shim", "attempt failed", first.info.id),
    ]
    assert steps[-1] == ("dpmesh-replica", EXCHANGE, "spare")
    await until(lambda: "request ended" in up.logs().rpartition("attempt failed")[2])
    lines = [json.loads(line) for line in up.logs().splitlines()]
    own = [line for line in lines if line.get("request_id") == "mine"]
    assert {line["trace_id"] for line in own} == {trace_id}
    assert (own[0]["outcome"], own[-1]["outcome"]) == ("replica_lost", "ok")
    assert own[-1]["span_id"] == root.span_id.hex()


@pytest.mark.slow
async def test_a_move_shows_with_its_reason_in_the_trace_the_metrics_and_explain(up, collector):
    trace_id, body = "b7" * 16, {"model": "m", "messages": SECRET, "stream": True, "max_tokens": 1000}
    flags = ["--engine=sim", "--sim-speed=100", "--replica-id=spare", f"--scheduler={up.scheduler}"]
    async with up.calling() as caller:
        await caller.until_ready(1)
        (first,) = await caller.ready()
        headers = parent(trace_id) | {"x-request-id": "moving"}
        async with caller.http.post(up.url + CHAT, json=body, headers=headers) as response:
            await response.content.readline()
            with running(THIS_BIN / "dpctl", "replica", "m", *flags):
                await caller.until_ready(2)
                await caller.client.drain(first.info.id, now=True)
                assert (await response.read()).endswith(b"data: [DONE]\n\n")
        await caller.client.drain(first.info.id, undo=True)
        metrics = await (await caller.http.get(f"{up.url}/metrics")).text()
    assert 'dpmesh_request_moves_total{model="m",reason="drain"} 1' in metrics
    await until(lambda: {"chat m", "moved"} <= collector.names(trace_id))
    _, children = await collector.trace(trace_id, 4)
    (moved,) = [attributes(span) for _, span in children if span.name == "moved"]
    assert moved == {"dpmesh.replica.id": first.info.id, "dpmesh.move.reason": "drain"}
    assert "since its replica was being emptied" in up.dpctl("explain", "moving").stdout


@pytest.mark.parametrize("formatter", [_logs._Text, _logs._Json])
def test_a_callers_text_cannot_forge_a_log_line(formatter):
    extra = _logs.about("id\n\x1b[2J", trace.INVALID_SPAN, model="m\r\x9b")
    line = formatter().format(logging.makeLogRecord({"msg": "ended", "levelname": "INFO", **extra}))
    assert line.isprintable()
    assert "request_id" in line


def test_a_misspelt_log_setting_is_refused(monkeypatch):
    monkeypatch.setenv("DPCTL_LOG_FORMAT", "jsno")
    with pytest.raises(UsageError, match="DPCTL_LOG_FORMAT is 'jsno'; it must be one of text, json"):
        _logs.configure()


@pytest.mark.slow
async def test_a_callers_mistake_does_not_fail_the_servers_span(up, collector):
    async with up.calling() as caller:
        body = {"model": "m", "messages": SECRET, "max_tokens": 10**9}
        async with caller.http.post(up.url + CHAT, json=body, headers=parent("d4" * 16)) as response:
            assert response.status == 400
        with pytest.raises(grpc.aio.AioRpcError):
            await caller.stub.Generate(
                GenerateRequest(model="unknown", text="a"), metadata=[*parent("e5" * 16).items()]
            ).read()
    for trace_id, count in ("d4" * 16, 3), ("e5" * 16, 2):
        root, children = await collector.trace(trace_id, count)
        assert attributes(root)["dpmesh.outcome"] != "ok"
        for span in root, *(span for _, span in children):
            assert (span.status.code, "error.type" in attributes(span)) == (0, False), span.name
