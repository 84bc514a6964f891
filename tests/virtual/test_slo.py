"""A stated SLO reaches the core and outlives the scheduler, and its attainment is reported."""

import asyncio

import pytest

from dpmesh import MeshError
from dpmesh._config.slo import SloSettings
from dpmesh.client._health import Sight, judge
from dpmesh.v1.spec_pb2 import StatedSlo
from tests.virtual.traffic import ask, serving
from tests.virtual.world import killed, simulate


async def shown(world, host):
    return (await world.run_on(host, lambda client: client.progress("m"))).slo


def change(world, host, **fields):
    return world.run_on(host, lambda client: client.set_slo("m", **fields))


def test_a_change_reaches_the_standby_through_a_replica_that_has_no_supervisor():
    async def scenario(world):
        world.add_replica()
        host = await serving(world, 1)
        assert (await shown(world, host)).ttft_s == 7
        with pytest.raises(MeshError, match="tpot_s must be seconds"):
            await change(world, host, tpot_s=float("nan"))
        await change(world, host, tpot_s=0.5)
        assert (await change(world, host, ttft_s="auto")).unsaved
        with killed(world, "scheduler0"):
            await asyncio.sleep(8)
            slo = await shown(world, host)
            assert (slo.stated, slo.tpot_s, slo.ttft_s < 2) == (["tpot_s"], 0.5, True)
            slo = (await change(world, host, reset=True)).slo
            assert (slo.stated, slo.ttft_s) == (["ttft_s"], 7)

    simulate(scenario, schedulers=2, slo=SloSettings(ttft_s=7))


def test_requests_are_judged_by_the_slo_in_force_and_one_that_is_hopeless_adds_no_replica():
    async def scenario(world):
        supervisor = world.add_supervisor(1)
        host = await serving(world, 1)
        world.supervisors[supervisor].model.own_slo.CopyFrom(StatedSlo(tpot_s=0.001))
        await world.run_on(host, lambda client: client.scale("m", min_replicas=1, max_replicas=8))

        async def after(requests):
            for _ in range(requests // 5):
                await asyncio.gather(*(ask(world, host, tokens=30, prompt="Once " * 300) for _ in range(5)))
            await asyncio.sleep(2)
            overview = await world.run_on(host, lambda client: client.overview())
            return overview.models[0], [problem.reason for problem in judge(Sight(overview)).problems]

        await asyncio.sleep(2)
        model, reasons = await after(100)
        assert (reasons, model.wanted_replicas, model.slo.attainment) == (["slo_unattainable"], 1, 0)
        assert model.slo.unattainable.endswith("where TPOT allows 1 ms")
        await change(world, host, tpot_s=1)
        model, reasons = await after(20)
        assert (reasons, model.slo.attainment, model.slo.recent_requests) == ([], 1, 20)
        assert dict(model.slo.verdicts) == {"met": 20, "missed_tpot": 100, "missed_ttft": 0, "refused": 0}

    simulate(scenario)
