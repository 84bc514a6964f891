"""`dpctl up -f`."""

import codecs
import os
import re
from dataclasses import replace

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh._supervisor.supervise import _without_hub_token
from dpmesh.replica._engines.engine import EngineSpec
from tests.support.caller import HELLO
from tests.support.processes import FREE_PORTS, ROOT, THIS_BIN, Up, dpctl, error_line, running
from tests.support.waiting import wait_until

MESH = """\
listen: 127.0.0.1:7171
port: 8100
models:
  - model: org/café
    name: 1.10
    gpus: [0, 1]
    args: &common
      tensor_parallel_size: 2
      enforce-eager: yes
      limit_mm_per_prompt: {image: 2}
  - model: small
    engine: sim
    args:
      <<: *common
      enforce-eager: false
"""


def parsed(tmp_path, data, *flags):
    (tmp_path / "mesh.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    args = parse(["up", "-f", str(tmp_path / "mesh.yaml"), *flags])
    return args.listen, args.port, [replace(model, locate=str) for model in args.models]


def test_the_file_gives_the_settings_and_a_flag_overrides_one(tmp_path):
    flags = ["--tensor-parallel-size", "2", "--enforce-eager", "--limit-mm-per-prompt", '{"image": 2}']
    lazy = [flag.replace("--enforce", "--no-enforce") for flag in flags]
    assert parsed(tmp_path, MESH, "--port", "8000") == (
        Address("127.0.0.1", 7171),
        8000,
        [
            ModelConfig(EngineSpec("vllm", "org/café", "1.10", flags), None, "0,1"),
            ModelConfig(EngineSpec("sim", "small", None, lazy), 1, None),
        ],
    )
    assert len(parsed(tmp_path, (ROOT / "examples" / "mesh.yaml").read_text())[2]) == 3


def test_a_model_takes_its_bounds_from_the_file_and_only_from_there(tmp_path):
    data = "models:\n- {model: a, min-replicas: 0, max_replicas: 3, scale_down_after: 1.5}\n- {model: b}"
    a, b = parsed(tmp_path, data)[2]
    assert (a.replicas, a.min_replicas, a.max_replicas, a.scale_down_after_s, b.replicas) == (
        None,
        0,
        3,
        1.5,
        1,
    )
    with pytest.raises(UsageError, match="--min-replicas cannot be given"):
        parsed(tmp_path, data, "--min-replicas", "0")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + MESH.encode(),
        MESH.replace("\n", "\r\n"),
        "\n" + MESH.replace("\n", "  \n\n"),
        MESH.rstrip(),
        MESH.encode("utf-16"),
        MESH.replace("models", "Models").replace("gpus: [0, 1]", "GPUs: 0,1").replace("sim", "SIM"),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no final newline", "UTF-16", "other letter case"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    assert parsed(tmp_path, saved) == parsed(tmp_path, MESH)


BOMB = "a: &a [x, x]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 50}]\n" for a, b in zip("abcde", "bcdef", strict=True)
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MESH.replace("gpus", "gpu"), "line 6: unknown key 'gpu'; did you mean 'gpus'?"),
        (MESH.replace("port", "prot"), "line 2: unknown key 'prot'; did you mean 'port'?"),
        (
            MESH.replace("port", "replicas"),
            "line 2: unknown key 'replicas'; it belongs in an entry of 'models'",
        ),
        (MESH.replace("name: 1.10", "dtype: half"), "line 5: unknown key 'dtype'; the keys here are"),
        (MESH.replace("enforce-eager: yes", "port: 1"), "line 9: 'port' is not an engine argument"),
        (MESH + "port: 1\n", "line 16: 'port' is already set on line 2"),
        (MESH.replace("name: 1.10", "replicas: two"), "line 5: 'replicas' must be a whole number, not 'two'"),
        (MESH.replace("name: 1.10", "replicas: 0"), "line 5: 'replicas': must be at least 1"),
        (MESH.replace("sim", "trt"), "line 12: 'engine' must be one of vllm, sim"),
        (MESH.replace("model: small", "name: small"), "line 11: this entry has no 'model'"),
        (MESH.replace("    name", "\tname"), "line 5: a tab cannot indent YAML"),
        (MESH.replace("yes", "!!python/name:os.system"), "line 9: could not determine a constructor"),
        (MESH.replace("listen: ", "listen:\xa0"), "holds no-break spaces"),
        ("port: 1\n", "line 1: 'models' must list 1 to 256 entries"),
        ("- model: a\n", "line 1: expected 'key: value' lines here"),
        ("# nothing\n", "is empty"),
        (MESH.encode("latin-1"), "is not UTF-8 text"),
        (BOMB, "over the limit of 100,000 values"),
        ("a: &a [*a]", "nested over 64 levels"),
        ("[" * 5000, "nested over 64 levels"),
    ],
    ids=lambda value: value[:40] if "line " in str(value) else "",
)
def test_a_mistake_is_named_with_its_line(tmp_path, data, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parsed(tmp_path, data)


SHARED = """\
models:
  - {model: a, replicas: 2, args: {gpu_memory_utilization: 0.3}}
  - model: b
    args:
      gpu_memory_utilization: 0.4
"""


@pytest.mark.slow
async def test_several_models_load_in_turn_on_one_gpu_and_answer_on_one_port(tmp_path):
    (tmp_path / "mesh.yaml").write_text(SHARED)
    command = [THIS_BIN / "dpctl", "up", "-f", tmp_path / "mesh.yaml", "--engine", "sim", *FREE_PORTS]
    with running(*command, env={"CUDA_VISIBLE_DEVICES": "0"}, kind=Up) as up:
        most_loading = 0

        def all_ready():
            nonlocal most_loading
            launched = len(list(up.folder.glob("dpmesh-*/*-*-*.log")))
            ready = up.output.count(": ready after")  # read second, so that it can only be too high
            most_loading = max(most_loading, launched - ready)
            return ready == 3 or up.popen.poll() is not None

        wait_until(all_ready)
        assert most_loading == 1
        async with up.wait_ready().calling() as caller:
            for name in "ab":
                reply = await caller.openai.chat.completions.create(model=name, messages=HELLO, max_tokens=1)
                assert reply.model == name
            assert [(model.model, model.ready_replicas) for model in await caller.client.status()] == [
                ("a", 2),
                ("b", 1),
            ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("      max_num_seq: 3\n", "line 6: sim engine: unrecognized arguments: --max-num-seq 3"),
        ("    replicas: 2\n", "line 3: the shares of GPU 0 add up to 1.4 ('a' 0.3 x 2, 'b' 0.4 x 2)"),
        ("    name: a\n", "line 3: two models are served as 'a'"),
    ],
)
def test_what_the_engine_or_the_gpus_refuse_is_named_with_its_line_before_any_load(
    tmp_path, last_line, message
):
    (tmp_path / "mesh.yaml").write_text(SHARED + last_line)
    env = {"CUDA_VISIBLE_DEVICES": "0", "TMPDIR": str(tmp_path)}
    ran = dpctl("up", "-f", tmp_path / "mesh.yaml", "--engine", "sim", *FREE_PORTS, env=env)
    assert message in error_line(ran)
    assert "starting" not in ran.stdout


def test_a_hub_token_goes_to_the_environment_and_not_to_a_command_line(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    flags = ["--seed", "1", "--hf-token", "hf_a", "-tp", "2"], ["--hf_token=hf_a"], ["--hf-token"]
    models = [ModelConfig(EngineSpec("sim", "m", flags=each)) for each in flags]
    assert [m.spec.flags for m in _without_hub_token(models)] == [["--seed", "1", "-tp", "2"], [], flags[2]]
    assert os.environ["HF_TOKEN"] == "hf_a"
    with pytest.raises(UsageError, match="different values of hf-token"):
        _without_hub_token([*models, ModelConfig(EngineSpec("sim", "m", flags=["--hf-token", "hf_b"]))])
