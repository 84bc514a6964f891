"""How --kv-share and --role get from a user to each replica."""

from contextlib import AsyncExitStack

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands.serve import mesh_config
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.state import command_digest
from dpmesh._errors import UsageError
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.progress import Progress
from dpmesh._supervisor.ray.requirements import served_names
from dpmesh._supervisor.reconciler import revised
from dpmesh.client._offline.engine_args import to_flags
from dpmesh.v1.spec_pb2 import Revision


def up(*words):
    return mesh_config(parse(["up", *map(str, words)]))


@pytest.mark.parametrize(
    ("flags", "gib", "role", "notice"),
    [
        ("", 0, None, ""),
        ("--kv_share 0.5", 0.5, None, ""),
        ("--role decode", 8, "decode", "--role takes 8 GiB"),
        ("--role prefill --kv-share 64", 64, "prefill", ""),
        ("--role prefill --kv-share 0", 0, "prefill", "With --kv-share 0"),
    ],
)
def test_a_replica_gets_both_even_after_a_rollout(tmp_path, flags, gib, role, notice):
    config = up("m", "--name=m", "--log-dir", tmp_path, *flags.split())
    (model,) = config.models
    assert model.role_notice[: len(notice) or None] == notice
    spec = revised(model.spec, Revision(weights="new", flags=["--seed=1"]))
    command = MeshProcesses(config, AsyncExitStack(), Progress()).replica_command(spec, "r", {}, model)
    started = ModelConfig.read(vars(parse(command.args)))
    assert (started.spec.kv_share_gib, started.role, started.spec.flags) == (gib, role, ["--seed=1"])


@pytest.mark.parametrize(
    ("line", "why"),
    [
        *((f"up m --kv-share={bad}", "from 0.001 to 16384") for bad in ("-1", "nan", "8G", "1e-9", "16385")),
        ("replica m --role both", "invalid choice"),
        ("attach http://127.0.0.1:1 --kv-share 8", "a server that already runs"),
        ("attach http://127.0.0.1:1 --role decode", "a server that already runs"),
    ],
)
def test_refusals(line, why):
    with pytest.raises(UsageError, match=why):
        parse(line.split())


def test_a_mesh_file_gives_each_model_one_role(tmp_path):
    (file := tmp_path / "mesh.yaml").write_text(
        "models:\n- {model: m, role: prefill, kv_share: 2}\n- {model: m, role: decode}"
    )
    models = up("-f", file).models
    assert [(each.role, each.spec.kv_share_gib) for each in models] == [("prefill", 2), ("decode", 8)]
    with pytest.raises(UsageError, match=r"line 3: 'm' has two roles.*--join"):
        served_names(models, {})


def test_a_private_mesh_shares_and_has_no_role():
    (model,) = MeshConfig.private(to_flags({"kv_share": 3, "role": "decode"}), model="m", engine="sim").models
    assert (model.spec.kv_share_gib, model.role, model.spec.flags) == (3, None, [])


def test_each_counts_as_a_change_of_the_command_line():
    lines = ("", "--kv-share=8", "--kv-share=9", "--role=prefill", "--role=decode")
    assert len({command_digest(up("m", *line.split()).models[0]) for line in lines}) == len(lines)
