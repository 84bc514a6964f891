"""Which weights count as the same."""

import shutil

from dpmesh.replica._engines.fingerprint import cached_commit, identity
from dpmesh.replica._engines.scratch import scratch_folder

COMMIT = "12fd" * 10


def test_a_folder_is_its_model_files_wherever_it_lies(tmp_path):
    (here := tmp_path / "here").mkdir()
    (here / "tokenizer.json").write_text("{}")
    with (here / "model.safetensors").open("wb") as weights:
        weights.truncate(100 << 20)  # too large to be read whole
    before = identity(str(here))
    there = shutil.move(here, tmp_path / "there")
    (there / "README.md").write_text("notes")
    assert identity(str(there)) == before
    with (there / "model.safetensors").open("r+b") as weights:
        weights.seek(50 << 20)
        weights.write(b"\1" * (1 << 20))
    retrained = identity(str(there))
    (there / "tokenizer.json").write_text("[]")
    assert before != retrained != identity(str(there))


def test_a_commit_is_the_same_by_its_name_and_in_the_cache(tmp_path):
    (cached := tmp_path / "snapshots" / COMMIT).mkdir(parents=True)
    assert identity("org/model", COMMIT) == identity(str(cached)) != identity("org/model", "0" * 40)


def test_a_commit_that_the_hub_would_not_name_is_read_from_the_cache(tmp_path):
    (references := tmp_path / "models--org--model" / "refs").mkdir(parents=True)
    (references / "main").write_text(COMMIT)
    assert (
        cached_commit("org/model", None, tmp_path) == cached_commit("org/model", COMMIT, tmp_path) == COMMIT
    )
    assert cached_commit("org/other", None, tmp_path) is None


async def test_the_sims_answer_and_fingerprint_follow_its_weights(mesh):
    caller = await mesh.start(replicas=0)
    seen = []
    for model, flags in ("m", []), ("m", ["--max-num-seqs", 2]), ("m", ["--revision", "v2"]), ("n", []):
        replica = await mesh.add_replica(*flags, model=model)
        seen.append(
            (replica.admission.info.weights, await caller.text("a", model=model, temperature=0, max_tokens=8))
        )
        await replica.kill()
        await caller.until_ready(0)
    for values in zip(*seen, strict=True):
        assert values[0] == values[1]
        assert len(set(values)) == 3


def test_a_killed_replicas_copies_go_and_a_live_ones_stay(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "dpmesh.scratch.killed" / "files").mkdir(parents=True)
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first.parent, second.parent}
    assert not list(tmp_path.iterdir())
