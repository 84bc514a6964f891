"""Pauses, sleep and new weights, with real clients, schedulers and replicas in virtual time."""

import asyncio
import random
from unittest.mock import AsyncMock

import pytest

from dpmesh import MeshError
from dpmesh._lifecycle import ASLEEP, PAUSED, READY
from dpmesh.replica._engines.engine import WeightsError
from dpmesh.v1.error_pb2 import INVALID_REQUEST
from dpmesh.v1.inference_pb2 import FINISH_REASON_ABORT, FINISH_REASON_LENGTH
from tests.virtual.traffic import serving
from tests.virtual.world import cut_off, killed, simulate, unbroken

SLOW = ("--sim-speed", 0.05)  # about 8 tokens a second


def ask(world, host, tokens=4, prompt="Once"):
    """Gives the tokens, the version of each, and the finish reason."""

    async def read(client):
        got, versions = [], []
        async for response in client.generate(prompt, model="m", temperature=0, max_tokens=tokens):
            (output,) = response.outputs
            got += output.token_ids
            versions += [response.weight_version] * len(output.token_ids)
        return got, versions, output.finish_reason

    return world.run_on(host, read)


def whole(source, version, tokens=4, prompt="Once"):
    return unbroken(prompt, tokens, source), [version] * tokens, FINISH_REASON_LENGTH


async def fleet(world, count, *flags):
    replicas = [world.add_replica(*flags) for _ in range(count)]
    host = await serving(world, count)

    def order(method, *args, **options):
        return world.run_on(host, lambda client: getattr(client, method)(*args, **options))

    return replicas, host, order


async def states(order):
    await asyncio.sleep(0.5)
    return {replica.info.id: replica.state for replica in await order("replicas")}


@pytest.mark.parametrize(("rest", "state"), [("pause", PAUSED), ("sleep", ASLEEP)])
@pytest.mark.slow
def test_requests_wait_for_a_resting_model_which_is_not_taken_for_frozen(rest, state):
    async def scenario(world):
        replicas, host, order = await fleet(world, 2, *SLOW)
        running = ask(world, host, 40)
        await asyncio.sleep(1)
        assert list((await order(rest, mode="keep")).done) == replicas
        queued = ask(world, host)
        await asyncio.sleep(45)
        assert not running.done()
        assert not queued.done()
        assert await states(order) == dict.fromkeys(replicas, state)
        await order("resume")
        assert (await running, await queued) == (whole("m", 0, 40), whole("m", 0))

    simulate(scenario)


@pytest.mark.parametrize("mode", ["wait", "abort", "keep"])
def test_the_caller_chooses_what_an_update_does_to_a_running_request(mode):
    async def scenario(world):
        _, host, order = await fleet(world, 2, *SLOW)
        running = ask(world, host, 30)
        await asyncio.sleep(1)
        assert (await order("update_weights", "new", mode=mode)).spec.version == 1
        assert await ask(world, host) == whole("new", 1)
        return await running

    tokens, versions, reason = simulate(scenario)
    old = versions.count(0)
    assert tokens[:old] == unbroken("Once", 30)[:old]
    assert (old == 30, len(tokens) == 30) == (mode == "wait", mode != "abort")
    assert (reason == FINISH_REASON_ABORT) == (mode == "abort")
    assert (tokens[old:] != unbroken("Once", 30)[old : len(tokens)]) == (mode == "keep")


def test_a_bad_path_is_refused_before_any_engine_stops(tmp_path):
    async def scenario(world):
        _, host, order = await fleet(world, 2, *SLOW)
        running = ask(world, host, 30)
        await asyncio.sleep(1)
        with pytest.raises(MeshError, match="there is no folder") as refusal:
            await order("update_weights", str(tmp_path / "absent"), mode="abort")
        assert refusal.value.reason == INVALID_REQUEST
        assert await running == whole("m", 0, 30)

    simulate(scenario)


def test_a_replica_that_fails_to_load_is_named_and_takes_no_requests():
    async def scenario(world):
        weak = world.add_replica("--sim-crash-on", "new")
        world.add_replica()
        host = await serving(world, 2)
        status = await world.run_on(host, lambda client: client.update_weights("new"))
        assert (list(status.errors), len(status.done)) == ([weak], 1)
        answers = await asyncio.gather(*(ask(world, host) for _ in range(10)))
        assert answers == [whole("new", 1)] * 10

    simulate(scenario)


@pytest.mark.slow
def test_weights_that_every_replica_fails_to_load_are_taken_back():
    async def scenario(world):
        world.add_supervisor(2, "--sim-crash-on", "bad")
        host = await serving(world, 2)
        await world.run_on(host, lambda client: client.update_weights("good"))
        status = await world.run_on(host, lambda client: client.update_weights("bad"))
        assert (len(status.errors), status.spec.source) == (2, "good")
        assert await ask(world, host) == whole("good", 1)

    simulate(scenario)


def test_an_update_clears_the_caches_and_the_index():
    async def scenario(world):
        _, host, order = await fleet(world, 1)

        async def cached(client):
            *_, last = responses = [r async for r in client.generate("long " * 500, model="m", max_tokens=1)]
            (attempt,) = await client.explain(responses[0].request_id)
            return last.usage.cached_tokens, attempt.candidates[0].cached_tokens

        await world.run_on(host, cached)
        assert min(await world.run_on(host, cached)) > 0
        await order("update_weights", "new")
        await asyncio.sleep(0.5)
        assert await world.run_on(host, cached) == (0, 0)

    simulate(scenario)


