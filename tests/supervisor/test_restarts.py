"""`dpctl up` and the commands that wait on it outlast the loss of a scheduler, its logs or every process."""

import asyncio
import json
import shutil
from contextlib import suppress

import psutil
import pytest

from dpmesh import MeshError
from tests.support.processes import FREE_PORTS, THIS_BIN, dpctl, error_line, running, sim_up, starting_up
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow
UNSAVED = "lasts until `dpctl up` restarts"


def kill_everything(up):
    up.popen.kill()
    for process in up.family():
        with suppress(psutil.Error):
            process.kill()


def answer(up, model):
    result = up.dpctl("generate", "Once", "--model", model, "--temperature", 0, "--max-tokens", 8)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_state_folder_brings_back_counts_weights_and_adapters_until_the_command_changes(tmp_path):
    flags = ["--state-dir", tmp_path, "--replicas", 1, "--ttft", 30]
    with sim_up(*flags) as up:
        first = answer(up, "m")
        for words in (
            "rollout m --weights tuned",
            "weights update retuned",
            "scale m 2 --wait",
            "lora add sql org/sql",
            "slo m --tpot 2",
        ):
            result = up.dpctl(*words.split())
            assert (result.returncode, UNSAVED in result.stderr) == (0, False), result.stderr
        changed = [answer(up, name) for name in ("m", "sql")]
        assert first not in changed
        assert up.dpctl("scale", "m", 3).returncode == 0
        kill_everything(up)

    with sim_up(*flags) as up:
        assert "3 replica(s); the weights tuned; the adapter(s) sql" in up.expect(r"m: resuming from .*")[0]
        assert [answer(up, name) for name in ("m", "sql")] == changed
        assert [replica["state"] for replica in up.replicas()] == ["ready"] * 3
        assert "leaving" not in up.output
        slo = json.loads(up.dpctl("slo", "m", "-o", "json").stdout)
        assert (slo["stated"], slo["ttft_s"], slo["tpot_s"]) == (["tpot_s", "ttft_s"], 30, 2)

    with sim_up(*flags, "--max-num-seqs", 8) as up:
        assert "the weights tuned" in up.expect(r"m: its command line has changed, so .* dropped: .*")[0]
        assert (answer(up, "m"), len(up.replicas())) == (first, 1)
        assert json.loads(up.dpctl("lora", "list", "-o", "json").stdout) == []


def test_a_damaged_state_file_stops_the_start_and_is_kept(tmp_path):
    (path := tmp_path / "state.json").write_text('{"format": 1, "mod')
    result = dpctl("up", "m", "--engine", "sim", *FREE_PORTS, "--state-dir", tmp_path)
    assert (result.returncode, error_line(result).startswith(f"{path} is damaged")) == (2, True)
    assert path.read_text() == '{"format": 1, "mod'


@pytest.fixture(scope="module")
def up():
    with sim_up("--replicas", 1, "--drain-timeout", 600) as up:
        yield up


def test_without_a_state_folder_each_change_says_how_long_it_lasts(up):
    for words in ("scale m 1", "lora add sql org/sql", "rollout m --max-num-seqs 9"):
        result = up.dpctl(*words.split())
        assert (result.returncode, UNSAVED in result.stderr) == (0, True), result.stderr
    assert UNSAVED not in up.dpctl("scale", "m").stderr


def test_a_cleaner_may_take_the_temporary_folders(up):
    for folder in up.folder.glob("dpmesh*"):
        shutil.rmtree(folder)
    (replica,) = up.replicas()
    assert "serves 'm'" in up.dpctl("replicas", "logs", replica["id"]).stdout
    up.part("scheduler").kill()
    up.expect("scheduler: ready")
    assert up.dpctl("wait", "--ready", 1).returncode == 0
    assert up.dpctl("replicas", "restart", replica["id"], "--wait").returncode == 0
    assert "serves 'm'" in up.logs()


@pytest.mark.parametrize(("verb", "outcome"), [("restart", "is ready"), ("drain", "is drained")])
async def test_a_wait_outlasts_a_restart_of_the_scheduler(up, verb, outcome):
    async def is_draining():
        with suppress(MeshError):
            return [replica.load.running for replica in await caller.client.replicas()] == [1] and (
                not await caller.ready()
            )

    async with up.calling() as caller:
        (replica,) = await caller.ready()
        stream = caller.client.generate("Once", max_tokens=100_000)
        await anext(stream)
        waiting = asyncio.create_task(
            asyncio.to_thread(up.dpctl, "replicas", verb, replica.info.id, "--wait")
        )
        await until(is_draining)
        await caller.client.progress("m")  # by when the command has had its answer, and is waiting
        starts = up.output.count("scheduler: ready")
        up.part("scheduler").kill()
        await until(lambda: up.output.count("scheduler: ready") > starts)
        await until(is_draining)
        assert not waiting.done()
        await stream.aclose()
        result = await waiting
    assert (result.returncode, outcome in result.stdout) == (0, True), result.stderr


def test_every_part_takes_a_list_of_schedulers_and_follows_the_standby():
    scheduler = [THIS_BIN / "dpctl", "scheduler", "--listen", "127.0.0.1:0"]
    with running(*scheduler) as first, running(*scheduler) as second:
        addresses = [each.expect(r"listening on (\S+)\n")[1] for each in (first, second)]
        env = {"DPCTL_SCHEDULER": ",".join(addresses)}
        with starting_up("m", "--engine", "sim", "--join", env["DPCTL_SCHEDULER"]):
            assert dpctl("wait", env=env).returncode == 0
            before = dpctl("generate", "Once", "--temperature", 0, env=env).stdout
            first.popen.kill()
            assert dpctl("generate", "Once", "--temperature", 0, env=env).stdout == before != ""
            wait_until(lambda: "joined" in second.output)
            assert dpctl("scale", "m", 2, "--wait", env=env).returncode == 0
