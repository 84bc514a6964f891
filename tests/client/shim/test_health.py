"""/health goes by what the shim itself can reach, and waits for no scheduler."""

import asyncio

import pytest
from grpc_health.v1.health import aio as health_service

from dpmesh.scheduler._rpc.monitor import MonitorService
from dpmesh.scheduler._rpc.service import SchedulerService
from tests.support.freezing import freezable
from tests.support.heartbeats import posing, ready
from tests.support.local import FAST
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.health.SCHEDULER_LIMIT_S", 0.05)
    for name in ("SHARED_FOR_S", "SILENCE_LIMIT_S"):
        monkeypatch.setattr(f"dpmesh.client._shim.monitoring.lookout.{name}", 0)


async def until_health(caller, status, words):
    async def says():
        async with caller.http.get(f"{caller.url}/health") as response:
            return response.status == status and words in await response.text()

    await until(says)


async def test_with_no_scheduler_it_is_200_for_as_long_as_one_replica_lives(mesh):
    caller = await mesh.start(*FAST, replicas=2)
    await until_health(caller, 200, '"health": "ok"')
    await caller.client._router.open()
    await until(lambda: len(caller.client._router.directory.routes()) == 2)  # and so the shim's
    await mesh.scheduler_part.aclose()
    for replica in mesh.replicas:
        await until_health(caller, 200, '"health": "stale"')
        await replica.kill()
    async with caller.http.get(f"{caller.url}/health") as response:
        assert response.status == 503
        assert "no_replica_reached" in await response.text()


async def test_it_does_not_wait_for_a_paused_scheduler(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._control._TIMEOUT_S", 3600)
    pauses = (
        freezable(monkeypatch, MonitorService, "GetOverview"),
        freezable(monkeypatch, SchedulerService, "GetStatus"),
    )
    caller = await mesh.start(*FAST)
    await until_health(caller, 200, '"health": "ok"')
    for pause in pauses:
        pause.set()
    async with asyncio.timeout(60):
        await until_health(caller, 200, '"health": "stale"')


async def test_it_is_503_when_only_the_scheduler_reaches_the_replicas(mesh):
    caller = await mesh.start(replicas=0)
    (beyond := ready("a")).info.address = "127.0.0.1:1"
    async with posing(mesh, [beyond]):
        await until_health(caller, 503, "no_replica_reached")


async def test_replicas_that_stay_frozen_count_as_out_of_reach(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._shim.monitoring.lookout.PROBE_LIMIT_S", 0.1)
    frozen = freezable(monkeypatch, health_service.HealthServicer, "Check")
    caller = await mesh.start(*FAST)
    await until_health(caller, 200, "ok")
    frozen.set()
    await until_health(caller, 503, "no_replica_reached")
    frozen.clear()
    await until_health(caller, 200, "ok")
