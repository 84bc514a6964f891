"""`dpctl up` and the commands around it, as processes."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
from contextlib import ExitStack

import grpc
import psutil
import pytest

from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.caller import COMPLETIONS
from tests.support.engines import require
from tests.support.processes import ROOT, THIS_BIN, dpctl, error_line, running, sim_up, starting_up
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up():
    with sim_up("-tp", 2, "--sim-speed", 5, env={"CUDA_VISIBLE_DEVICES": "4,5,6,7,9"}) as up:
        yield up


def test_each_replica_gets_its_own_gpus(up):
    environs = [psutil.Process(replica["pid"]).environ() for replica in up.replicas()]
    assert [environ["CUDA_VISIBLE_DEVICES"] for environ in environs] == ["4,5", "6,7"]
    assert "Left unused: GPU 9" in up.output
    assert "The engine is sim" in up.output


def test_everything_listens_on_loopback(up):
    sockets = [c for process in up.family() for c in process.net_connections() if c.status == "LISTEN"]
    assert len({c.laddr for c in sockets}) == 5
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} == {"127.0.0.1"}


def test_the_printed_curl_line_works(up):
    command = shlex.split(up.expect(r"curl .*")[0])
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert answer["choices"][0]["message"]["content"]


def test_grpcurl_streams_by_reflection(up):
    grpcurl = require(ROOT / ".venv" / "grpcurl" / "bin" / "grpcurl")
    request = '{"text": "Once", "sampling": {"max_tokens": 40}}'
    command = [grpcurl, "-plaintext", "-d", request, up.grpc, "dpmesh.v1.Inference/Generate"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count('"outputs"') > 1
    assert '"completion_tokens": 40' in output


def test_generate_reads_its_prompt_as_editors_save_it(up):
    options = ["--temperature", 0, "--max-tokens", 5]
    answer = up.dpctl("generate", "one\ntwo", *options).stdout
    assert len(answer.split()) == 5
    assert up.dpctl("generate", "-", *options, input="\ufeffone\r\ntwo").stdout == answer
    assert "'gpt' does not exist" in error_line(up.dpctl("generate", "Once", "--model", "gpt"))


def test_list_status_and_drain(up):
    first, _ = up.replicas()
    fields = "id model state address pid running waiting queued_tokens free_blocks total_blocks seq_headroom"
    assert first.keys() >= {*fields.split(), "utilization", "served", "restarts"}
    assert up.dpctl("replicas", "drain", first["id"]).stdout == f"{first['id']} is drained\n"
    assert up.dpctl("status").stdout.splitlines()[1].split()[:4] == ["m", "1/2", "no", "0%"]
    wait_until(
        lambda: "1 of 2 replica(s) ready" in error_line(up.dpctl("wait", "--ready", 2, "--timeout", 2))
    )
    up.dpctl("replicas", "drain", first["id"], "--undo")
    assert up.dpctl("replicas", "list").stdout.count(" ready ") == 2


async def test_metrics_count_requests_and_keep_unknown_names_out_of_labels(up):
    async with up.calling() as caller:
        await caller.json(COMPLETIONS, model="m", prompt="a secret prompt")
        async with caller.post(COMPLETIONS, model="invented", prompt="a secret prompt") as response:
            assert response.status == 404
        async with caller.http.get(f"{up.url}/metrics") as response:
            text = await response.text()
    counts = [line for line in text.splitlines() if line.startswith("dpmesh_request_duration_seconds_count")]
    assert any('outcome="model_not_found"' in line for line in counts)
    assert any('outcome="ok"' in line and COMPLETIONS in line for line in counts)
    assert text.count("\ndpmesh_replica_free_blocks{") == 2
    assert "invented" not in text
    assert "secret" not in up.logs() + up.output


def test_a_second_scheduler_or_shim_on_a_used_port_names_it(up):
    assert up.scheduler in error_line(dpctl("scheduler", "--listen", up.scheduler))
    port = up.url.rpartition(":")[2]
    with starting_up("m", "--engine", "sim", "--port", port) as second:
        second.expect(f"error: cannot listen on 127.0.0.1:{port}: Address already in use")
        assert second.popen.wait() == 1


def test_a_replica_started_alone_joins_with_another_model(up):
    words = ["replica", "other\x1b[31m", "--engine", "sim", "--scheduler", up.scheduler]
    with running(THIS_BIN / "dpctl", *words):
        assert up.dpctl("wait", "--ready", 3).returncode == 0
        assert "other\\x1b[31m" in up.dpctl("replicas", "list").stdout
    wait_until(lambda: len(up.replicas()) == 2)


async def test_fresh_and_restarted_replicas_sample_differently():
    with sim_up("--replicas", 4, "--max-num-seqs", 1, "--policy", "round-robin") as up:
        async with up.calling() as caller:

            async def samples(**seed):
                return [await caller.text("Once", max_tokens=8, **seed) for _ in range(4)]

            first = await samples()
            assert len(set(first)) == 4
            assert len(set(await samples(seed=0))) == 1
            os.kill(up.replicas()[0]["pid"], signal.SIGKILL)

            async def restarted():
                return [replica.restarts for replica in await caller.ready()] == [1, 0, 0, 0]

            await until(restarted)
            assert not set(await samples()) & set(first)


async def test_one_crash_under_500_requests_is_logged_once():
    with sim_up("--sim-crash-on", "boom", "--sim-speed", 5) as up:
        async with up.calling() as caller:
            asks = [
                asyncio.create_task(caller.json(COMPLETIONS, prompt="a", max_tokens=200)) for _ in range(500)
            ]
            await caller.until_sequences(500)
            address = up.replicas()[0]["address"]
            await crash(address)
            assert len(await asyncio.gather(*asks)) == 500
        assert up.logs().count("the engine died") == 1
        assert "Traceback" not in up.logs()


async def crash(address):
    async with grpc.aio.insecure_channel(address) as channel:
        with pytest.raises(grpc.aio.AioRpcError):
            await InferenceStub(channel).Generate(GenerateRequest(text="boom")).read()


def test_a_model_that_never_loads_is_tried_three_times_and_its_first_error_shown():
    with sim_up() as up:
        words = ["up", "broken", "--engine", "sim", "--sim-crash-on", "broken", "--join", up.scheduler]
        with running(THIS_BIN / "dpctl", *words) as joined:
            waited = up.dpctl("wait", "--model", "broken")
            assert "model 'broken' failed to load" in waited.stderr.splitlines()[-1]
            assert (waited.returncode, joined.popen.wait()) == (1, 1)
            assert joined.output.count("will restart") == 2
            assert "model 'broken' failed to load" in joined.output.splitlines()[-1]


@pytest.mark.parametrize("attempt", range(2))
def test_two_meshes_start_together_without_cross_talk(attempt):
    with ExitStack() as stack:
        meshes = {m: stack.enter_context(starting_up(m, "--engine", "sim", "--replicas", 4)) for m in "ab"}
        for model, up in meshes.items():
            assert [replica["model"] for replica in up.wait_ready().replicas()] == [model] * 4


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_up(stop):
    with sim_up() as up:
        assert len(up.family()) > 3
        os.killpg(up.popen.pid, stop)
        assert up.popen.wait() == (-stop if stop == signal.SIGKILL else 0)
        wait_until(lambda: not up.family())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("up m", "vLLM is not installed"),
        ("up m --engine sim --listen 127.0.0.1:0 --port 0 --grpc-port 0 --max-num-seq 4", "--max-num-seq"),
        ("up m --replicas 0", "--replicas: must be at least 1"),
        ("status --schedular x", "did you mean --scheduler?"),
        ("status --scheduler localhost", "is not HOST:PORT"),
        ("scheduler --listen 0.0.0.0:0", "--insecure"),
    ],
)
def test_a_wrong_command_line_exits_2_with_the_cause(words, cause, tmp_path):
    result = dpctl(*words.split(), env={"TMPDIR": str(tmp_path)})
    assert cause in error_line(result)
    assert result.returncode == 2


@pytest.mark.parametrize("words", ["status", "replicas list", "generate Once", "wait --timeout 1"])
def test_without_a_scheduler_each_command_names_the_address(words):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = dpctl(*words.split(), env={"DPCTL_SCHEDULER": address})
    assert f"no scheduler answers at {address}" in error_line(result)
