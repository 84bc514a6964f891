"""The state file gives back what was saved, or says that it cannot and stays as it is."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh._config.engine import EngineSpec
from dpmesh._config.model import ModelConfig
from dpmesh._config.state import FORMAT, SavedModel, StateFolder, command_digest, holding_state
from dpmesh._errors import StartError, UsageError
from dpmesh.v1.adapters_pb2 import AdapterSet
from dpmesh.v1.operations_pb2 import ModelPlan

WORDS, NUMBERS = st.text(max_size=8), st.integers(0, 2**64 - 1)


def saved(name="m", version=7, count=3, weights="tuned", flags=("--seed", "5"), adapter="sql"):
    scaling, revision = {"min_replicas": count, "max_replicas": count}, {"weights": weights, "flags": flags}
    plan = ModelPlan(spec={"name": name, "version": version, "scaling": scaling, "revision": revision})
    adapters = AdapterSet(model=name, serial=version, adapters=[{"name": adapter, "version": version}])
    return {name: SavedModel("digest", plan, adapters)}


@settings(max_examples=30)
@given(st.builds(saved, WORDS, NUMBERS, st.integers(0, 1024), WORDS, st.lists(WORDS, max_size=3), WORDS))
def test_what_is_saved_is_read_back(models):
    with tempfile.TemporaryDirectory() as folder:
        StateFolder(Path(folder)).save(models)
        assert StateFolder(Path(folder)).models == models


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    (state := StateFolder(tmp_path_factory.mktemp("state"))).save(saved())
    return state.path, state.path.read_bytes()


@given(place=st.floats(0, 1, exclude_max=True), junk=st.binary(max_size=2), cut=st.booleans())
def test_damage_is_reported_unless_it_changes_nothing_and_the_file_is_left_alone(written, place, junk, cut):
    path, whole = written
    at = int(place * len(whole))
    path.write_bytes(damaged := whole[:at] + junk + (b"" if cut else whole[at + 1 :]))
    try:
        found = StateFolder(path.parent).models
    except UsageError as error:
        found = str(error)
    assert found == saved() or found.startswith(str(path))
    assert path.read_bytes() == damaged


@pytest.mark.parametrize("text", ["", "[]", "null", "{}", '{"format": "1"}', "[" * 100_000], ids=len)
def test_a_file_of_another_kind_is_called_damaged(tmp_path, text):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(UsageError, match=r"state.json is damaged \(.*move it away"):
        StateFolder(tmp_path)


def test_a_later_format_is_refused_by_its_number(tmp_path):
    (tmp_path / "state.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(UsageError, match=f"has format {FORMAT + 1}, and this dpmesh reads only {FORMAT}"):
        StateFolder(tmp_path)


def test_a_save_that_fails_leaves_the_old_file_and_is_made_good_by_the_next(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (state := StateFolder(tmp_path)).save(saved())
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            state.save(saved(count=4))
    assert StateFolder(tmp_path).models == saved()
    state.save(saved(count=4))
    assert (StateFolder(tmp_path).models, state.path.stat().st_mode & 0o777) == (saved(count=4), 0o600)


def test_one_supervisor_at_a_time_holds_a_folder(tmp_path):
    with holding_state(str(tmp_path / "new")):
        with (
            pytest.raises(StartError, match="another `dpctl up` is using"),
            holding_state(str(tmp_path / "new")),
        ):
            pass
    with holding_state(str(tmp_path / "new")) as state:
        assert state.models == {}


def test_changes_are_told_without_the_flags_values():
    told = saved(flags=["--secret=word", "--other", "word"])["m"].changes()
    assert told == "3 replica(s); the weights tuned; the flags --secret, --other; the adapter(s) sql"


def test_each_thing_that_a_command_line_says_of_a_model_counts_as_a_change():
    model = ModelConfig(spec := EngineSpec("sim", "m"))
    specs = [{"engine": "vllm"}, {"model": "n"}, {"name": "n"}, {"flags": ["-tp", "2"]}]
    keys = ["replicas", "gpus", "min_replicas", "max_replicas", "scale_down_after_s"]
    others = [
        *(ModelConfig(replace(spec, **each)) for each in specs),
        *(replace(model, **{k: 2}) for k in keys),
    ]
    assert len(set(map(command_digest, [model, *others]))) == 1 + len(others)
    assert command_digest(model) == command_digest(replace(model, locate=repr))