@pytest.mark.slow
def test_a_replica_that_joins_later_and_a_new_scheduler_learn_the_version():
    async def scenario(world):
        (first,), host, order = await fleet(world, 1)
        await order("update_weights", "new")
        with killed(world, "scheduler0"):
            await asyncio.sleep(1)
        await asyncio.sleep(4)
        world.add_replica()
        await asyncio.sleep(2)
        world.kill(first)
        assert await ask(world, host) == whole("new", 1)
        assert (await order("update_weights", "newer")).spec.version == 2

    simulate(scenario)


def test_weights_given_to_a_sleeping_model_are_loaded_when_it_wakes():
    async def scenario(world):
        replicas, host, order = await fleet(world, 2)
        await order("sleep", level=2)
        await order("update_weights", "new")
        await order("wake", only_weights=True)
        assert await states(order) == dict.fromkeys(replicas, ASLEEP)
        await order("wake")
        assert await ask(world, host) == whole("new", 1)

    simulate(scenario)


def test_a_trainer_may_overwrite_its_folder_during_a_deep_sleep(tmp_path):
    async def scenario(world):
        _, host, order = await fleet(world, 1)
        for version in (1, 2):
            await order("sleep", level=2)
            (tmp_path / "model.safetensors").write_text(f"{version}")
            assert not (await order("wake", only_weights=True)).errors
            await order("update_weights", str(tmp_path))
            await order("wake")
            assert (await ask(world, host))[1] == [version] * 4

    simulate(scenario)


def test_kept_requests_leave_a_replica_that_lacks_the_new_weights():
    async def scenario(world):
        replicas, host, order = await fleet(world, 2, *SLOW)
        world.replicas[replicas[1]].engine.load_weights = AsyncMock(side_effect=WeightsError("no folder"))
        running = [ask(world, host, 30, f"{number}") for number in range(4)]
        await asyncio.sleep(1)
        assert (await order("update_weights", "new", mode="keep")).errors == {replicas[1]: "no folder"}
        answers = await asyncio.wait_for(asyncio.gather(*running), 20)
        assert [versions[-1] for _, versions, _ in answers] == [1] * 4

    simulate(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["the caller", "the scheduler"])
def test_a_bad_update_that_is_interrupted_can_be_mended(lost):
    async def scenario(world):
        world.add_supervisor(2, "--sim-crash-on", "bad", *SLOW)
        host, caller = await serving(world, 2), await serving(world, 2)
        running = [ask(world, host, 60, f"{number}") for number in range(4)]
        await asyncio.sleep(1)
        update = world.run_on(caller, lambda client: client.update_weights("bad"))
        await asyncio.sleep(1)
        with killed(world, caller if lost == "the caller" else "scheduler0"):
            await asyncio.sleep(1)
        await asyncio.gather(update, *running, return_exceptions=True)
        await asyncio.sleep(20)
        if lost == "the scheduler":
            await world.run_on(host, lambda client: client.update_weights("good"))
            await asyncio.sleep(35)
        assert await ask(world, host) == (whole("m", 0) if lost == "the caller" else whole("good", 2))

    simulate(scenario)


@pytest.mark.slow
def test_a_replica_that_waited_for_a_new_scheduler_also_waits_for_it_to_learn_the_version():
    async def scenario(world):
        (first,), host, order = await fleet(world, 1)
        await order("update_weights", "new")
        with cut_off(world, [first], world.schedulers, kind="refusing"):
            with killed(world, "scheduler0"):
                world.add_replica()
                await asyncio.sleep(5)
            asked = []
            for _ in range(20):
                asked.append(ask(world, host))
                await asyncio.sleep(0.09)
        assert await asyncio.gather(*asked) == [whole("new", 1)] * 20

    simulate(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["completed", "aborted", "failed"])
def test_an_update_outlasts_a_rollout_only_if_that_is_rolled_back(tmp_path, end):
    async def scenario(world):
        world.add_supervisor(2)
        host = await serving(world, 2)

        async def change(client):
            await client.update_weights(str(tmp_path) if end == "failed" else "new")
            if end == "failed":
                tmp_path.rmdir()
                return await client.rollout("m", flags=["--max-num-seqs", "7"])
            await client.rollout("m", weights="other")
            return end == "aborted" and await client.abort_rollout("m")

        await world.run_on(host, change)
        await asyncio.sleep(30)
        found = await world.run_on(host, lambda client: client.replicas())
        assert [(r.state, r.info.weight_version) for r in found] == [(READY, end != "completed")] * 2
        assert (await world.run_on(host, lambda client: client.weights())).spec.version == (
            end != "completed"
        )

    simulate(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_stale_token_follows_an_update_though_replicas_die_or_are_cut_off_during_it(seed):
    async def scenario(world):
        rng = random.Random(seed)
        replicas, host, order = await fleet(world, 3, *SLOW)
        for version in range(1, 5):
            victim = rng.choice(replicas)
            running = [ask(world, host, 10, f"{number}") for number in range(3)]
            await asyncio.sleep(0.3)
            update = order("update_weights", f"v{version}")
            await asyncio.sleep(rng.choice([0, 0.002, 0.5, 1]))
            with killed(world, victim) if version % 2 else cut_off(world, [victim], world.schedulers):
                await update
                answers = await asyncio.gather(*(ask(world, host) for _ in range(6)))
            answers += await asyncio.gather(*(ask(world, host) for _ in range(6)))
            assert answers == [whole(f"v{version}", version)] * 12
            for answer in await asyncio.gather(*running, return_exceptions=True):
                assert isinstance(answer, MeshError) or len(set(answer[1])) == 1
            await asyncio.sleep(8)
        assert await states(order) == dict.fromkeys(replicas, READY)

    simulate(scenario, seed=seed)
