"""Traces, as an OTLP collector receives them."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from dpmesh.v1.inference_pb2 import GenerateRequest
from tests.support.caller import CHAT
from tests.support.processes import sim_up
from tests.support.waiting import until


class Collector:
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            service = next(a.value.string_value for a in group.resource.attributes if a.key == "service.name")
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return otlp.ExportTraceServiceResponse()


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.mark.slow
async def test_one_trace_runs_from_the_caller_through_shim_scheduler_and_replica(collector):
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    http_trace, grpc_trace, callers_span = "a1" * 16, "b2" * 16, "c3" * 8
    with sim_up("--sim-speed", 50, env=env) as up:
        async with up.calling() as caller:
            headers = {"traceparent": f"00-{http_trace}-{callers_span}-01"}
            body = {"messages": [{"role": "user", "content": "a secret"}]}
            async with caller.http.post(up.url + CHAT, json=body, headers=headers) as response:
                assert response.status == 200
            metadata = [("traceparent", f"00-{grpc_trace}-{callers_span}-01")]
            assert [
                r async for r in caller.stub.Generate(GenerateRequest(text="a secret"), metadata=metadata)
            ]
            await until(lambda: len(collector.spans) == 6)
    for trace_id in (http_trace, grpc_trace):
        spans = {service: span for service, span in collector.spans if span.trace_id.hex() == trace_id}
        shim = spans.pop("dpmesh-shim")
        assert shim.parent_span_id.hex() == callers_span
        parents = {service: span.parent_span_id for service, span in spans.items()}
        assert parents == {"dpmesh-scheduler": shim.span_id, "dpmesh-replica": shim.span_id}
    assert "secret" not in str(collector.spans)
