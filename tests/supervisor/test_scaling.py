"""`dpctl scale`, `dpctl rollout` and autoscaling on real processes, under load."""

import asyncio
import json
import os
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest

from dpmesh import MeshError
from dpmesh.v1 import fleet_pb2 as fleet
from tests.support.caller import COMPLETIONS
from tests.support.processes import THIS_BIN, dpctl, error_line, running, sim_up
from tests.support.waiting import until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 40}
ENDLESS = {"temperature": 0, "max_tokens": 100_000}
WHOLE_GPU = ["--gpu-memory-utilization", 0.9]


async def answer(caller):
    events = await caller.events(COMPLETIONS, prompt="Once", **GREEDY)
    assert events[-1] == "[DONE]"
    return "".join(event["choices"][0]["text"] for event in events[:-1])


@asynccontextmanager
async def under_load(caller, callers=4):
    """Counts the answers. Any failure is raised at the end."""
    answers, stopping = Counter(), False

    async def keep_asking():
        while not stopping:
            answers.update([await answer(caller)])

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(keep_asking())
        await until(lambda: answers)
        yield answers
        stopping = True


async def progress_when(caller, condition):
    async def reached():
        with suppress(MeshError):  # the scheduler is restarting
            progress = await caller.client.progress("m")
            return condition(progress) and progress

    return await until(reached)


async def command(up, *words):
    return await asyncio.to_thread(up.dpctl, *words, limit_s=300)


def ready_units(progress):
    return [unit.id for unit in progress.units if unit.state == fleet.REPLICA_STATE_READY]


async def test_a_rollout_over_two_hosts_loses_nothing_and_a_bad_one_rolls_back():
    with sim_up(*WHOLE_GPU, env={"CUDA_VISIBLE_DEVICES": "0"}) as up:
        words = ["up", "m", "--engine", "sim", "--join", up.scheduler, "--sim-crash-on", "bad"]
        with running(THIS_BIN / "dpctl", *words):
            async with up.calling() as caller:
                await caller.until_ready(2)
                old = await answer(caller)
                async with under_load(caller) as answers:
                    rolling = asyncio.create_task(
                        command(up, "rollout", "m", "--weights", "v2", "-o", "json")
                    )
                    await progress_when(caller, lambda now: any(unit.revision for unit in now.units))
                    up.part("scheduler").kill()
                    outcome = json.loads((await rolling).stdout)
                    assert (outcome["state"], outcome["weights"]) == ("complete", "v2")
                    await progress_when(caller, lambda now: now.supervisors == 2 and not now.rolling)
                    new = await answer(caller)
                assert new != old
                assert answers.keys() <= {old, new}

                # Only the second host cannot load these.
                async with under_load(caller):
                    failed = await command(up, "rollout", "m", "--weights", "bad")
                assert "rolled back: replica" in error_line(failed)
                assert "model 'bad' failed to load" in error_line(failed)
                await caller.until_ready(2)
                assert len({replica.info.weights for replica in await caller.ready()}) == 1
                assert await answer(caller) == new


async def test_the_only_replica_on_the_only_gpu_finishes_its_stream_while_new_requests_wait():
    with sim_up(*WHOLE_GPU, "--drain-timeout", 0, env={"CUDA_VISIBLE_DEVICES": "0"}) as up:
        async with up.calling() as caller:
            stream = caller.client.generate("Once", **ENDLESS)
            await anext(stream)
            await caller.client.rollout("m", flags=["--max-num-seqs", "7"])
            await progress_when(caller, lambda now: not ready_units(now))
            waiting = asyncio.create_task(answer(caller))
            await caller.until_queued(1)
            assert [replica["state"] for replica in up.replicas()] == ["draining", "pending"]
            with pytest.raises(MeshError, match="a rollout of 'm' is under way"):
                await caller.client.rollout("m")
            (before, _) = await caller.loads()
            await until(lambda: _has_stepped(caller, before.steps + 20))
            await stream.aclose()
            assert await waiting
            assert [replica.info.capacity.max_num_seqs for replica in await caller.ready()] == [7]


