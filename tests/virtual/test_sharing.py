"""Real clients, schedulers and replicas share KV, in virtual time."""

import asyncio

from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER
from tests.virtual.test_moves import SLOW, another, drain_now, load, moves_of, stream, unstreamed
from tests.virtual.traffic import serving
from tests.virtual.world import cut_off, killed, simulate, unbroken

LONG = "Once upon a time. " * 200


async def attempt(world, host, prompt):
    request_id, _ = await stream(world, host, 2, prompt)
    await asyncio.sleep(1)
    return (await world.run_on(host, lambda client: client.explain(request_id)))[-1]


def test_a_new_scheduler_learns_what_was_cached_even_while_there_was_none():
    async def scenario(world):
        for _ in range(3):
            world.add_replica()
        host = await serving(world, 3)
        await stream(world, host, 2, "A" + LONG)
        with killed(world, "scheduler0"):
            await stream(world, host, 2, "B" + LONG)
        await asyncio.sleep(10)
        return [await attempt(world, host, start + LONG + "More") for start in "AB"]

    for each in simulate(scenario):
        assert each.candidates[0].cached_tokens > 0.9 * each.cached_tokens > 0.8 * each.prompt_tokens


def test_an_eviction_that_the_scheduler_did_not_hear_of_is_repaired():
    async def scenario(world):
        replica = world.add_replica()
        host = await serving(world, 1)
        await stream(world, host, 2, LONG)
        with cut_off(world, [replica], ["scheduler0"], "refusing"):
            await world.replicas[replica].engine.take_version(0)
            await asyncio.sleep(2)
        await asyncio.sleep(10)
        return await attempt(world, host, LONG), await attempt(world, host, LONG)

    cold, warm = simulate(scenario)
    assert cold.candidates[0].cached_tokens == cold.cached_tokens == 0 < warm.candidates[0].cached_tokens


def test_a_moved_stream_brings_its_kv_and_a_new_replica_warms_from_a_drained_one():
    async def scenario(world):
        first = world.add_replica(*SLOW, kv_share=1)
        host = await serving(world, 1)
        await stream(world, host, 2, "A" + LONG)
        running = stream(world, host, 100, "B" + LONG)
        second = await another(world, host, *SLOW, kv_share=1)
        await asyncio.sleep(3)
        await drain_now(world, host, first)
        request_id, _ = await running
        assert await moves_of(world, host, request_id)
        assert load(world, second).prefilled_tokens < 32
        warmed = await attempt(world, host, "A" + LONG)
        assert warmed.candidates[0].peer_id == first
        assert warmed.peer_tokens > 0.9 * warmed.prompt_tokens

    simulate(scenario)


def test_answers_are_handed_over_and_outlive_either_role():
    async def scenario(world):
        prefill, decode = (world.add_replica(*SLOW, kv_share=1, role=r) for r in (ROLE_PREFILL, ROLE_DECODE))
        host = await serving(world, 2)
        await stream(world, host, 1, "A" + LONG)  # a sim engine pulls only what the scheduler has estimated
        await asyncio.sleep(1)
        request_id, _ = await stream(world, host, 40, LONG)
        assert await moves_of(world, host, request_id) == [MOVE_REASON_HAND_OVER]
        assert await unstreamed(world, host, 40) == unbroken("Once", 40)
        assert load(world, prefill).decoded_tokens <= 6
        assert load(world, decode).prefilled_tokens < 32
        for lost in (prefill, decode):
            running = stream(world, host, 40, LONG)
            await asyncio.sleep(2)
            with killed(world, lost):
                await asyncio.gather(running, stream(world, host, 10))
            await asyncio.sleep(5)

    simulate(scenario)


def test_a_request_stays_on_its_prefill_replica_until_a_decoder_has_room():
    async def scenario(world):
        world.add_replica(*SLOW, kv_share=1, role=ROLE_PREFILL)
        world.add_replica(*SLOW, "--max-num-seqs", 1, kv_share=1, role=ROLE_DECODE)
        host = await serving(world, 2)
        first = stream(world, host, 30)
        await asyncio.sleep(1)
        (request_id, longest_s), _ = await asyncio.gather(stream(world, host, 80, "Twice"), first)
        assert await moves_of(world, host, request_id) == [MOVE_REASON_HAND_OVER]
        assert len(await world.run_on(host, lambda client: client.explain(request_id))) == 2
        assert longest_s < 1

    simulate(scenario)


def test_a_decoder_that_the_client_cannot_reach_is_tried_only_once():
    async def scenario(world):
        roles = ROLE_PREFILL, ROLE_DECODE, ROLE_DECODE
        _, hidden, _ = [world.add_replica(*SLOW, kv_share=1, role=role) for role in roles]
        host = await serving(world, 3)
        with cut_off(world, [host], [hidden], "refusing"):
            answers = [await stream(world, host, 40) for _ in range(2)]
        return [await world.run_on(host, lambda c, key=key: c.explain(key)) for key, _ in answers]

    assert 2 < max(map(len, simulate(scenario))) <= 4
