"""A scheduler that cannot hear or dial healthy replicas fails no request, and a real loss is still told."""

import asyncio

import pytest

from dpmesh._limits import MISSING_LIMIT_S
from dpmesh._process.slot import CRASH_LOOP_EXITS
from dpmesh.client._calls.retries import MAX_LOSSES, MAX_PARDONS
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.replica._engines.sim.launch import open_engine
from dpmesh.scheduler._fleet.endpoint import UNREACHABLE_LIMIT_S
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, NO_REPLICA
from tests.virtual.traffic import ask, errors, serving, steady
from tests.virtual.world import fault, killed, paused, simulate


@pytest.mark.parametrize(("how", "lasts_s"), [("refusing", 3), ("refusing", 40), ("dropping", 15)])
def test_requests_are_served_while_only_the_replicas_are_cut_from_the_scheduler(how, lasts_s):
    async def scenario(world):
        replicas = [world.add_replica(), world.add_replica()]
        async with steady(world, await serving(world, 2)) as answers:
            with fault(world, how, replicas, world.schedulers):
                await asyncio.sleep(lasts_s)
            await asyncio.sleep(7)
        assert not errors(answers)
        assert max(answer.took_s for answer in answers) < 3
        assert answers[-1].leased

    simulate(scenario)


def test_a_client_that_starts_during_the_cut_is_told_of_the_replicas():
    async def scenario(world):
        replica = world.add_replica()
        await serving(world, 1)
        with fault(world, "refusing", [replica], world.schedulers):
            await asyncio.sleep(1)
            answer = await ask(world, world.add_client())
        assert (answer.error, answer.leased) == (None, False)

    simulate(scenario)


@pytest.mark.parametrize("outage", [paused, killed])
def test_a_scheduler_that_returns_long_before_its_replicas_fails_nothing(outage):
    async def scenario(world):
        replica = world.add_replica()
        async with steady(world, await serving(world, 1)) as answers:
            with fault(world, "dropping", [replica], world.schedulers):
                with outage(world, "scheduler0"):
                    await asyncio.sleep(12)
                await asyncio.sleep(8)
        assert not errors(answers)

    simulate(scenario)


def test_queued_requests_wait_for_the_only_replica_while_it_cannot_be_dialled():
    async def scenario(world):
        replica = world.add_replica("--max-num-seqs", 1)
        client = await serving(world, 1)
        tasks = [ask(world, client, tokens=50) for _ in range(13)]
        await asyncio.sleep(0.1)
        with fault(world, "refusing", [client, *world.schedulers], [replica]):
            await asyncio.sleep(1)
        assert not errors(await asyncio.gather(*tasks))

    simulate(scenario)


def test_requests_for_a_replica_that_stays_unreachable_fail_in_the_end():
    async def scenario(world):
        replica = world.add_replica()
        client = await serving(world, 1)
        with fault(world, "refusing", [client, *world.schedulers], [replica]):
            first, second = await ask(world, client), await ask(world, client)
        assert (first.error.reason, second.error.reason) == (NO_REPLICA, NO_REPLICA)
        assert (first.took_s, second.took_s) == pytest.approx((UNREACHABLE_LIMIT_S, 0), abs=3)

    simulate(scenario)


@pytest.mark.parametrize(("cleanly", "wait_s"), [(True, 0), (False, MISSING_LIMIT_S)])
def test_requests_wait_for_a_replica_that_vanished_but_not_for_one_that_said_goodbye(cleanly, wait_s):
    async def scenario(world):
        replica = world.add_replica()
        client = await serving(world, 1)
        world.processes[replica].task.cancel() if cleanly else world.kill(replica)
        await asyncio.sleep(0.5)
        unknown, answer = await ask(world, client, model="other"), await ask(world, client)
        assert (unknown.error.reason, answer.error.reason) == (MODEL_NOT_FOUND, NO_REPLICA)
        assert (unknown.took_s, answer.took_s) == pytest.approx((0, wait_s), abs=2)
        assert world.clients[client]._router.directory.routes() == []

    simulate(scenario)


