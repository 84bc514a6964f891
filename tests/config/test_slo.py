"""An SLO is read from flags and mesh files, combined across its sources, and kept in the state file."""

import json
import re
from dataclasses import replace

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import serve
from dpmesh._config.engine import EngineSpec
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.setting import read_settings
from dpmesh._config.slo import SloSettings, combined, from_proto, to_proto
from dpmesh._config.state import StateFolder, _checksum, command_digest
from dpmesh._errors import UsageError
from dpmesh.v1.spec_pb2 import SloSpec
from tests.config.test_state import saved


@pytest.mark.parametrize("command", ["up m", "ray up m", "scheduler", "slo m"])
def test_each_command_takes_the_flags_with_or_without_units(command):
    args = parse(f"{command} --ttft 2s --tpot 50ms --slo-share 99.9% --prefill-factor 0".split())
    stated = read_settings(SloSettings, vars(args)).stated
    assert stated == {"ttft_s": 2, "tpot_s": 0.05, "share": 0.999, "prefill_factor": 0}
    assert from_proto(to_proto(stated)) == stated


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--ttft=0", "'0' is not seconds from 0.001 to 600"),
        ("--ttft=-1", "'-1' is not seconds"),
        ("--ttft=nan", "'nan' is not seconds"),
        ("--ttft=inf", "'inf' is not seconds"),
        ("--tpot=50", "such as 0.05 or 50ms"),
        ("--slo-share=90", "such as 0.9 or 90%"),
        ("--prefill-factor=3ms", "is not a number"),
    ],
)
def test_a_bad_value_is_refused_with_one_that_would_do(flag, complaint):
    with pytest.raises(UsageError, match=re.escape(complaint)):
        parse(["slo", "m", flag])


def test_a_models_entry_overrides_a_flag_which_overrides_the_top_of_the_file(tmp_path):
    (file := tmp_path / "mesh.yaml").write_text(
        "ttft: 2\ntpot: 1\nmodels: [{model: a}, {model: b, ttft: auto, tpot: 30ms, slo-share: 0.5}]"
    )
    config = serve.mesh_config(parse(["up", "-f", str(file), "--tpot", "0.1"]))
    assert [model.slo.stated for model in config.models] == [
        {"ttft_s": 2, "tpot_s": 0.1},
        {"ttft_s": "auto", "tpot_s": 0.03, "share": 0.5},
    ]
    file.write_text("models:\n- model: a\n  slo_share: 90")
    with pytest.raises(UsageError, match="line 3: 'slo_share': '90' is not a share"):
        parse(["up", "-f", str(file)])


def test_a_private_mesh_keeps_the_flags_from_its_engine():
    (model,) = MeshConfig.private(["--tpot", "0.1"], model="m", engine="sim").models
    assert (model.slo.stated, model.spec.flags) == ({"tpot_s": 0.1}, [])


def test_a_change_overrides_the_strictest_host_which_overrides_the_scheduler():
    default = {"ttft_s": 0.1, "tpot_s": 0.1, "prefill_factor": 5}
    hosts = [{"ttft_s": 2, "share": 0.9, "tpot_s": "auto"}, {"ttft_s": 3, "share": 0.99}, {"ttft_s": "auto"}]
    assert combined(default, hosts, {}) == {"ttft_s": 2, "share": 0.99, "prefill_factor": 5}
    assert combined(default, hosts, {"ttft_s": "auto", "share": 0.5}) == {"share": 0.5, "prefill_factor": 5}


def test_a_change_is_saved_and_a_file_with_no_slo_still_opens(tmp_path):
    slo = SloSpec(model="m", version=3, stated=to_proto({"ttft_s": 2, "tpot_s": "auto"}))
    (state := StateFolder(tmp_path)).save({"m": replace(saved()["m"], slo=slo)})
    assert StateFolder(tmp_path).models["m"].changes().endswith("the SLO --tpot auto --ttft 2.0")
    models = json.loads(state.path.read_text())["models"]
    del models["m"]["slo"]
    state.path.write_text(json.dumps({"format": 1, "checksum": _checksum(models), "models": models}))
    assert StateFolder(tmp_path).models == saved()


def test_only_a_stated_slo_changes_the_digest_of_a_command_line():
    model = ModelConfig(EngineSpec("sim", "m"))
    assert command_digest(model).startswith("b23265557a11bb5d")
    assert command_digest(replace(model, slo=SloSettings(ttft_s=1))) != command_digest(model)
