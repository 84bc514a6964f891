"""Each fault that `dpctl doctor` knows, made for real where it can be, and with a fake NVML for GPUs."""

import json
import os
import resource
import socket
import tomllib
from contextlib import suppress
from types import SimpleNamespace

import pynvml
import pytest
import trustme

from dpmesh._cli.commands.doctor import host
from dpmesh._cli.commands.doctor import mesh as checks
from dpmesh._errors import StartError
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh.v1 import fleet_pb2 as fleet
from tests.cli.commands import run
from tests.support.processes import ROOT

TOKEN = "a-token-that-is-long-enough"
GIB = 1 << 30


@pytest.fixture
def doctor(capsys, monkeypatch):
    """Returns the findings by check, once it is seen that the exit code and the fixes agree with them."""
    monkeypatch.delenv("DPCTL_TOKEN", raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 65536))

    async def doctor(scheduler, *flags):
        failed = True
        with suppress(StartError):
            await run("doctor", "--scheduler", scheduler, *flags, "-o", "json")
            failed = False
        findings = json.loads(capsys.readouterr().out)
        assert failed == any(finding["result"] == "fail" for finding in findings)
        assert all(bool(finding["fix"]) == (finding["result"] in ("warn", "fail")) for finding in findings)
        return {finding["check"]: SimpleNamespace(**finding) for finding in findings}

    return doctor


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def install(package, file, text):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise RuntimeError('too slow to import')")
        (tmp_path / package / file).write_text(text)

    return install


@pytest.fixture
def two_gpus(monkeypatch):
    """The second is mostly in use, and the driver supports CUDA 12.4."""
    monkeypatch.setattr(host.gpus, "installed", lambda: {"0": "GPU-aaaa-1", "1": "GPU-bbbb-2"})
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(total=80 * GIB, free=(79, 8)[gpu] * GIB),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)


async def test_a_sound_mesh_passes(mesh, doctor):
    await mesh.start(replicas=2)
    found = await doctor(mesh.scheduler)
    assert {check: finding.result for check, finding in found.items()} == dict.fromkeys(
        ["file-limit", "token", "scheduler", "replicas"], "ok"
    )
    assert found["replicas"].detail == "2 of 2 ready; this host reaches 2"
    assert (await doctor(mesh.scheduler, "--engine", "vllm"))["vllm"].detail == "vLLM is not installed"


async def test_the_token(mesh, doctor, tmp_path):
    await mesh.start(gate=Gate(Credentials(TOKEN)))
    file = tmp_path / "token"

    async def token(text, mode=0o600):
        file.write_text(text)
        file.chmod(mode)
        found = (await doctor(mesh.scheduler, "--engine", "none", "--token-file", file))["token"]
        assert text not in found.detail
        return found

    assert "none was given" in (await doctor(mesh.scheduler))["token"].detail
    assert "is wrong" in (await token("something-else")).detail
    assert "without spaces" in (await token("two words")).detail
    assert "chmod 600" in (await token(TOKEN, 0o644)).fix
    assert (await token(TOKEN)).result == "ok"
    assert checks.token(Credentials("short"), None, None).result == "warn"


async def test_a_scheduler_that_was_named_must_answer(doctor, nobody):
    found = await doctor(nobody, "--engine", "none")
    assert (found["scheduler"].result, nobody in found["scheduler"].detail) == ("fail", True)
    assert "ports" not in found


