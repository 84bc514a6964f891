"""Scaling and rollouts, with messages, loads and drains in a random order."""

import random

import pytest

from dpmesh.scheduler._scaling.desired import DesiredModel
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import fleet_pb2 as fleet
from tests.scheduler.fleet import Fleet
from tests.supervisor.world import DRAINED, DRAINING, world_of

SEEDS = range(12)


def some_hosts(seed):
    """With and without a spare GPU, and with more replicas than fit."""
    rng = random.Random(seed)
    return [rng.choice([(1, 1), (1, 2), (2, 2), (2, 3), (2, 1)]) for _ in range(rng.randint(1, 3))]


def upsets(world, least):
    """Checks each step, and now and then restarts the scheduler."""

    def each():
        assert len(world.serving()) >= least
        assert world.serving() or world.wanted.holds_requests or not world.wanted.progress.supervisors
        if world.wanted.is_held and world.random.random() < 0.005:
            world.restart_scheduler()

    return each


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_rollout_takes_at_most_one_replica_out_and_none_where_there_is_room(seed):
    hosts = some_hosts(seed)
    async with world_of(*hosts, seed=seed) as world:
        count, roomy = len(world.serving()), all(gpus > replicas for replicas, gpus in hosts)
        world.roll_out("new")
        await world.until(lambda: world.has_settled_on(["new"] * count), upsets(world, count - (not roomy)))
        assert not world.wanted.spec.rollout_error


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_failure_on_any_host_brings_every_replica_back(seed):
    async with world_of(*some_hosts(seed), seed=seed) as world:
        count = len(world.serving())
        world.random.choice(world.hosts).unloadable.add("new")
        world.roll_out("new")
        await world.until(lambda: world.has_settled_on(["old"] * count), upsets(world, count - 1))
        assert world.wanted.spec.rollout_error.endswith("failed: exited with status 1")


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_count_can_change_at_any_point_of_a_rollout(seed):
    async with world_of((2, 2), (1, 3), seed=seed) as world:
        world.roll_out("new")
        for _ in range(3):
            for _ in range(world.random.randrange(100)):
                await world.step()
            world.scale(count := world.random.randrange(8))
        await world.until(lambda: world.has_settled_on(["new"] * min(count, 5)))


@pytest.mark.parametrize("drained", range(4))
async def test_a_replica_that_an_operator_has_drained_is_the_first_to_go(drained):
    async with world_of((2, 2), (2, 2)) as world:
        world.set_state(world.jobs[f"r{drained}"], DRAINED)
        world.scale(3)
        await world.until(lambda: world.has_settled_on(["old"] * 3), upsets(world, 3))


async def test_a_leaving_replica_whose_heartbeats_are_lost_is_not_taken_for_empty():
    async with world_of((1, 1)) as world:
        world.scale(0)
        await world.until(lambda: world.jobs["r0"].state == DRAINING)
        world.jobs.clear()
        world.fleet.leave("r0")
        for _ in range(200):
            await world.step()
        assert [unit.id for unit in world.wanted.progress.units] == ["r0"]
        world.set_state(world.hosts[0].model.units[0].job, DRAINED)
        await world.until(lambda: world.has_settled_on([]))


async def test_an_only_replica_that_cannot_start_is_replaced_on_another_host(monkeypatch):
    monkeypatch.setattr("dpmesh._process.slot._FIRST_PAUSE_S", 0)
    async with world_of((1, 1), (1, 1)) as world:
        world.scale(0)
        await world.until(lambda: world.has_settled_on([]))
        world.hosts[0].unloadable.add("old")
        world.scale(1)
        world.wanted.spec.scaling.max_replicas = 4
        await world.until(lambda: world.wanted.progress.wanted_replicas == 2)
        await world.until(lambda: world.has_settled_on(["old"]))


async def test_flags_that_a_host_refuses_stop_no_replica():
    async with world_of((1, 1), (1, 1)) as world:
        before = set(world.jobs)
        world.roll_out("new", ["--wrong"])
        await world.until(lambda: world.has_settled_on(["old"] * 2))
        assert (world.wanted.spec.rollout_error, set(world.jobs)) == ("no such flag", before)


@pytest.mark.parametrize("gpus", [1, 2])
async def test_a_replica_that_never_becomes_ready_is_rolled_back(gpus):
    async with world_of((1, gpus)) as world:
        world.hanging.add("new")
        world.roll_out("new", ready_timeout_s=20)
        await world.until(lambda: world.has_settled_on(["old"]))
        assert world.wanted.spec.rollout_error == "replica r1 was not ready within 20 s"


async def test_a_rollback_spares_the_working_replicas_if_the_old_weights_have_gone():
    async with world_of((3, 3)) as world:
        world.roll_out("new")
        await world.until(lambda: world.serving() == ["new", "new"] and len(world.jobs) == 3)
        world.hosts[0].unloadable.update(["old", "new"])
        await world.until(lambda: world.wanted.spec.rollout_error)
        for _ in range(500):
            await world.step()
        assert world.serving() == ["new", "new"]


async def test_a_model_at_zero_tries_its_rollout_on_one_replica():
    async with world_of((1, 1)) as world:
        world.scale(0)
        await world.until(lambda: world.has_settled_on([]))
        assert not world.wanted.holds_requests
        world.hosts[0].unloadable.add("new")
        world.roll_out("new")
        await world.until(lambda: world.has_settled_on([]))
        assert "failed" in world.wanted.spec.rollout_error


async def test_a_host_that_joins_adds_its_own_replicas_or_takes_those_that_wait():
    async with world_of((1, 1)) as world:
        world.roll_out("new")
        await world.until(lambda: world.has_settled_on(["new"]))
        await world.add_host(2, 2)
        await world.until(lambda: world.has_settled_on(["new"] * 3) or "old" in world.serving())
        assert "old" not in world.serving()
        world.scale(4)
        await world.until(
            lambda: world.has_settled_on(["new"] * 3) and world.wanted.progress.wanted_replicas == 4
        )
        before = set(world.jobs)
        await world.add_host(1, 8)
        await world.until(lambda: world.has_settled_on(["new"] * 4))
        assert before < set(world.jobs)


def test_replicas_with_no_supervisor_get_advice_and_a_group_counts_as_one():
    mesh = Fleet()
    wanted = DesiredModel("m", SpecStore(), mesh.core.datastore, mesh.core.queues)

    def advice(seconds, running):
        for _ in range(seconds):
            for index in range(4):
                mesh.beat(f"r{index}", running=running)
            mesh.wait(1)
            assert not wanted.review(mesh.now, settling=False)
        return wanted.status.wanted_replicas

    for index in range(4):
        info = mesh.join(f"r{index}", slots=10)
        info.rank.CopyFrom(fleet.Rank(group=f"g{index // 2}", index=index % 2, size=2))
        mesh.beat(f"r{index}", info=info)
    assert [advice(100, 5), advice(100, 10), advice(100, 0)] == [2, 3, 1]
