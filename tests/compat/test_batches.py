"""`dpctl batch` resumes the outputs that a release wrote, and does no finished row again."""

import json
import shutil

import pytest

from tests.compat.batches import FINISHED, HALF_DONE, OUTPUTS, OWN, RESPELLED, command
from tests.compat.users import printed
from tests.support.processes import dpctl, error_line, sim_up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up():
    with sim_up("--replicas", 1) as up:
        printed(up.dpctl("lora", "add", "sql", "org/sql", "-o", "json"))
        yield up


def stored(*cases):
    return [
        pytest.param(path, flags, id=f"{path.parent.name} {flags.removeprefix(OWN).strip() or name}")
        for case in cases
        for name, flags in case.items()
        for path in sorted(OUTPUTS.glob(f"*/{name}.jsonl"))
    ]


def resume(path, flags, up, folder):
    output = folder / path.name
    shutil.copy(path, output)
    return dpctl(*command(path.stem, flags, output, up.scheduler)), output.read_text()


def test_each_batch_has_been_recorded():
    assert {path.stem for path in OUTPUTS.glob("*/*.jsonl")} == {*HALF_DONE, *FINISHED}


@pytest.mark.parametrize(("path", "flags"), stored(HALF_DONE))
def test_a_half_done_output_keeps_its_rows_and_gains_the_rest(path, flags, up, tmp_path):
    *whole, torn = path.read_text().split("\n")
    assert whole
    assert torn
    result, text = resume(path, flags, up, tmp_path)
    assert result.returncode == 0, result.stderr
    assert set(whole) < set(text.splitlines())  # a row done again would have a new request_id
    rows = [json.loads(line) for line in text.splitlines()]
    assert [row["custom_id"] for row in rows] == ["a", 2, "request-3", "d", "request-5", "f"]
    assert {row["response"]["status_code"] for row in rows} == {200}
    old = json.loads(whole[0])
    assert all(old.keys() <= row.keys() and old["response"].keys() <= row["response"].keys() for row in rows)
    again = dpctl(*result.args[1:])  # now with the rows of both versions in it
    assert again.returncode == 0, again.stderr
    assert (tmp_path / path.name).read_text() == text


@pytest.mark.parametrize(("path", "flags"), stored(FINISHED, RESPELLED))
def test_a_finished_output_is_recognised(path, flags, up, tmp_path):
    result, text = resume(path, flags, up, tmp_path)
    assert result.returncode == 0, result.stderr
    assert text == path.read_text()


@pytest.mark.parametrize(
    ("path", "flags"), stored({"q": f"{OWN} -q y", "no-enable-lora": f"{OWN} --enable-lora"})
)
def test_flags_that_change_the_answers_are_still_refused(path, flags, up, tmp_path):
    result, text = resume(path, flags, up, tmp_path)
    assert "other flags" in error_line(result)
    assert text == path.read_text()