def test_a_model_at_zero_outlasts_a_break_in_its_supervisors_reports():
    async def scenario(world):
        supervisor = world.add_supervisor(1)
        client = await serving(world, 1)
        bounds = {"min_replicas": 0, "max_replicas": 1, "scale_down_after_s": 1}
        await world.run_on(client, lambda control: control.scale("m", **bounds))
        await asyncio.sleep(20)
        assert not world.replicas
        with fault(world, "refusing", [supervisor], world.schedulers):
            await asyncio.sleep(8)
            task = ask(world, client)
            await asyncio.sleep(2)
        assert (await task).error is None

    simulate(scenario)


@pytest.mark.parametrize(("breaks", "survives"), [(MAX_LOSSES + 2, True), (MAX_LOSSES + MAX_PARDONS, False)])
def test_broken_connections_to_a_replica_that_lives_count_against_a_request_only_in_the_end(breaks, survives):
    async def scenario(world):
        replica = world.add_replica("--sim-speed", 0.001)  # whose first token takes 6 s
        client = await serving(world, 1)
        task = ask(world, client, tokens=1)
        for _ in range(breaks):
            await asyncio.sleep(3)
            with fault(world, "refusing", [client], [replica]):
                pass
        assert ((await task).error is None) == survives

    simulate(scenario)


NAMING = ["--served-model-name", "m", "alias", "--lora-modules", "sql=/sql", '{"name": "chat", "path": "/c"}']


@pytest.mark.parametrize("name", ["alias", "sql", "chat"])
def test_each_name_in_the_flags_waits_while_its_replica_loads(name):
    class Named:
        """The sim engine, answering to the names as vLLM would."""

        def __init__(self, _spec, on_step):
            self._opening = open_engine(EngineSpec("sim", "m"), on_step)

        async def __aenter__(self):
            await asyncio.sleep(30)
            engine = await self._opening.__aenter__()
            engine.adapters.update(alias=0, sql=1, chat=2)
            return engine

        async def __aexit__(self, *exc_info):
            await self._opening.__aexit__(*exc_info)

    async def scenario(world):
        world.add_replica(*NAMING, model="org/weights", open_engine=Named)
        client = await serving(world, 0)
        assert (await ask(world, client, model="other")).error.reason == MODEL_NOT_FOUND
        answer = await ask(world, client, model=name)
        assert (answer.error, answer.took_s > 20) == (None, True)

    simulate(scenario)


def test_each_name_in_the_flags_waits_while_its_replica_has_no_process_yet():
    async def scenario(world):
        host = world.add_supervisor(1, *NAMING)
        world.supervisors[host].has_room.clear()
        client = await serving(world, 0)
        task = ask(world, client, model="alias")
        assert (await ask(world, client, model="other")).error.reason == MODEL_NOT_FOUND
        await asyncio.sleep(30)
        assert not task.done()
        task.cancel()

    simulate(scenario)


@pytest.mark.parametrize(("loads", "reasons"), [(True, {None}), (False, {None, NO_REPLICA})])
def test_requests_wait_through_a_crash_loop_only_while_each_launch_loads(loads, reasons, monkeypatch):
    async def killed_in_loading(world, job):
        await asyncio.sleep(0)
        world.kill(job.host)

    async def scenario(world):
        supervisor = world.supervisors[world.add_supervisor(1)]
        client, answers = await serving(world, 1), []
        slot = supervisor.model.units[0].slot
        for _ in range(10):  # until the pause is longer than the time for which a lost replica is awaited
            answers.append(await ask(world, client))
            world.kill(slot.name)
            if not loads:
                monkeypatch.setattr(
                    "tests.virtual.world._Job.announcement", lambda job: killed_in_loading(world, job)
                )
                await asyncio.sleep(20)
                answers.append(await ask(world, client))
                break
            await asyncio.sleep(1)
        assert slot.exits_in_a_row >= CRASH_LOOP_EXITS
        assert {answer.error and answer.error.reason for answer in answers} == reasons

    simulate(scenario)
