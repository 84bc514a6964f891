"""The shim's /metrics: the conventions' labels, their bounds, and a scheduler that is away."""

import asyncio

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from dpmesh.scheduler._rpc.monitor import MonitorService
from dpmesh.v1.inference_pb2 import GenerateRequest
from tests.support.caller import CHAT, COMPLETIONS, HELLO
from tests.support.local import FAST
from tests.support.waiting import until


async def scrape(caller, name, *keys):
    """Each of a metric's values, by these of its labels."""
    async with caller.http.get(f"{caller.url}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {tuple(sample.labels[key] for key in keys): sample.value for sample in samples}


async def until_counted(caller, requests):
    async def counted():
        counts = await scrape(caller, "dpmesh_request_duration_seconds_count", "route", "model", "outcome")
        return sum(counts.values()) == requests

    await until(counted)


async def test_requests_are_counted_by_the_genai_and_rpc_conventions(mesh):
    caller = await mesh.start(*FAST)
    await caller.events(CHAT, model="m", messages=HELLO, max_tokens=2)
    await caller.json(COMPLETIONS, model="m", prompt="Once", max_tokens=2)
    async with caller.post(COMPLETIONS, model="m", prompt="Once", max_tokens=10**7) as response:
        assert response.status == 400
    assert [r async for r in caller.stub.Generate(GenerateRequest(model="m", chat={"messages": HELLO}))]
    with pytest.raises(grpc.aio.AioRpcError):
        await caller.stub.Generate(GenerateRequest(model="invented", text="Once")).read()
    await until_counted(caller, 5)

    keys = ("gen_ai_operation_name", "gen_ai_request_model")
    assert await scrape(caller, "gen_ai_server_request_duration_seconds_count", *keys, "error_type") == {
        ("chat", "m", ""): 2,
        ("text_completion", "m", ""): 1,
        ("text_completion", "m", "invalid_request"): 1,
        ("text_completion", "", "model_not_found"): 1,
    }
    assert await scrape(caller, "gen_ai_server_time_to_first_token_seconds_count", *keys) == {
        ("chat", "m"): 2
    }
    assert await scrape(
        caller, "rpc_server_call_duration_seconds_count", "rpc_method", "rpc_status_code"
    ) == {
        ("dpmesh.v1.Inference/Generate", "OK"): 1,
        ("dpmesh.v1.Inference/Generate", "NOT_FOUND"): 1,
    }


async def test_the_models_that_become_labels_are_bounded(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.observer.MAX_MODEL_LABELS", 1)
    caller = await mesh.start(*FAST)
    await mesh.add_replica(*FAST, model="second")
    for model in ("m", "second", "m"):
        await caller.json(COMPLETIONS, model=model, prompt="Once", max_tokens=1)
    await until_counted(caller, 3)
    assert await scrape(caller, "dpmesh_request_duration_seconds_count", "model") == {
        ("m",): 2,
        ("_OTHER",): 1,
    }


async def test_a_scheduler_that_is_frozen_or_gone_takes_only_the_fleets_gauges_with_it(mesh, monkeypatch):
    frozen = False

    async def get_overview(self, request, context):
        return await (asyncio.Future() if frozen else answer(self, request, context))

    answer = MonitorService.GetOverview
    monkeypatch.setattr(MonitorService, "GetOverview", get_overview)
    caller = await mesh.start(*FAST)
    await caller.json(COMPLETIONS, prompt="Once", max_tokens=1)

    async def wants_one():
        return await scrape(caller, "dpmesh_model_wanted_replicas", "model") == {("m",): 1}

    await until(wants_one)
    assert await scrape(caller, "dpmesh_scheduler_up") == {(): 1}
    assert await scrape(caller, "dpmesh_model_ready_replicas", "model") == {("m",): 1}

    frozen = True
    monkeypatch.setattr("dpmesh.client._shim.metrics.gauges.ANSWER_LIMIT_S", 0.05)
    assert await scrape(caller, "dpmesh_scheduler_up") == {(): 0}
    await mesh.scheduler_part.aclose()
    assert await scrape(caller, "dpmesh_model_ready_replicas", "model") == {}
    await until_counted(caller, 1)
