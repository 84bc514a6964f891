"""Resuming from an output, after a kill or after the input was edited."""

import hashlib
import random
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh._errors import UsageError
from tests.client.batch.files import CLEAN, answer, batch, complete, jsonl, loaded


def prompts(*texts):
    return jsonl({"prompt": text} for text in texts)


@settings(max_examples=40)
@given(st.integers(0, 12), st.lists(st.floats(0, 1), max_size=4), st.randoms(use_true_random=True))
def test_a_cut_at_any_byte_loses_only_the_torn_row_and_ends_in_input_order(count, cuts, rng):
    data = jsonl([{"prompt": "a"}, {"prompt": "a", "id": 1}, {"prompt": "bad"}][n % 3] for n in range(count))
    with tempfile.TemporaryDirectory() as name:
        folder, kept = Path(name), b""
        for cut in [*cuts, 1]:
            with batch(folder, data) as (opened, written):
                redone = answer(opened, written, rng)
            whole = [result["custom_id"] for result in loaded(kept[: kept.rfind(b"\n") + 1])]
            assert not {f"request-{number}" for number in redone} & set(whole)
            written = (folder / "out").read_bytes()
            (folder / "out").write_bytes(kept := written[: round(cut * len(written))])
        with batch(folder, data) as (_, written):
            assert (written.stock.done, written.stock.failed) == (count, count // 3)
            written.finish()
        ids = [result["custom_id"] for result in loaded((folder / "out").read_bytes())]
        assert ids == [f"request-{number + 1}" for number in range(count)]
        assert sorted(path.name for path in folder.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("seed", range(25))
def test_after_any_edits_only_new_rows_are_done_and_the_output_is_that_of_a_fresh_run(tmp_path, seed):
    rng, fresh = random.Random(seed), tmp_path / "fresh"
    texts = rng.choices(["a", "b", "c", "d", "e", "bad"], k=12)
    complete(tmp_path, prompts(*texts), rng=rng)
    for edit in range(4):
        place, added = rng.randrange(len(texts) + 1), rng.choice([[], [f"new {edit}"]])
        texts[place : place + rng.randint(0, 1)] = added
        if rng.random() < 0.3:
            rng.shuffle(texts)
        assert [texts[number - 1] for number in complete(tmp_path, prompts(*texts), rng=rng)] == added
    fresh.mkdir()
    complete(fresh, prompts(*texts))
    assert loaded((tmp_path / "out").read_bytes()) == loaded((fresh / "out").read_bytes())


def test_rows_that_were_errors_can_all_be_fixed_at_once(tmp_path):
    complete(
        tmp_path, b'{"prompt": "a",}\n{"custom_id": 1, "prompt": "bad"}\n{"custom_id": 1, "prompt": "c"}\n'
    )
    assert complete(tmp_path, prompts("a", "b") + b'{"custom_id": 1, "prompt": "c"}\n') == [1, 2, 3]
    assert [result["generated_text"] for result in loaded((tmp_path / "out").read_bytes())] == ["a", "b", "c"]


def test_errors_are_done_again_only_when_asked(tmp_path):
    data = prompts("a", "bad", "c")
    complete(tmp_path, data)
    assert complete(tmp_path, data) == []
    assert complete(tmp_path, data, redo_errors=True) == [2]
    assert len(loaded((tmp_path / "out").read_bytes())) == 3


def test_an_output_of_the_first_format_takes_appended_rows_but_no_other_change(tmp_path):
    complete(tmp_path, data := prompts("a", "b"))
    old_id = b"dpmesh1-" + hashlib.sha256(data).hexdigest()[:12].encode()
    (tmp_path / "out").write_bytes(old := re.sub(rb"dpmesh2-\w+", old_id, (tmp_path / "out").read_bytes()))
    assert complete(tmp_path, prompts("a", "b", "c")) == [3]
    assert complete(tmp_path, prompts("a", "b", "d")) == [3]
    with pytest.raises(UsageError, match="rows may only be appended"):
        complete(tmp_path, prompts("a", "x", "d"))
    assert (tmp_path / "out").read_bytes().startswith(old)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (bytes, {"data": prompts("x", "y", "z")}, "results of another input, or .*in has changed"),
        (bytes, {"data": CLEAN.splitlines()[0]}, "2 of its answers match none"),
        (bytes, {"settings": {"model": "n"}}, "another model or other flags"),
        (bytes, {"output": "in"}, "same file as the input"),
        (lambda out: out.replace(b"dpmesh2", b"dpmesh3"), {}, "has resume format 3"),
        (lambda out: out + out, {}, "line 4 of .* repeats a result"),
        (lambda out: out.replace(b"\n", b"\nnote\n", 1), {}, "line 2 of .* is not a result"),
        (lambda out: out + b"note\n", {}, "line 4 of .* is not a result"),
        (lambda _: b"my thesis", {}, "holds something other than"),
        (lambda _: b'{"id": "vllm-1", "custom_id": "a", "error": null}\n', {}, "holds something other than"),
        (lambda _: CLEAN, {}, "holds something other than"),
    ],
)
def test_an_output_that_is_not_this_batchs_is_refused_and_left_alone(tmp_path, spoil, options, message):
    complete(tmp_path)
    (tmp_path / "out").write_bytes(before := spoil((tmp_path / "out").read_bytes()))
    with pytest.raises(UsageError, match=message), batch(tmp_path, **options):
        pass
    assert (tmp_path / "out").read_bytes() == before


def test_deleting_a_result_has_that_row_done_again(tmp_path):
    complete(tmp_path)
    lines = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(lines[0] + lines[2])
    assert complete(tmp_path) == [2]


@pytest.mark.parametrize("output", ["out", "out.gz"])
def test_two_runs_cannot_write_one_output_even_after_the_first_has_rewritten_it(tmp_path, output):
    complete(tmp_path, output=output)
    options = {"data": b"".join(reversed(CLEAN.splitlines(keepends=True))), "output": output}
    with batch(tmp_path, **options), pytest.raises(UsageError, match="another batch is writing"):
        complete(tmp_path, **options)
