"""Running requests move between real clients, schedulers and replicas, in virtual time."""

import asyncio
import json

import pytest

from dpmesh import MeshError
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.starts import http_start
from dpmesh.v1 import explain_pb2
from dpmesh.v1.lease_pb2 import (
    MOVE_REASON_DRAIN,
    MOVE_REASON_KV_CACHE,
    MOVE_REASON_SHUTDOWN,
    MOVE_REASON_SPREAD,
)
from tests.support.caller import COMPLETIONS
from tests.virtual.traffic import now, serving
from tests.virtual.world import cut_off, killed, simulate, unbroken

SLOW = ("--sim-speed", 0.05)  # about 8 tokens a second


def stream(world, host, tokens, prompt="Once"):
    """Gives the request's id and its longest pause, and fails unless the answer is the unbroken one."""

    async def read(client):
        got, request_id, longest_s, last = [], "", 0, None
        async for response in client.generate(prompt, model="m", temperature=0, max_tokens=tokens):
            got += response.outputs[0].token_ids
            request_id = request_id or response.request_id
            longest_s, last = max(longest_s, now() - (last or now())), now()
        assert got == unbroken(prompt, tokens)
        return request_id, longest_s

    return world.run_on(host, read)


def unstreamed(world, host, tokens):
    async def read(client):
        body = {"prompt": "Once", "temperature": 0, "max_tokens": tokens, "return_token_ids": True}
        async with calling(client._router, *http_start(COMPLETIONS, json.dumps(body).encode(), {})) as call:
            whole = json.loads(b"".join([part async for part in call]))
        assert whole["usage"]["completion_tokens"] == tokens
        return whole["choices"][0]["token_ids"]

    return world.run_on(host, read)


async def moves_of(world, host, request_id):
    attempts = await world.run_on(host, lambda client: client.explain(request_id))
    moves = [each.move for each in attempts if each.move and each.candidates]
    assert len(moves) == sum(each.outcome == explain_pb2.OUTCOME_MOVED for each in attempts)
    return moves


def load(world, replica):
    return world.replicas[replica].engine.load()


async def another(world, host, *flags, **options):
    replica = world.add_replica(*flags, **options)
    await asyncio.sleep(2)
    return replica


def drain_now(world, host, replica, **options):
    return world.run_on(host, lambda client: client.drain(replica, now=True, **options))


@pytest.mark.slow
@pytest.mark.parametrize("slots", [256, 8], ids=["room elsewhere", "a queue elsewhere"])
def test_a_quick_drain_empties_a_replica_of_a_hundred_streams(slots):
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        streams = [stream(world, host, 70, f"Question {number}") for number in range(100)]
        await asyncio.sleep(1)
        await another(world, host, "--max-num-seqs", slots)
        assert load(world, first).running == 100
        await drain_now(world, host, first)
        await asyncio.sleep(1.5)
        assert world.replicas[first].admission.empty.is_set()
        request_id, _ = (await asyncio.gather(*streams))[0]
        assert await moves_of(world, host, request_id) == [MOVE_REASON_DRAIN]

    simulate(scenario)


@pytest.mark.parametrize("other", [None, ("--revision", "new"), ("--max-model-len", 200)], ids=str)
def test_a_stream_that_no_other_replica_could_take_finishes_where_it_is(other):
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        answer = stream(world, host, 80)
        await asyncio.sleep(1)
        if other:
            await another(world, host, *other)
        await drain_now(world, host, first)
        request_id, pause_s = await answer
        assert (await moves_of(world, host, request_id), pause_s < 0.2) == ([], True)

    simulate(scenario)


def test_a_quick_drain_waits_for_a_replica_to_move_to_and_ends_when_undone():
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        answer = stream(world, host, 200)
        await asyncio.sleep(1)
        await drain_now(world, host, first)
        await asyncio.sleep(2)
        second = await another(world, host, *SLOW)
        await asyncio.sleep(1)
        assert (load(world, first).running, load(world, second).running) == (0, 1)
        with pytest.raises(MeshError, match="both hurried and undone"):
            await drain_now(world, host, first, undo=True)
        await world.run_on(host, lambda client: client.drain(first, undo=True))
        await drain_now(world, host, second)
        request_id, _ = await answer
        assert await moves_of(world, host, request_id) == [MOVE_REASON_DRAIN] * 2

    simulate(scenario, no_rebalance=True)


def test_a_replica_that_is_told_to_stop_moves_what_is_left_near_its_deadline():
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        short, long = stream(world, host, 100), stream(world, host, 400)
        await asyncio.sleep(1)
        await another(world, host, *SLOW)
        world.processes[first].task.cancel()
        found = [await moves_of(world, host, (await each)[0]) for each in (short, long)]
        assert found == [[], [MOVE_REASON_SHUTDOWN]]

    simulate(scenario)


@pytest.mark.parametrize("fault", ["kill", "move"])
def test_an_unstreamed_answer_keeps_its_tokens(fault):
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        answer = unstreamed(world, host, 200)
        await asyncio.sleep(10)
        second = await another(world, host, *SLOW)
        done = load(world, first).decoded_tokens
        await drain_now(world, host, first) if fault == "move" else world.kill(first)
        assert await answer == unbroken("Once", 200)
        assert done > 80
        assert load(world, second).decoded_tokens <= 200 - done + 15

    simulate(scenario)


def test_an_unstreamed_answer_starts_again_if_its_weights_are_gone():
    async def scenario(world):
        first = world.add_replica(*SLOW)
        host = await serving(world, 1)
        answer = unstreamed(world, host, 100)
        await asyncio.sleep(5)
        await another(world, host, "--revision", "new")
        with killed(world, first):
            assert (tokens := await answer) != unbroken("Once", 100)
            assert tokens == await unstreamed(world, host, 100)

    simulate(scenario)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reason"),
    [(("--sim-kv-tokens", 4000, *SLOW), MOVE_REASON_KV_CACHE), (SLOW, MOVE_REASON_SPREAD)],
    ids=["out of KV", "slow steps"],
)
def test_a_new_replica_relieves_a_full_one_and_nothing_moves_twice(flags, reason):
    async def scenario(world):
        world.add_replica(*flags)
        host = await serving(world, 1)
        count, words = (12, 1) if reason == MOVE_REASON_KV_CACHE else (24, 8000)
        streams = [stream(world, host, 500, f"{number} " * words) for number in range(count)]
        await asyncio.sleep(5 if words == 1 else 100)
        await another(world, host, *flags)
        moves = [await moves_of(world, host, request_id) for request_id, _ in await asyncio.gather(*streams)]
        assert {tuple(each) for each in moves} == {(), (reason,)}

    simulate(scenario)


@pytest.mark.slow
def test_an_undo_that_never_reached_its_replica_is_not_confirmed():
    async def scenario(world):
        world.add_supervisor(1)
        host = await serving(world, 1)
        (replica,) = world.replicas
        await drain_now(world, host, replica)
        with cut_off(world, [replica]):
            await asyncio.sleep(8)  # so that the scheduler gives it up while the order waits
            with pytest.raises(MeshError, match="did not confirm"):
                await world.run_on(host, lambda client: client.drain(replica, undo=True))

    simulate(scenario)
