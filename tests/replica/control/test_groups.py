"""Expert-parallel groups on the sim engine: they start, drain and fail as a whole."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from dpmesh._errors import StartError, UsageError
from dpmesh._tasks import background
from dpmesh.replica import _server
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.replica._engines.sim.launch import open_engine
from dpmesh.replica._engines.sim.text import Sampler, tokenize
from dpmesh.v1 import fleet_pb2 as fleet
from tests.support.caller import joined
from tests.support.local import ANY_PORT, NO_TRACER, LocalReplica
from tests.support.processes import sim_up
from tests.support.waiting import until

ENDLESS = {"temperature": 0, "max_tokens": 100_000}
READY, LOADING = fleet.REPLICA_STATE_READY, fleet.REPLICA_STATE_LOADING
DRAINING, DRAINED = fleet.REPLICA_STATE_DRAINING, fleet.REPLICA_STATE_DRAINED


def settings(mesh, index, model="m"):
    spec = EngineSpec("sim", model, "m", ["-dp", "2", "-ep", "--data-parallel-rank", str(index)])
    return _server.ReplicaSettings(spec, mesh.scheduler, ANY_PORT, replica_id=f"rank{index}")


@pytest.fixture
async def start_rank(mesh):
    await mesh.start(replicas=0)
    started = []

    def start(index, open_engine=None, **options):
        started.append(LocalReplica(settings(mesh, index, **options), open_engine))
        return started[-1]

    yield start
    for rank in started:
        await rank.kill()


async def until_states(mesh, *states):
    async def reached():
        return tuple(replica.state for replica in await mesh.caller.client.replicas()) == states

    await until(reached)


async def test_no_rank_loads_until_all_are_there_and_none_serves_until_all_have_loaded(mesh, start_rank):
    flags, may_load = [], asyncio.Event()

    @asynccontextmanager
    async def noting(spec, on_step):
        flags.append(dict(flag.split("=") for flag in spec.flags if "=" in flag))
        if flags[-1]["--data-parallel-rank"] == "1":
            await may_load.wait()
        async with open_engine(spec, on_step) as engine:
            yield engine

    first = start_rank(0, noting)
    await until_states(mesh, LOADING)
    assert not flags
    start_rank(1, noting)
    await first.up.wait()
    async with background(mesh.caller.text("Once", max_tokens=1)) as asking:
        await mesh.caller.until_queued(1)
        await until_states(mesh, LOADING, LOADING)
        may_load.set()
        assert await asking
    assert len({(f["--data-parallel-address"], f["--data-parallel-rpc-port"]) for f in flags}) == 1
    await until_states(mesh, READY, READY)
    ranks = [replica.info.rank for replica in await mesh.caller.ready()]
    assert [(rank.group, rank.index, rank.size) for rank in ranks] == [("m", 0, 2), ("m", 1, 2)]


async def test_a_drain_covers_the_group_until_its_last_request_and_any_rank_undoes_it(mesh, start_rank):
    start_rank(0), start_rank(1)
    await until_states(mesh, READY, READY)
    stream = mesh.caller.client.generate("Once", **ENDLESS)
    busy = (await anext(stream)).replica_id
    await mesh.caller.client.drain("rank1" if busy == "rank0" else "rank0")
    await until_states(mesh, DRAINING, DRAINING)
    await stream.aclose()
    await until_states(mesh, DRAINED, DRAINED)
    await mesh.caller.client.drain(busy, undo=True)
    await until_states(mesh, READY, READY)


async def test_a_stopping_rank_stays_for_the_others_requests_and_then_they_exit(mesh, start_rank):
    busy = start_rank(0)
    async with _server.serve_replica(settings(mesh, 1), NO_TRACER) as idle:
        await until_states(mesh, READY, READY)
        while (await anext(stream := mesh.caller.client.generate("Once", **ENDLESS))).replica_id != busy.id:
            await stream.aclose()
        await until(idle.admission.empty.is_set)
        async with background(idle.drain(600)) as draining:
            await until_states(mesh, DRAINING, DRAINING)
            await anext(stream)
            assert not draining.done()
            await stream.aclose()
            await draining
    assert await busy.task == "in its group, rank 1 (rank1) has stopped"


@pytest.mark.slow
async def test_a_group_outlives_the_scheduler_and_then_still_notices_a_lost_rank(mesh, start_rank):
    ranks = start_rank(0), start_rank(1)
    await until_states(mesh, READY, READY)
    await mesh.scheduler_part.aclose()
    await mesh.start_scheduler()
    async with mesh.calling(None) as mesh.caller:
        await until_states(mesh, READY, READY)
        assert not any(rank.task.done() for rank in ranks)
        await ranks[0].kill()
        assert await ranks[1].task == "in its group, rank 0 (rank0) is gone"


@pytest.mark.parametrize("kind", [StartError, UsageError])
async def test_a_rank_that_cannot_load_ends_the_others_with_its_cause(start_rank, kind):
    @asynccontextmanager
    async def failing(spec, on_step):
        if "--data-parallel-rank=0" in spec.flags:
            await asyncio.Future()
        raise kind("out of memory")
        yield

    waiting, _ = start_rank(0, failing), start_rank(1, failing)
    with pytest.raises(StartError, match=r"rank 1 \(rank1\) failed: out of memory") as failure:
        await waiting.task
    assert failure.type is kind


async def test_ranks_with_different_weights_do_not_serve(start_rank):
    for rank in start_rank(0), start_rank(1, model="other"):
        (outcome,) = await asyncio.gather(rank.task, return_exceptions=True)
        assert "have different weights" in str(outcome)


@pytest.mark.slow
async def test_killing_one_rank_restarts_both_while_streams_continue_on_another_group():
    with sim_up("--replicas", 2, "--data-parallel-size", 2, "--enable-expert-parallel") as up:
        async with up.calling() as caller, AsyncExitStack() as stack:
            await caller.until_ready(4)
            before = [replica.info for replica in await caller.ready()]
            assert len({(info.rank.group, info.rank.index) for info in before}) == 4
            await caller.client.drain(before[3].id)
            await caller.until_ready(2)
            heard = [[] for _ in range(4)]

            async def read(responses):
                async for response in caller.client.generate("Once", **ENDLESS):
                    responses.append(response)

            for responses in heard:
                await stack.enter_async_context(background(read(responses)))
            await until(lambda: all(heard))
            assert {responses[0].replica_id for responses in heard} == {before[0].id, before[1].id}
            await caller.client.drain(before[3].id, undo=True)
            await caller.until_ready(4)
            os.kill(before[1].pid, signal.SIGKILL)

            async def back():
                ready = await caller.ready()
                return [replica.restarts for replica in ready] == [1, 1, 0, 0] and ready

            after = await until(back)
            assert [r.info.pid == info.pid for r, info in zip(after, before, strict=True)] == [0, 0, 1, 1]
            assert sum(replica.load.decoded_tokens for replica in after[2:]) > 4  # beyond their warm-ups
            lengths = [len(responses) + 5 for responses in heard]
            await until(lambda: all(len(r) > length for r, length in zip(heard, lengths, strict=True)))
            prompt = tokenize("Once")
            for responses in heard:
                sampler = Sampler(prompt, before[0].weights, None)
                assert joined(responses) == "".join(sampler.next().text for _ in responses)
