"""Models that sleep when idle, and take turns on a GPU, in virtual time."""

import asyncio

import pytest

from dpmesh._lifecycle import DOZING
from tests.virtual.traffic import ask, now, serving
from tests.virtual.world import simulate

pytestmark = pytest.mark.slow


async def sharing(world, folder):
    options = {"sleep_after_s": 600, "gpu_locks": str(folder / "0")}
    replicas = [world.add_replica("--sim-speed", 0.05, model=model, **options) for model in "mn"]
    host = world.add_client()
    await asyncio.sleep(6)
    return replicas, host


def test_an_idle_replica_dozes_and_a_request_wakes_it():
    async def scenario(world):
        replica = world.add_replica(sleep_after_s=8)
        host = await serving(world, 1)
        for _ in range(2):
            await asyncio.sleep(9)
            (found,) = await world.run_on(host, lambda client: client.replicas())
            assert (found.state, world.replicas[replica].admission.is_asleep) == (DOZING, True)
            answer = await ask(world, host)
            assert (answer.error, answer.took_s < 1) == (None, True)

    simulate(scenario)


def test_two_models_that_are_never_idle_take_turns(tmp_path):
    async def scenario(world):
        (replicas, host), asked = await sharing(world, tmp_path), []
        until = now() + 80
        while now() < until:
            asked += [ask(world, host, model=model, tokens=25) for model in "mn"]
            for _ in range(20):
                assert any(world.replicas[each].admission.is_asleep for each in replicas)
                await asyncio.sleep(0.1)
        answers = await asyncio.gather(*asked)
        assert not any(answer.error for answer in answers)
        assert 30 < max(answer.took_s for answer in answers) < 45

    simulate(scenario)


def test_pausing_a_dozing_model_leaves_the_gpu_to_the_other(tmp_path):
    async def scenario(world):
        _, host = await sharing(world, tmp_path)
        await ask(world, host, model="n")
        await world.run_on(host, lambda client: client.pause("m"))
        assert (await asyncio.wait_for(ask(world, host, model="n"), 5)).error is None

    simulate(scenario)
