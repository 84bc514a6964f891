"""One config comes from flags, a mesh file or Python, and a setting is declared in one place."""

import pickle
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import serve
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.setting import number, read_settings, setting, settings_of
from dpmesh._errors import UsageError
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.progress import Progress
from dpmesh.scheduler._routing.policy import POLICIES


@dataclass(frozen=True)
class WithPatience(SchedulerSettings):
    patience_s: float | None = setting(None, "how long to wait", number(float, 1, 9))


@pytest.fixture
def new_setting(monkeypatch):
    """It is as if `patience_s` were a field of SchedulerSettings, and nothing else had been written."""
    parse(["up", "m"])  # which imports the modules that declare flags
    for name, module in list(sys.modules.items()):
        if name.startswith("dpmesh.") and vars(module).get("SchedulerSettings") is SchedulerSettings:
            monkeypatch.setattr(module, "SchedulerSettings", WithPatience)


@pytest.mark.usefixtures("new_setting")
@pytest.mark.parametrize("command", ["up m", "ray up m", "scheduler"])
def test_a_new_scheduler_setting_is_a_flag_with_its_help_and_limits(command):
    args = parse([*command.split(), "--patience", "2"])
    assert read_settings(WithPatience, vars(args)) == WithPatience(patience_s=2)
    assert "how long to wait" in args.parser.format_help()
    with pytest.raises(UsageError, match="at most 9"):
        parse([*command.split(), "--patience", "10"])


@pytest.mark.usefixtures("new_setting")
@pytest.mark.parametrize(("line", "patience_s"), [("patience: 2", 2), ("", None)])
async def test_a_new_scheduler_setting_goes_from_the_mesh_file_to_the_scheduler(
    tmp_path, monkeypatch, line, patience_s
):
    (tmp_path / "mesh.yaml").write_text(f"{line}\nmax_queue: 0\nlog_dir: {tmp_path}\nmodels: [model: m]")
    config = serve.mesh_config(parse(["up", "-f", str(tmp_path / "mesh.yaml")]))

    async def capture(self, name, flags, env, fds):
        raise InterruptedError([name, *flags])

    monkeypatch.setattr(MeshProcesses, "_start_server", capture)
    with pytest.raises(InterruptedError) as started:
        await MeshProcesses(config, AsyncExitStack(), Progress()).start_servers()
    received = read_settings(WithPatience, vars(parse(started.value.args[0])))
    assert received == config.scheduler == WithPatience(max_queue=0, patience_s=patience_s)


def test_each_policy_can_be_chosen():
    assert settings_of(SchedulerSettings)["policy"].metadata["choices"] == tuple(POLICIES)


def test_flags_a_file_and_python_give_the_same_model(tmp_path):
    (tmp_path / "mesh.yaml").write_text("models: [{model: m, engine: sim, replicas: 2, args: {seed: 1}}]")
    flags = serve.mesh_config(parse(["up", "m", "--engine=sim", "--replicas=2", "--seed", "1"]))
    file = serve.mesh_config(parse(["up", "-f", str(tmp_path / "mesh.yaml")]))
    python = MeshConfig.private(["--seed", "1"], model="m", engine="sim", replicas=2, gpus=None)
    assert flags == replace(file, models=[replace(model, locate=str) for model in file.models])
    assert pickle.loads(pickle.dumps(python)).models == flags.models


def test_a_private_mesh_takes_its_own_settings_out_of_the_engines_flags():
    flags = ["--stall-timeout", "9", "-tp", "2", "--max-queue=5", "--api-key", "sk-one", "--max-replicas=3"]
    config = MeshConfig.private(flags, model="m", engine="sim")
    (model,) = config.models
    assert (config.stall_timeout_s, config.scheduler.max_queue, model.max_replicas) == (9, 5, 3)
    assert model.spec.flags == ["-tp", "2"]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"replicas": 0}, "--replicas: must be at least 1"),
        ({"engine": "trt"}, "invalid choice"),
        ({"model": ""}, "not empty"),
        ({"ray_address": "auto", "ray_resources": {"GPU": 1.5}}, "whole number"),
    ],
)
def test_values_from_python_have_the_limits_of_the_flags(given, complaint):
    with pytest.raises(UsageError, match=complaint):
        MeshConfig.private([], **{"model": "m", "engine": "sim"} | given)


def test_no_secret_shows_in_a_config(monkeypatch):
    monkeypatch.setenv("DPCTL_TOKEN", "sk-token")
    assert "sk-" not in repr(serve.mesh_config(parse(["up", "m", "--api-key", "sk-one"])))


@pytest.mark.parametrize("flag", ["--port", "--api-key", "--api-key-file", "--shim-workers", "--listen"])
def test_a_private_mesh_warns_of_a_setting_for_other_callers_and_stays_on_loopback(flag, caplog):
    config = MeshConfig.private([flag, "0.0.0.0:17" if flag == "--listen" else "17"], model="m", engine="sim")
    assert (config.models[0].spec.flags, config.listen) == ([], None)
    assert caplog.messages == [f"{flag} has no effect, since only this process calls these replicas"]