async def test_a_mismatch_of_tls_is_not_taken_for_no_mesh(mesh, doctor, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    await mesh.start(replicas=0)
    flags = ["--engine", "sim", "--listen", "127.0.0.1:0", "--port", 0, "--grpc-port", 0]
    found = await doctor(mesh.scheduler, *flags, "--tls-ca", tmp_path / "ca.pem")
    assert (found["scheduler"].result, "--tls" in found["scheduler"].detail) == ("fail", True)


async def test_a_port_in_use_is_named_with_its_holder(doctor, nobody):
    flags = ["--engine", "sim", "--listen", "127.0.0.1:0", "--grpc-port", 0, "--port"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = await doctor(nobody, *flags, taken.getsockname()[1])
    assert found["ports"].result == "fail"
    assert "another --port" in found["ports"].fix
    assert f"process {os.getpid()}" in found["ports"].fix
    found = await doctor(nobody, *flags, 0)
    assert (found["ports"].result, found["scheduler"].result) == ("ok", "skip")


async def test_replicas_that_have_failed_or_that_this_host_cannot_reach(nobody):
    replicas = [
        fleet.ReplicaStatus(info={"id": "a", "address": nobody}, state=fleet.REPLICA_STATE_READY),
        fleet.ReplicaStatus(
            info={"id": "b c"}, state=fleet.REPLICA_STATE_FAILED, last_error="no memory\nlog"
        ),
        fleet.ReplicaStatus(info={"id": "d"}, state=fleet.REPLICA_STATE_STARTING),
        fleet.ReplicaStatus(info={"id": "e"}, state=fleet.REPLICA_STATE_PENDING, waiting_for="1 GPU"),
    ]
    cut_off, failed, pending = await checks.replicas(replicas, Credentials())
    assert (pending.result, pending.detail) == ("warn", "e is waiting for 1 GPU")
    assert (cut_off.detail, "--advertise" in cut_off.fix) == (f"this host cannot reach a at {nobody}", True)
    assert (failed.detail, "dpctl replicas logs 'b c'" in failed.fix) == ("b c is failed: no memory", True)


async def test_a_replica_that_cannot_continue_every_answer_is_warned_of():
    abilities = {"a": fleet.CONTINUATION_EXACT, "b": fleet.CONTINUATION_PLAIN, "c": fleet.CONTINUATION_PLAIN}
    infos = [{"id": name, "capacity": {"continuation": ability}} for name, ability in abilities.items()]
    _, found = await checks.replicas([fleet.ReplicaStatus(info=info) for info in infos], Credentials())
    assert (found.result, found.detail.startswith("b and 1 more cannot continue")) == ("warn", True)


async def test_the_table_puts_each_fix_under_its_fault_as_plain_text(nobody, capsys):
    with pytest.raises(StartError, match="these checks failed: token"):
        await run("doctor", "--scheduler", nobody, "--engine", "none", "--token-file", "gone\x1b[2J")
    fault, fix = capsys.readouterr().out.splitlines()[-2:]
    assert fault.split()[:5] == ["FAIL", "token", "cannot", "read", r"gone\x1b[2J:"]
    assert fix.split()[0] == "fix:"


@pytest.mark.parametrize(
    ("version", "result"),
    [
        ("0.31.9", "fail"),
        ("0.32.0", "ok"),
        ("0.35.1rc2.dev3+gabc", "ok"),
        ("0.36.0", "fail"),
        ("dev", "warn"),
    ],
)
def test_the_vllm_version(install, version, result):
    install("vllm", "_version.py", f"__version__: str\n__version__ = version = '{version}'\n")
    assert host.vllm().result == result


def test_the_versions_it_accepts_are_the_projects():
    (wanted,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "vllm"
    ]
    assert wanted in host.vllm().fix


@pytest.mark.parametrize(
    ("visible", "result"), [(None, "ok"), ("1", "ok"), ("GPU-bbbb", "ok"), ("0,2", "fail"), ("", "fail")]
)
def test_visible_gpus(two_gpus, visible, result):
    assert host.gpu({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}).result == result


def test_no_gpu_fails_unless_vllm_is_a_cpu_build(install, tmp_path, monkeypatch):
    monkeypatch.setattr(host.gpus, "installed", dict)
    install("vllm", "_version.py", "")
    assert host.gpu({}).result == "fail"
    (tmp_path / "vllm-0.35.0+cpu.dist-info").mkdir()
    assert host.gpu({}).result == "ok"


@pytest.mark.parametrize(("cuda", "result"), [("12.9", "ok"), ("13.0", "warn")])
def test_an_old_driver_and_a_busy_gpu(two_gpus, install, cuda, result):
    install("torch", "version.py", f"debug = False\ncuda: Optional[str] = '{cuda}'\n")
    driver, memory = host.driver({}, should_be_idle=True)
    assert (driver.result, memory.detail) == (result, "GPU 1 has 8.0 of 80.0 GiB free")
    assert list(host.driver({}, should_be_idle=False)) == [driver]


@pytest.mark.parametrize(
    ("mib", "files", "result"), [(64, 1024, "fail"), (512, 4096, "warn"), (4096, 65536, "ok")]
)
def test_shared_memory_and_the_file_limit(monkeypatch, mib, files, result):
    monkeypatch.setattr(host.shutil, "disk_usage", lambda path: SimpleNamespace(free=mib << 20))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, files))
    assert host.shared_memory().result == host.file_limit().result == result
