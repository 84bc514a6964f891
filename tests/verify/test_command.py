"""`dpctl verify`, as a user runs it. Overhead and the profile's fit depend on speed, so need not pass."""

import json
import secrets
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.engines import MODEL, REAL_ENV, REAL_FLAGS, TIMED_ENV, TIMED_FLAGS, real_bin, timed_bin
from tests.support.processes import ROOT, dpctl, error_line

LIMIT_S = 880
ON_ONE_GPU = ["--gpus", "0,0", "--gpu-memory-utilization", 0.4]


def verify(folder, *words, env=None, **options):
    with tempfile.TemporaryDirectory() as own:  # where a mesh claims its GPUs
        env = {"TMPDIR": own, **(env or {})}
        done = dpctl("verify", *words, "--log-dir", folder, "-o", "json", env=env, limit_s=LIMIT_S, **options)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] == (done.returncode == 0)
    return done, report, {each["check"]: f"{each['result']}: {each['detail']}" for each in report["checks"]}


@pytest.fixture
def faulty():
    file = Path("/dev/shm", f"dpmesh-test-{secrets.token_hex(4)}")
    yield {
        "PYTHONPATH": f"{Path(__file__).parent}/faulty:{TIMED_ENV['PYTHONPATH']}",
        "FAULTY_FILE": str(file),
    }
    file.unlink(missing_ok=True)


@pytest.mark.slow
def test_a_shared_device_and_memory_left_behind_fail_and_sim_cannot_pass(tmp_path, faulty):
    flags = ["--engine", "sim", "--max-model-len", 512, "--max-num-seqs", 4, "--stall-timeout", 5]
    done, report, checks = verify(tmp_path, "m", *flags, *ON_ONE_GPU, "--api-key", "hunter22", env=faulty)
    assert checks["devices"] == "fail: replicas 0 and 1 are both on GPU 0"
    assert checks["memory"] == f"fail: memory was left behind: {faulty['FAULTY_FILE']} holds 64 MiB"
    assert checks["kill"][:26] == checks["freeze"][:26] == "pass: 4 streams were whole"
    assert error_line(done).startswith(
        "not verified: devices, memory failed; answers, overhead could not run"
    )
    assert "--api-key has no effect" in done.stderr
    assert "hunter22" not in done.stdout + done.stderr
    assert f"{socket.gethostname()}-" not in done.stdout

    (tmp_path / "report.json").write_text(done.stdout)
    (tmp_path / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n0,90,9\n1,90,9\n")
    simulated = dpctl("simulate", "trace.csv", "--profile", "report.json", "--rate", 1, cwd=tmp_path)
    assert (simulated.returncode, report["profile"]["max_num_seqs"]) == (0, 4)


@pytest.mark.slow
def test_a_mesh_that_cannot_start_is_reported_and_a_wrong_flag_is_refused(tmp_path):
    _, report, checks = verify(tmp_path, "broken", "--engine", "sim", "--sim-crash-on", "oke")
    assert "failed to load" in checks.pop("start")
    assert (set(checks.values()), report["profile"]) == ({"skip: the mesh did not run"}, None)
    env = {"PYTHONPATH": f"{ROOT}/tests/supervisor/stubborn", "STUBBORN_LOAD_S": "999"}
    _, _, checks = verify(tmp_path, "m", "--engine", "sim", "--ready-timeout", 3, env=env)
    assert checks["start"] == "fail: after 3 s, the replicas were not ready (--ready-timeout)"
    for flag in ("--max-num-sequences=4", "--join=127.0.0.1:1", "-fmesh.yaml"):
        assert dpctl("verify", "m", "--engine", "sim", flag).returncode == 2


@pytest.mark.vllm
@pytest.mark.extra
def test_wrong_tokens_are_laid_to_their_replica(tmp_path, faulty):
    flags = [*TIMED_FLAGS, "--replicas", 2, "--max-model-len", 1024, "--stall-timeout", 10]
    _, report, checks = verify(tmp_path, MODEL, *flags, env=faulty, bin=timed_bin())
    assert checks["answers"].startswith("fail: replica 1 gave wrong tokens: token 1 of its answer")
    assert report["profile"]["async_scheduling"]


@pytest.mark.vllm
@pytest.mark.extra
def test_real_weights_pass(tmp_path):
    flags = [*REAL_FLAGS, "--replicas", 2, "--max-model-len", 1024]
    _, report, checks = verify(tmp_path, MODEL, *flags, env=REAL_ENV, bin=real_bin())
    assert report["profile"]["kv_block_tokens"] == 128
    assert "fit" in checks.pop("profile")
    assert "against plain vLLM's" in checks.pop("overhead")
    assert [outcome for outcome in checks.values() if not outcome.startswith("pass")] == []
    assert all("equal plain vLLM's" in checks[name] for name in ("answers", "kill", "freeze"))
