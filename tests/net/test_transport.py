"""What every gRPC server and channel does. Also run on the oldest grpcio."""

import asyncio
import time

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from dpmesh._errors import StartError
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._tasks import vital
from dpmesh.client._streams.link import Link
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.waiting import until

PERIOD_S = 1.0  # gRPC's shortest useful keepalive


async def health(address):
    async with grpc.aio.insecure_channel(str(address)) as channel:
        return (await HealthStub(channel).Check(HealthCheckRequest())).status


async def test_every_server_has_health_and_reflection(mesh):
    await mesh.start()
    servers = {"Scheduler": mesh.scheduler, "Inference": mesh.shim.grpc, "Replica": mesh.replicas[0].address}
    for service, address in servers.items():
        assert await health(address) == HealthCheckResponse.SERVING
        async with grpc.aio.insecure_channel(str(address)) as channel:
            asks = [ServerReflectionRequest(list_services="")]
            (answer,) = [a async for a in ServerReflectionStub(channel).ServerReflectionInfo(iter(asks))]
        assert f"dpmesh.v1.{service}" in [found.name for found in answer.list_services_response.service]


async def test_a_drained_replica_reports_that_it_is_not_serving(mesh):
    caller = await mesh.start()
    await caller.client.drain("r0")

    async def not_serving():
        return await health(mesh.replicas[0].address) == HealthCheckResponse.NOT_SERVING

    await until(not_serving)


async def test_a_used_port_is_not_shared(mesh):
    await mesh.start(replicas=0)
    with pytest.raises(StartError, match=f"{mesh.scheduler}: Address already in use"):
        async with transport.serve(mesh.scheduler, {}, Gate(), grace_s=0):
            pass


@pytest.mark.slow
async def test_a_silent_call_survives_ten_keepalive_periods_on_every_hop(mesh, monkeypatch):
    monkeypatch.setattr(transport, "KEEPALIVE_S", PERIOD_S)
    caller = await mesh.start()
    generate = mesh.replicas[0].engine.generate

    async def after_a_silence(request, work):
        await asyncio.sleep(11 * PERIOD_S)
        async for response in generate(request, work):
            yield response

    mesh.replicas[0].engine.generate = after_a_silence
    links = []
    monkeypatch.setattr(Link, "_broken", lambda link, error: links.append(link))
    request = GenerateRequest(text="Once", sampling=SamplingParams(max_tokens=1))

    async def answer(address):
        async with transport.channel(str(address), Credentials()) as channel:
            return [response async for response in InferenceStub(channel).Generate(request)]

    async def with_grpcs_own_server_options():
        """The control: it shows that these pings are enough to get a call dropped."""
        server = grpc.aio.server()
        handler = grpc.unary_unary_rpc_method_handler(never_answer)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("a", {"b": handler})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with transport.channel(f"127.0.0.1:{port}", Credentials()) as channel:
                with pytest.raises(grpc.aio.AioRpcError, match=r"[Tt]oo.many.pings"):
                    await channel.unary_unary("/a/b")(b"", timeout=60)
        finally:
            await server.stop(0)

    async def never_answer(request, context):
        await asyncio.Future()

    watch = caller.client.watch_status()
    await anext(watch)
    routed, direct, _ = await asyncio.gather(
        answer(mesh.shim.grpc), answer(mesh.replicas[0].address), with_grpcs_own_server_options()
    )
    assert routed[-1].usage.completion_tokens == direct[-1].usage.completion_tokens == 1
    assert await anext(watch)
    await watch.aclose()
    assert not links  # a retry would have hidden a dropped stream


async def test_the_failure_of_a_vital_task_ends_its_server():
    async def fail():
        raise KeyError("vital")

    async def server():
        async with vital(fail()):
            await asyncio.Future()

    with pytest.raises(KeyError, match="vital"):
        await asyncio.create_task(server())


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "busy_s"), [(3500, 2), pytest.param(20, 32, marks=pytest.mark.extra)])
async def test_calls_wait_for_a_server_whose_loop_is_busy(calls, busy_s):
    async with transport.serve(Address("127.0.0.1", 0), {}, Gate(), grace_s=0) as server:
        with grpc.insecure_channel(str(server.address)) as channel:
            check = HealthStub(channel).Check
            answers = [check.future(HealthCheckRequest()) for _ in range(calls)]
            time.sleep(busy_s)  # noqa: ASYNC251
            assert await asyncio.to_thread(lambda: {each.code() for each in answers}) == {grpc.StatusCode.OK}
