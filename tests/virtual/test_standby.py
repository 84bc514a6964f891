"""The fleet moves to a standby and back with no failed request, and a partition heals to one state."""

import asyncio

import pytest

from dpmesh._net.preference import RETURN_AFTER_S
from dpmesh.v1.error_pb2 import NO_SCHEDULER
from tests.virtual.traffic import ask, errors, now, ready, serving, steady
from tests.virtual.world import cut_off, fault, killed, paused, simulate


def isolated(world, host):
    return cut_off(world, [host])


def only(world, scheduler):
    """A client that knows one address."""
    return world.add_client(f"{scheduler}:7070")


@pytest.mark.parametrize(("outage", "limit_s"), [(killed, 2), (paused, 5), (isolated, 5)])
def test_assignment_resumes_on_the_standby_and_later_returns(outage, limit_s):
    async def scenario(world):
        world.add_supervisor(2)
        async with steady(world, await serving(world, 2)) as answers:
            first, second, began = only(world, "scheduler0"), only(world, "scheduler1"), now()
            assert (await ready(world, first), await ready(world, second)) == (2, 0)
            with outage(world, "scheduler0"):
                await asyncio.sleep(8)
            await asyncio.sleep(RETURN_AFTER_S - 1)
            assert (await ready(world, first), await ready(world, second)) == (0, 2)
            await asyncio.sleep(8)
            assert (await ready(world, first), await ready(world, second)) == (2, 0)
        assert not errors(answers)
        assert min(a.ended_at for a in answers if a.leased and a.sent_at > began + 0.1) < began + limit_s
        assert all(a.leased for a in answers if began + limit_s < a.sent_at < began + 8)
        assert sorted(world.replicas) == ["supervisor0-0", "supervisor0-1"]

    simulate(scenario, schedulers=2)


def test_a_new_client_and_a_watch_find_the_fleet_on_the_standby_though_the_first_answers():
    async def scenario(world):
        replica = world.add_replica()
        watcher, seen = await serving(world, 1), []

        async def watch(client):
            async for replicas in client.watch_replicas():
                seen.append(len(replicas))

        watching = world.run_on(watcher, watch)
        with fault(world, "refusing", [replica], ["scheduler0"]):
            await asyncio.sleep(30)
            client = world.add_client()
            assert ((await ask(world, client)).leased, await ready(world, client), seen[-1]) == (True, 1, 1)
        with killed(world, "scheduler1"):
            await asyncio.sleep(5)
            assert (watching.done(), seen[-1]) == (False, 1)
        watching.cancel()

    simulate(scenario, schedulers=2)


def test_a_client_that_starts_just_as_the_scheduler_freezes_waits_for_the_standby():
    async def scenario(world):
        world.add_replica()
        await serving(world, 1)
        with paused(world, "scheduler0"):
            answer = await ask(world, world.add_client())
        assert (answer.error, answer.took_s < 5) == (None, True)

    simulate(scenario, schedulers=2)


def test_with_no_scheduler_at_all_the_error_names_each_address():
    async def scenario(world):
        for host in world.schedulers:
            world.kill(host)
        error = (await ask(world, world.add_client())).error
        assert (error.reason, world.addresses in error.message) == (NO_SCHEDULER, True)

    simulate(scenario, schedulers=2)


def test_a_standby_that_hears_of_one_host_first_does_not_give_it_every_replica():
    async def scenario(world):
        world.add_supervisor(1)
        late = world.add_supervisor(1)
        client = await serving(world, 2)
        await world.run_on(client, lambda control: control.scale("m", 2))
        with killed(world, "scheduler0"):
            with fault(world, "refusing", [late, f"{late}-0"], world.schedulers):
                await asyncio.sleep(1.5)
            await asyncio.sleep(10)
        assert [host for host in world.processes if "-" in host] == ["supervisor0-0", "supervisor1-0"]

    simulate(scenario, schedulers=2)


@pytest.mark.slow
def test_a_partition_leaves_both_serving_and_heals_to_the_later_change():
    async def scenario(world):
        near, far = world.add_supervisor(1), world.add_supervisor(1)
        left, right = await serving(world, 2), await serving(world, 2)
        side = ["scheduler1", right, far, *(f"{far}-{number}" for number in range(9))]
        others = ["scheduler0", left, near, *(f"{near}-{number}" for number in range(9))]
        async with steady(world, left, right) as answers:
            with cut_off(world, side, others):
                await asyncio.sleep(12)
                await world.run_on(left, lambda control: control.scale("m", 2))
                await world.run_on(right, lambda control: control.scale("m", 3))
                await asyncio.sleep(5)
                assert [await ready(world, left), await ready(world, right)] == [2, 3]
                assert [(await ask(world, each)).leased for each in (left, right)] == [True, True]
            await asyncio.sleep(25)
        assert not errors(answers)
        assert [await ready(world, left), await ready(world, right), len(world.replicas)] == [3, 3, 3]
        first, second = (supervisor.model.plan.spec for supervisor in world.supervisors.values())
        assert (first, first.scaling.max_replicas) == (second, 3)

    simulate(scenario, schedulers=2)


def test_a_scheduler_that_dies_under_a_call_or_a_watch_is_not_blamed_on_tls():
    async def scenario(world):
        async def watch(client):
            async for _ in client.watch_replicas():
                pass

        world.add_replica()
        client = await serving(world, 1)
        tasks = [world.run_on(world.add_client(), watch)]
        await asyncio.sleep(1)
        with paused(world, "scheduler0"):
            tasks.append(world.run_on(client, lambda control: control.status()))
            await asyncio.sleep(1)
            world.kill("scheduler0")
        said = set(map(str, await asyncio.gather(*tasks, return_exceptions=True)))
        assert said == {"no scheduler answers at scheduler0:7070 any more"}

    simulate(scenario)
