"""With no scheduler, priorities, turns and the queue's bounds still hold."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from dpmesh import MeshError
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.starts import http_start
from dpmesh.v1.error_pb2 import QUEUE_FULL
from tests.virtual.traffic import ask, errors, now, serving
from tests.virtual.world import killed, simulate

# Each batch request takes about a second, in one of two slots.
SLOW = ("--max-num-seqs", 2, "--sim-speed", 0.025)
BATCH = {"tokens": 4, "priority": "batch"}


async def without_a_scheduler(world):
    world.kill("scheduler0")
    await asyncio.sleep(0.5)


@pytest.mark.parametrize("others", [0, 8], ids=["one client", "several clients"])
def test_an_interactive_request_passes_a_long_batch_during_an_outage_and_after_it(others):
    async def scenario(world):
        world.add_replica(*SLOW)
        caller = await serving(world, 1)
        batchers = [world.add_client() for _ in range(others)] or [caller]
        batch = [ask(world, batchers[number % len(batchers)], **BATCH) for number in range(64)]
        await asyncio.sleep(2)
        usual_s = (await ask(world, caller)).took_s
        with killed(world, "scheduler0"):
            await asyncio.sleep(2)
            during = await ask(world, caller)
        await asyncio.sleep(2)
        after = await ask(world, caller)
        assert not errors([during, after, *await asyncio.gather(*batch)])
        assert (during.leased, after.leased) == (False, True)
        assert max(during.took_s, after.took_s) < usual_s + 1.5

    simulate(scenario)


def test_requests_of_several_clients_wait_out_a_long_outage_and_keep_the_replica_busy():
    async def scenario(world):
        world.add_replica(*SLOW)
        clients = [await serving(world, 1) for _ in range(2)]
        alone_s = (await ask(world, clients[0], **BATCH)).took_s
        await without_a_scheduler(world)
        answers = await asyncio.gather(*(ask(world, client, **BATCH) for client in clients * 100))
        assert not errors(answers)
        assert 70 < max(answer.took_s for answer in answers) < 1.35 * 100 * alone_s

    simulate(scenario)


@pytest.mark.parametrize("limit", [{"max_queue": 5}, {"max_queue_tokens": 5}], ids=str)
def test_the_schedulers_bounds_hold_for_each_priority(limit):
    async def scenario(world):
        world.add_replica(*SLOW)
        client = await serving(world, 1)
        await without_a_scheduler(world)
        answers = await asyncio.gather(*(ask(world, client, **BATCH) for _ in range(10)), ask(world, client))
        assert [answer.error and answer.error.reason for answer in answers] == [
            *[None] * 7,
            *[QUEUE_FULL] * 3,
            None,
        ]

    simulate(scenario, **limit)


def test_tenants_take_turns_and_batch_requests_keep_a_tenth():
    async def scenario(world):
        world.add_replica(*SLOW)
        client = await serving(world, 1)
        await without_a_scheduler(world)
        kinds = [*["early"] * 40, *["late"] * 40, *["batch"] * 10]
        options = {"batch": {"priority": "batch"}, "early": {"tenant": "a"}, "late": {"tenant": "b"}}
        answers = await asyncio.gather(*(ask(world, client, **options[kind]) for kind in kinds))
        order = sorted(zip(answers, kinds, strict=True), key=lambda pair: pair[0].ended_at)
        assert Counter(kind for _, kind in order[:42]) == {"early": 20, "late": 18, "batch": 4}

    simulate(scenario)


def test_a_request_that_is_cancelled_leaves_the_backlog_and_is_never_started():
    async def scenario(world):
        replica = world.add_replica(*SLOW)
        client = await serving(world, 1)
        await without_a_scheduler(world)
        tasks, began = [ask(world, client, **BATCH) for _ in range(30)], now()
        await asyncio.sleep(0.1)
        for task in tasks[2:-1]:
            task.cancel()
        assert (await tasks[-1]).ended_at - began < 3
        assert world.replicas[replica].admission.heartbeat().load.served == 3

    simulate(scenario)


def test_a_request_that_needs_no_slot_does_not_wait_for_one():
    async def tokenize(client):
        model, start = http_start("/tokenize", b'{"model": "m", "prompt": "Once"}', {})
        with suppress(MeshError):  # whether the sim engine has the route is beside the point
            async with calling(client._router, model, start, 1):
                pass
        return start.lease.replica_id

    async def scenario(world):
        replica = world.add_replica(*SLOW)
        client = await serving(world, 1)
        await without_a_scheduler(world)
        tasks = [ask(world, client, tokens=20) for _ in range(4)]
        assert await world.run_on(client, tokenize) == replica
        await asyncio.gather(*tasks)

    simulate(scenario)
