"""dpctl, `LLM` and Ray Serve on one Ray cluster, with the sim engine. test_cluster.py runs them."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager

import aiohttp
import psutil
import pytest
from ray import serve

from dpmesh import LLM, SamplingParams
from dpmesh._tasks import cancel_and_wait
from dpmesh.v1 import fleet_pb2 as fleet
from examples import ray_serve
from tests.supervisor.ray.cluster import HEAD, HOME, LIMIT_S, LOGS, Cluster, ray_up
from tests.support.caller import joined
from tests.support.processes import dpctl, error_line
from tests.support.waiting import wait_until

SIM = ["m", "--engine", "sim"]
SLOW = ["--sim-speed", 0.1]  # so that a load leaves the processor to Ray


@pytest.fixture(scope="module")
def shared():
    return Cluster()


@pytest.fixture
def cluster(shared):
    yield shared
    wait_until(lambda: not shared.groups() and not shared.replicas(), LIMIT_S)


@asynccontextmanager
async def load(caller, callers):
    """Leaving lets the open requests finish. Every one must have had the same, whole answer."""
    answers, going = [], True

    async def ask():
        while going:
            answers.append(await caller.text("Once", max_tokens=10, temperature=0))

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(ask())
        yield answers
        going = False
    assert [len(answer.split()) for answer in set(answers)] == [10]


async def run(up, *words):
    """A dpctl command, while the test's own requests go on."""
    result = await asyncio.to_thread(up.dpctl, *words, limit_s=LIMIT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout


async def until(condition):
    """Ray takes seconds over most things, and needs the processor meanwhile."""
    async with asyncio.timeout(LIMIT_S):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def until_ready(caller, count):
    async def reached():
        return len(await caller.ready()) == count

    await until(reached)


async def until_states(caller, *states):
    async def reached():
        return sorted(replica.state for replica in await caller.client.replicas()) == sorted(states)

    await until(reached)


async def test_from_no_gpus_it_grows_under_load_and_goes_back_to_none(cluster):
    assert cluster.gpus() == 0
    bounds = ["--min-replicas", 0, "--max-replicas", 2, "--scale-down-after", 1]
    with ray_up(*SIM, *SLOW, *bounds, "--max-num-seqs", 2, "--drain-timeout", LIMIT_S) as up:
        async with up.calling(up.token) as caller:
            await until(caller.client.status)
            async with load(caller, 12) as answers:

                async def both_serve():
                    return sum(replica.load.served > 0 for replica in await caller.ready()) == 2

                await until(both_serve)
                assert cluster.gpus() == 2
            await asyncio.to_thread(cluster.wait_for_no_gpus)
            assert not cluster.groups()
            assert await caller.client.replicas() == []

            stream = caller.client.generate("Once", max_tokens=100, temperature=0)
            first = await anext(stream)  # it was held until a node was back
            stopping = asyncio.create_task(asyncio.to_thread(dpctl, "ray", "down", limit_s=LIMIT_S))
            text = joined([first, *[response async for response in stream]])
            assert text.startswith(answers[0])
            assert len(text.split()) == 100
        assert (await stopping).stdout == "Stopped m\n"
        assert not cluster.groups()
        assert up.popen.wait() == 0


async def test_a_pipeline_spans_nodes_that_are_each_too_small(cluster):
    with ray_up(*SIM, "-pp", 2, "--replicas", 1) as up:
        async with up.calling(up.token) as caller:
            await until_ready(caller, 1)
            assert len((await caller.text("Once", max_tokens=5)).split()) == 5
        (group,) = cluster.groups()
        assert len(set(group["bundles_to_node_id"].values())) == 2
        up.popen.terminate()  # Ray has a handler of its own for this signal, which aborts
        assert up.popen.wait() == 0


async def test_the_ranks_of_an_expert_parallel_group_span_nodes(cluster):
    with ray_up(*SIM, "-dp", 2, "--enable-expert-parallel", "--replicas", 1) as up:
        async with up.calling(up.token) as caller:
            await until_ready(caller, 2)
            assert len((await caller.text("Once", max_tokens=5)).split()) == 5
        (group,) = cluster.groups()
        assert len(set(group["bundles_to_node_id"].values())) == 2


async def test_rollout_scale_and_restart_lose_no_request(cluster):
    with ray_up(*SIM, *SLOW, "--replicas", 1) as up:
        async with up.calling(up.token) as caller:
            await until_ready(caller, 1)
            async with load(caller, 2):
                await run(up, "rollout", "m", "--max-num-seqs", 7)
                bad = await asyncio.to_thread(up.dpctl, "rollout", "m", "--no-such-flag", limit_s=LIMIT_S)
                assert "--no-such-flag" in error_line(bad)
                await run(up, "scale", "m", 2, "--wait")
                assert [each.info.capacity.max_num_seqs for each in await caller.ready()] == [7, 7]

                first = (await caller.ready())[0].info.id
                groups = {group["placement_group_id"] for group in cluster.groups()}
                await caller.client.restart(first)

                async def restarted():
                    return any(each.info.id == first and each.restarts for each in await caller.ready())

                await until(restarted)
                assert {group["placement_group_id"] for group in cluster.groups()} == groups
                assert len(groups) == 2
                assert "draining" in (await caller.client.read_log(first)).text


def test_a_flag_that_the_node_refuses_ends_the_command_with_its_reason(cluster, tmp_path):
    ran = dpctl("ray", "up", *SIM, "--replicas", 1, "--log-dir", tmp_path, "--no-such-flag", limit_s=LIMIT_S)
    assert ran.stderr.endswith(": sim engine: unrecognized arguments: --no-such-flag\n")
    assert ran.returncode == 2


def test_llm_and_batch_give_the_same_answer_and_free_their_gpus(cluster, tmp_path):
    with LLM("m", engine="sim", replicas=1, ray_address="auto", ray_resources={"CPU": 1}) as llm:
        (result,) = llm.generate("Once", SamplingParams(max_tokens=5, temperature=0))
        assert [group["bundles"] for group in cluster.groups()] == [{0: {"CPU": 1, "GPU": 1}}]
    wait_until(lambda: not cluster.groups())

    (tmp_path / "in").write_text('{"prompt": "Once", "max_tokens": 5, "temperature": 0}')
    files, logs = [tmp_path / "in", "-o", tmp_path / "out"], ["--log-dir", tmp_path]
    ran = dpctl(
        "batch", *files, "--model", *SIM, *logs, "--replicas", 1, "--ray-address", "auto", limit_s=LIMIT_S
    )
    assert ran.returncode == 0, ran.stderr
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["text"] == result.outputs[0].text
    assert any(f"engine on {HEAD}:" in path.read_text() for path in tmp_path.glob("*.log"))


async def test_the_ray_serve_example_streams_an_answer_and_passes_on_a_refusal(cluster):
    env = {"XDG_STATE_HOME": f"{HOME}/.local/state"}  # where Ray's workers look for the token
    with ray_up(*SIM, "--replicas", 1, "--port", 8001, "--max-model-len", 200, env=env):
        serve.start(proxy_location="HeadOnly")
        try:
            serve.run(ray_serve.app)
            async with aiohttp.ClientSession("http://127.0.0.1:8000") as http:

                async def routed():
                    async with http.get("/-/routes") as reply:
                        return reply.ok and await reply.json()

                await until(routed)
                async with http.post("/", data="Some text.") as reply:
                    assert (reply.status, len((await reply.text()).split())) == (200, 100)
                async with http.post("/", data="word " * 300) as reply:
                    assert reply.status == 400
                    assert "maximum" in await reply.text()
        finally:
            await serve.shutdown_async()


async def test_replicas_wait_for_a_node_outlive_its_loss_and_end_with_their_owner(cluster):
    """The autoscaler's nodes are too small for these."""
    with ray_up(*SIM, "-tp", 2, "--replicas", 2, *SLOW, env={"HF_TOKEN": "hf_secret"}) as up:
        async with up.calling(up.token) as caller:
            await until_states(caller, fleet.REPLICA_STATE_PENDING, fleet.REPLICA_STATE_PENDING)
            assert (await run(up, "replicas", "list")).count("a Ray node with 2 GPU free") == 2
            assert [group["strategy"] for group in cluster.groups()] == ["STRICT_PACK"] * 2

            with cluster.host(2) as host:
                await until_states(caller, fleet.REPLICA_STATE_READY, fleet.REPLICA_STATE_PENDING)
                (replica,) = await caller.ready()
                assert replica.info.host == host
                (process,) = [each for each in cluster.replicas() if "replica" in each.cmdline()]
                assert process.environ()["CUDA_VISIBLE_DEVICES"] == "0,1"
                assert process.environ()["HF_TOKEN"] == "hf_secret"
                shown = " ".join(
                    word for each in psutil.process_iter(["cmdline"]) for word in each.info["cmdline"] or ()
                )
                endless = asyncio.create_task(caller.text("Once", max_tokens=30_000))
                await caller.until_sequences(1)
                await asyncio.to_thread(wait_until, lambda: "with the sim engine" in up.logs(), LIMIT_S)

            await until_states(caller, fleet.REPLICA_STATE_PENDING, fleet.REPLICA_STATE_PENDING)
            assert "serves 'm' with the sim engine" in await run(up, "replicas", "logs", replica.info.id)
            with cluster.host(2) as host:
                await until_states(caller, fleet.REPLICA_STATE_READY, fleet.REPLICA_STATE_PENDING)
                assert [replica.info.host for replica in await caller.ready()] == [host]
                await caller.until_sequences(1)
                assert not endless.done()
                await cancel_and_wait(endless)
                up.popen.send_signal(signal.SIGKILL)
                wait_until(lambda: not cluster.groups() and not cluster.replicas(), LIMIT_S)

        shown += "".join(path.read_text(errors="replace") for path in LOGS.rglob("*") if path.is_file())
        assert "Runner" in shown
        assert up.token not in shown + up.logs()
        assert "hf_secret" not in shown + up.logs()
