"""Command lines and --config files that were written for `vllm serve`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands.serve import mesh_config
from dpmesh._config.flags import read_flags
from dpmesh._config.serve_flags import warnings_about
from dpmesh._errors import UsageError
from tests.support.processes import dpctl, error_line, sim_up, starting_up

FLAGS = "org/m --port 9 --api-key a b --served-model-name x y -tp 2 --gpu-memory-utilization 0.4"
CONFIG = """\
model: org/m
port: 9
api-key: [a, b]
served-model-name:
  - x
  - y
tensor-parallel-size: 2
gpu-memory-utilization: 0.4
"""


def meaning(*words):
    config = mesh_config(parse(["up", *map(str, words)]))
    (model,) = config.models
    flags = {"no-" * flag.negated + flag.name: flag.values for flag in read_flags(model.spec.flags)}
    return model.spec.model, config.shim, config.api_keys, flags


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        CONFIG.replace("-", "_").replace("  _", "  -").encode(),
        ("\ufeff# Ours\n\n" + CONFIG.replace("port", "Port")).replace("\n", "\r\n").encode(),
        (CONFIG + "root-path:\nallow-credentials: false\nenable-ssl-refresh: true").encode("utf-16"),
    ],
)
def test_a_config_file_means_what_the_same_flags_do(tmp_path, saved):
    (path := tmp_path / "vllm.yaml").write_bytes(saved)
    model, shim, keys, flags = meaning(*FLAGS.split())
    assert (model, shim.port, keys, flags["tensor-parallel-size"]) == ("org/m", 9, ["a", "b"], ["2"])
    assert meaning("--config", path) == meaning(f"--config={path}") == meaning(*FLAGS.split())


def test_the_command_line_overrides_the_config_file(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        f"{CONFIG}allow-credentials: true\nallowed-origins: [http://a]"
    )
    words = ["--replicas", 2, "other", "--config", path, "--api-key", "c", "-tp", 4, "--no-allow-credentials"]
    model, shim, keys, flags = meaning(*words)
    assert (model, keys, flags["tensor-parallel-size"]) == ("other", ["c"], ["4"])
    assert (shim.allow_credentials, shim.allowed_origins) == (False, '["http://a"]')


@pytest.mark.slow
@given(st.data())
def test_each_spelling_that_vllm_takes_means_the_same(data):
    words = []
    for flag in read_flags(FLAGS.split()[1:]):
        name = flag.name[: data.draw(st.integers(min(9, len(flag.name)), len(flag.name)))]
        name = name.replace("-", data.draw(st.sampled_from("-_")))
        joined = len(flag.values) == 1 and data.draw(st.booleans())
        words += [f"--{name}={flag.values[0]}"] if joined else [f"--{name}", *flag.values]
    assert meaning("org/m", *words) == meaning(*FLAGS.split())


def test_the_model_may_be_a_flag():
    assert meaning("--port", 9, "--model", "m", "--seed", 1) == meaning("m", "--seed", 1, "--port", 9)


def test_one_key_may_still_come_before_the_model():
    assert meaning("--api-key", "a", "m", "--seed", 1)[::2] == ("m", ["a"])
    for unclear in (["--api-key", "a", "m", "--model", "m"], ["--api-key", "a", "b", "m"]):
        with pytest.raises(UsageError, match="put MODEL before --api-key"):
            meaning(*unclear)
    assert parse(["shim", "--api-key", "a", "b", "--api-key", "c"]).api_key == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("api-key: sk-secret\n\tport: 1", "line 2"),
        ("model: m\nport:\xa09\nseed: 1", "no-break spaces"),
        ("- port", "'flag: value'"),
        ("", "'flag: value'"),
        ("port: many", "--port"),
        ("ssl-keyfile: k", "need --ssl-certfile"),
        ("allowed-origins: http://a", "JSON list"),
        ("a: " + "b" * (1 << 20), "limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_config_file_is_one_error_that_quotes_no_key(tmp_path, saved, cause):
    (tmp_path / "vllm.yaml").write_text(saved)
    with pytest.raises(UsageError, match=cause) as raised:
        meaning("m", "--config", tmp_path / "vllm.yaml")
    assert "sk-secret" not in str(raised.value)


def test_a_flag_that_an_engine_cannot_honour_is_refused_or_warned_of():
    for words in (["--headless"], ["--grpc"], ["-dpm"], ["--ssl_certf", "c"], ["--api-key=k"]):
        with pytest.raises(UsageError, match="cannot take effect"):
            warnings_about(words)
    found = warnings_about(["-asc", "4", "--root-path=/a", "--middleware", "a.b", "--max-model-len", "9"])
    assert [line.split()[0] for line in found] == ["--api-server-count", "--root-path", "--middleware"]


@pytest.mark.slow
def test_the_terminal_hears_of_such_a_flag_and_of_other_weights_under_one_name():
    refused = dpctl("up", "m", "--engine", "sim", "--grpc")
    assert "--grpc cannot take effect" in error_line(refused)
    assert "--api-server-count has no effect" in dpctl("up", "m", "--engine", "sim", "-asc", 2).stdout
    with (
        sim_up() as up,
        starting_up(
            "other", "--name", "m", "--engine", "sim", "--join", up.scheduler, "--root-path", "/a"
        ) as joined,
    ):
        joined.expect("--root-path has no effect with --join")
        joined.expect("Warning: model 'm' is served by different weights: .*other on ")
