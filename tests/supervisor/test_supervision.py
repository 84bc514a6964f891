"""Real processes that are killed, stopped and restarted."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from dpmesh import MeshError
from tests.support.caller import COMPLETIONS, joined
from tests.support.processes import ROOT, THIS_BIN, dpctl, error_line, running, sim_up, starting_up
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 300}
STUBBORN = {"PYTHONPATH": f"{Path(__file__).with_name('stubborn')}:{ROOT}/src"}


def grandchildren(up):
    return [process for process in up.family() if process.name() == "sleep"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def until_restarts(caller, expected):
    async def reached():
        try:
            return [replica.restarts for replica in await caller.ready()] == expected
        except MeshError:
            return False

    await until(reached)


def test_descendants_are_gone_before_a_killed_replica_is_replaced():
    with sim_up(env=STUBBORN) as up:
        (first,) = grandchildren(up)
        os.kill(up.replicas()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: set(grandchildren(up)) - {first})
        assert is_gone(first)


def test_killing_the_supervisor_during_a_load_takes_even_a_stopped_replica():
    with starting_up("m", "--engine", "sim", env={**STUBBORN, "STUBBORN_LOAD_S": "999"}) as up:
        wait_until(lambda: grandchildren(up))
        up.part("replica").suspend()
        up.popen.kill()
        wait_until(lambda: not up.family())


async def test_a_stopped_replica_loses_its_streams_to_another_and_rejoins():
    with sim_up("--replicas", 2, "--stall-timeout", 600) as up:
        async with up.calling() as caller:
            streams = [caller.client.generate(f"Once {i}", **GREEDY) for i in range(4)]
            begun = [[await anext(stream)] for stream in streams]
            (stopped,) = [r.info.pid for r in await caller.ready() if r.info.id == begun[0][0].replica_id]
            os.kill(stopped, signal.SIGSTOP)
            for responses, stream in zip(begun, streams, strict=True):
                responses += [response async for response in stream]
            await caller.until_ready(1)
            os.kill(stopped, signal.SIGCONT)
            await until_restarts(caller, [0, 0])
            expected = await asyncio.gather(*(caller.text(f"Once {i}", **GREEDY) for i in range(4)))
            assert list(map(joined, begun)) == expected
            await caller.until_idle()


async def test_slow_idle_and_unheard_replicas_are_left_alone_and_a_silent_one_is_not():
    env = {**STUBBORN, "STUBBORN_LOAD_S": "5"}
    with sim_up("--stall-timeout", 4, "--max-num-batched-tokens", 64, "--max-num-seqs", 2, env=env) as up:
        async with up.calling() as caller:
            unread = await caller.post(COMPLETIONS, prompt="Once", max_tokens=99_999, stream=True)
            prefill = asyncio.create_task(caller.text([7] * 45_000, max_tokens=1))  # 6 s with no output
            await caller.until_sequences(2)
            paused = [up.part("scheduler"), psutil.Process(up.popen.pid)]
            for process in paused:
                process.suspend()
            assert await prefill
            for process in paused:
                process.resume()
            unread.close()
            await until_restarts(caller, [0])
            await caller.until_idle()
            up.part("replica").suspend()
            await until_restarts(caller, [1])
            assert "no sign of life" in up.replicas()[0]["last_error"]


async def test_the_scheduler_and_the_shim_restart_alone():
    with sim_up() as up:
        async with up.calling() as caller:
            pid = up.replicas()[0]["pid"]
            stream = await caller.openai.completions.create(model="m", prompt="Once", stream=True, **GREEDY)
            up.part("scheduler").kill()
            assert await caller.json(COMPLETIONS, prompt="Once")
            assert "".join([chunk.choices[0].text async for chunk in stream]) == await answer(caller)
            up.part("shim").kill()
            up.expect("shim: ready")
            await until_restarts(caller, [0])
            assert await caller.json(COMPLETIONS, prompt="Once")
            assert up.replicas()[0]["pid"] == pid


async def answer(caller):
    return (await caller.json(COMPLETIONS, prompt="Once", **GREEDY))["choices"][0]["text"]


@pytest.mark.parametrize("whom", ["replica", "shim", "up"])
async def test_a_signal_lets_ten_streams_finish(whom):
    with sim_up() as up:
        async with up.calling() as caller:
            create = caller.openai.completions.create
            streams = [await create(model="m", prompt="Once", stream=True, **GREEDY) for _ in range(10)]
            if whom == "up":
                os.killpg(up.popen.pid, signal.SIGINT)
            else:
                up.part(whom).terminate()
            texts = {"".join([chunk.choices[0].text async for chunk in stream]) for stream in streams}
        assert [len(text.split()) for text in texts] == [300]
        if whom == "up":
            assert up.popen.wait() == 0


async def test_at_the_drain_deadline_a_caller_is_told():
    with sim_up("--drain-timeout", 0.2) as up:
        async with up.calling() as caller:
            async with caller.post(COMPLETIONS, prompt="Once", max_tokens=99_999, stream=True) as response:
                up.popen.terminate()
                assert "event: error" in (await response.text())[-500:]
        assert up.popen.wait() == 0


async def test_requests_wait_while_the_only_replica_drains_for_a_restart():
    with sim_up() as up:
        async with up.calling() as caller:
            holder = caller.client.generate("Once", max_tokens=100_000)
            await caller.client.restart((await anext(holder)).replica_id)
            await caller.until_ready(0)
            waiting = asyncio.create_task(caller.text("Once", max_tokens=1))
            await caller.until_queued(1)
            await holder.aclose()
            assert await waiting


def test_drain_restart_and_logs_reach_a_host_that_has_joined():
    with sim_up() as up:
        with running(THIS_BIN / "dpctl", "up", "far", "--engine", "sim", "--join", up.scheduler):
            up.dpctl("wait", "--ready", 2)
            (far,) = [replica for replica in up.replicas() if replica["model"] == "far"]
            assert up.dpctl("replicas", "restart", far["id"], "--wait").stdout.endswith("is ready\n")
            assert up.dpctl("replicas", "logs", far["id"]).stdout.count("serves 'far'") == 2
            assert up.dpctl("replicas", "drain", "--host", far["host"], "--wait").stdout.count("drained") == 2
        assert "no replica has the id" in error_line(up.dpctl("replicas", "logs", "nobody"))
        assert "draining, with 0" in dpctl("drain-shim", up.grpc, "--wait").stdout


def test_the_whole_mesh_runs_on_ipv6():
    with sim_up("--listen", "[::1]:0", "--host", "::1") as up:
        assert up.url.startswith("http://[::1]:")
        assert up.replicas()[0]["address"].startswith("[::1]:")
        assert len(up.dpctl("generate", "Once", "--max-tokens", 3).stdout.split()) == 3


FORKING = """
import asyncio, os, sys, dpmesh

async def main():
    async with dpmesh.connect(sys.argv[1]) as client:
        stream = client.generate("Once", max_tokens=50)
        await anext(stream)
        if not (pid := os.fork()):
            try:
                client.generate("Once").asend(None).send(None)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(pid, 0)
        print([response async for response in stream][-1].usage.completion_tokens, "tokens")

asyncio.run(main())
"""


def test_a_client_refuses_to_work_in_a_fork_and_its_parent_carries_on():
    with sim_up() as up, running(sys.executable, "-c", FORKING, up.scheduler) as script:
        assert script.popen.wait(60) == 0
        assert "does not survive a fork" in script.output
        assert "50 tokens" in script.output
