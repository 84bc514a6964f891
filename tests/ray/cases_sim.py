"""dpctl, `LLM` and Ray Serve on one Ray cluster, with the sim engine. test_cluster.py runs them."""

import asyncio
import json
import signal
import sys
from contextlib import asynccontextmanager

import psutil
import pytest

from dpmesh import LLM, SamplingParams
from dpmesh._tasks import background
from dpmesh.v1 import fleet_pb2 as fleet
from tests.ray.cluster import HEAD, LIMIT_S, LOGS, Cluster, ray_up
from tests.support.caller import joined
from tests.support.processes import ROOT, dpctl, error_line
from tests.support.waiting import until, wait_until

SIM = ["m", "--engine", "sim"]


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
            answers.append(await caller.text("Once", max_tokens=50, temperature=0))

    async with asyncio.TaskGroup() as group:
        for _ in range(callers):
            group.create_task(ask())
        yield answers
        going = False
    assert [len(answer.split()) for answer in set(answers)] == [50]


async def run(up, *words):
    """A dpctl command, while the test's own requests go on."""
    result = await asyncio.to_thread(up.dpctl, *words, limit_s=LIMIT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout


async def until_states(caller, *states):
    async def reached():
        replicas = sorted(await caller.client.replicas(), key=lambda replica: replica.info.id)
        return sorted(replica.state for replica in replicas) == sorted(states) and replicas

    return await until(reached, LIMIT_S)


async def test_from_no_gpus_it_grows_under_load_and_goes_back_to_none(cluster):
    assert cluster.gpus() == 0
    bounds = ["--min-replicas", 0, "--max-replicas", 2, "--scale-down-after", 1]
    with ray_up(*SIM, *bounds, "--max-num-seqs", 2) as up:
        async with up.calling(up.token) as caller:
            await until(caller.client.status)
            async with load(caller, 12) as answers:

                async def both_serve():
                    return sum(replica.served > 0 for replica in await caller.ready()) == 2

                await until(both_serve, LIMIT_S)
                assert cluster.gpus() == 2
            await until(lambda: cluster.gpus() == 0, LIMIT_S)
            assert not cluster.groups()
            assert await caller.client.replicas() == []

            stream = caller.client.generate("Once", max_tokens=1000, temperature=0)
            first = await anext(stream)  # it was held until a node was back
            stopping = asyncio.create_task(asyncio.to_thread(dpctl, "ray", "down", limit_s=LIMIT_S))
            text = joined([first, *[response async for response in stream]])
            assert text.startswith(answers[0])
            assert len(text.split()) == 1000
        assert (await stopping).stdout == "Stopped m\n"
        assert not cluster.groups()
        assert up.popen.wait() == 0


async def test_a_pipeline_spans_nodes_that_are_each_too_small(cluster):
    with ray_up(*SIM, "-pp", 2, "--replicas", 1) as up:
        async with up.calling(up.token) as caller:
            await caller.until_ready(1, limit_s=LIMIT_S)
            assert len((await caller.text("Once", max_tokens=5)).split()) == 5
        (group,) = cluster.groups()
        assert len(set(group["bundles_to_node_id"].values())) == 2


async def test_the_ranks_of_an_expert_parallel_group_span_nodes(cluster):
    with ray_up(*SIM, "-dp", 2, "--enable-expert-parallel", "--replicas", 1) as up:
        async with up.calling(up.token) as caller:
            await caller.until_ready(2, limit_s=LIMIT_S)
            assert len((await caller.text("Once", max_tokens=5)).split()) == 5
        (group,) = cluster.groups()
        assert len(set(group["bundles_to_node_id"].values())) == 2


async def test_replicas_wait_for_a_node_outlive_its_loss_and_end_with_their_owner(cluster):
    """The autoscaler's nodes are too small for these."""
    with ray_up(*SIM, "-tp", 2, "--replicas", 2, env={"HF_TOKEN": "hf_secret"}) as up:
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
                stream = caller.client.generate("Once", max_tokens=30_000, temperature=0)
                await anext(stream)
                await stream.aclose()

            await until_states(caller, fleet.REPLICA_STATE_PENDING, fleet.REPLICA_STATE_PENDING)
            assert "serves 'm' with the sim engine" in await run(up, "replicas", "logs", replica.info.id)
            async with background(caller.text("Once", max_tokens=5)) as held:
                await caller.until_queued(1)
                with cluster.host(2) as host:
                    assert len((await held).split()) == 5
                    assert [replica.info.host for replica in await caller.ready()] == [host]
                    up.popen.send_signal(signal.SIGKILL)
                    wait_until(lambda: not cluster.groups() and not cluster.replicas(), LIMIT_S)

        shown += "".join(path.read_text(errors="replace") for path in LOGS.rglob("*") if path.is_file())
        assert "Runner" in shown
        assert up.token not in shown + up.logs()
        assert "hf_secret" not in shown + up.logs()


class TestWithTwoGpus:
    RESOURCES = json.dumps({"node:10.77.0.4": 0.001})

    @pytest.fixture(scope="class", autouse=True)
    def host(self, shared):
        with shared.host(2) as host:
            yield host