async def test_a_rollout_keeps_the_adapters_or_rolls_back(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_text("weights")
    with sim_up() as up:
        async with up.calling() as caller:
            await caller.client.add_adapter("sql", str(tmp_path))
            adapted = await caller.text("Once", model="sql", **GREEDY)
            failed = await command(up, "rollout", "m", "--no-enable-lora")
            assert "cannot load adapter 'sql'" in error_line(failed)
            assert (await command(up, "rollout", "m", "--max-num-seqs", 7)).returncode == 0
            assert [list(replica.info.adapters) for replica in await caller.ready()] == [["sql"]]
            assert await caller.text("Once", model="sql", **GREEDY) == adapted


async def _has_stepped(caller, steps):
    return (await caller.loads())[0].steps > steps


async def test_a_stream_does_not_move_to_other_weights_and_an_abort_rolls_back():
    with sim_up() as up:
        async with up.calling() as caller:
            old = await answer(caller)
            stream = caller.client.generate("Once", **ENDLESS)
            await anext(stream)
            (first,) = await caller.ready()
            await caller.client.rollout("m", weights="v2")
            await progress_when(caller, lambda now: now.units[0].state == fleet.REPLICA_STATE_DRAINING)
            os.kill(first.info.pid, signal.SIGKILL)
            with pytest.raises(MeshError, match=r"no other has .*weights"):
                _ = [response async for response in stream]

            await progress_when(caller, lambda now: not now.rolling)
            stream = caller.client.generate("Once", **ENDLESS)  # it keeps the next rollout from ending
            await anext(stream)
            new = await answer(caller)
            await caller.client.rollout("m", reset=True)
            await progress_when(caller, lambda now: now.units[0].state == fleet.REPLICA_STATE_DRAINING)
            assert await answer(caller) == old
            await caller.client.abort_rollout("m")
            await stream.aclose()
            ended = await command(up, "rollout", "m", "--status")
            assert error_line(ended).endswith("rolled back: an operator aborted it")
            assert await answer(caller) == new


async def test_a_model_grows_under_load_gives_its_gpus_back_when_idle_and_wakes_for_a_request():
    flags = ["--max-replicas", 2, "--scale-down-after", 1, "--max-num-seqs", 1]
    with sim_up(*WHOLE_GPU, *flags, env={"CUDA_VISIBLE_DEVICES": "0,1"}) as up:

        def claims():
            return len(list(up.folder.glob("dpmesh.gpus.*/*.claim")))

        async with up.calling() as caller:
            assert claims() == 1
            async with under_load(caller, callers=8) as answers:
                await caller.until_ready(2)
                await caller.client.scale("m", min_replicas=0)
            await progress_when(caller, lambda now: not now.units)
            assert claims() == 0

            up.part("scheduler").kill()
            after = await progress_when(caller, lambda now: now.supervisors)
            assert (after.wanted_replicas, after.scaling.min_replicas) == (0, 0)
            async with caller.http.get(f"{up.url}/health") as response:
                assert response.status == 200
            assert [model.id async for model in caller.openai.models.list()] == ["m"]
            assert [await answer(caller)] == list(answers)

            await caller.client.scale("m", 3)
            crowded = await progress_when(
                caller, lambda now: (len(ready_units(now)), len(now.units)) == (2, 3)
            )
            assert (crowded.room, crowded.units[2].waiting_for[:16]) == (2, "room on 1 GPU(s)")
            async with under_load(caller):
                shown = await command(up, "scale", "m", 1, "--wait", "-o", "json")
            assert ([row["ready_replicas"] for row in json.loads(shown.stdout)], claims()) == ([1], 1)
            await caller.client.scale("m", 0)
            await caller.until_ready(0)
            with pytest.raises(MeshError, match="is scaled to zero"):
                await caller.text("Once")

            for call, cause in [
                (caller.client.scale("n", 1), "no model has the name 'n'; the mesh has 'm'"),
                (caller.client.scale("m", 5000), "at most 1024"),
                (caller.client.scale("m", min_replicas=2), "above the maximum of 0"),
                (caller.client.scale("m", scale_down_after_s=float("nan")), "from 1 to 86400"),
                (caller.client.rollout("m", flags=["--x", "y" * 70_000]), "limit of 64 KiB"),
                (caller.client.rollout("m", flags=["v2"]), "must start with the name of one"),
                (caller.client.rollout("m", weights="--v2"), "starts with a dash"),
                (caller.client.abort_rollout("m"), "no rollout of 'm' is under way"),
            ]:
                with pytest.raises(MeshError, match=cause):
                    await call


async def test_replicas_with_no_supervisor_have_a_wanted_count_that_cannot_be_set(mesh):
    caller = await mesh.start(replicas=2)
    assert (await caller.client.progress("m")).unsupervised_replicas == 2
    assert (await caller.client.status())[0].wanted_replicas >= 1
    with pytest.raises(MeshError, match="have no supervisor"):
        await caller.client.scale("m", 3)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("scale m 2 --max-replicas 4", "only one of"),
        ("rollout m", "give --weights"),
        ("rollout m --model v2", "give new weights with --weights"),
        ("rollout m v2", "--weights v2"),
        ("up m --engine sim --min-replicas 3 --max-replicas 2", "is above --max-replicas 2"),
    ],
)
def test_a_wrong_command_line_is_refused_before_anything_is_asked(words, cause):
    result = dpctl(*words.split())
    assert (result.returncode, cause in error_line(result)) == (2, True), result.stderr
