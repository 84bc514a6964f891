"""What each format of output holds, and that success means that it is whole."""

import gzip
import io
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.dispatch import BatchReply
from tests.client.batch.files import answer, batch, complete, jsonl, loaded

ROWS = [{"id": n, "prompt": f"p{n}", "answer": [n], "error": "mine", "input_error": 0} for n in range(5)]
READERS = {
    "out.jsonl": lambda path: loaded(path.read_bytes()),
    "out.jsonl.gz": lambda path: loaded(gzip.decompress(path.read_bytes())),
    "out.parquet": lambda path: pq.read_table(path).to_pylist(),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in ("reading", "writing"):
        monkeypatch.setattr(f"dpmesh.client._batch.{module}.parquet.PIECE_ROWS", 3)
    monkeypatch.setattr("dpmesh.client._batch.writing.parquet.PIECE_BYTES", 500)


@pytest.mark.parametrize("name", READERS)
def test_each_format_has_the_rows_own_columns_and_resumes_both_half_done_and_finished(tmp_path, name):
    with batch(tmp_path, jsonl(ROWS), output=name) as opened:
        first = answer(*opened, random.Random(0), most=2)
    assert sorted(first + complete(tmp_path, jsonl(ROWS), output=name)) == [1, 2, 3, 4, 5]
    rows = [ROWS[0] | {"prompt": "bad"}, *ROWS[1:], ROWS[0] | {"prompt": "more"}]
    assert complete(tmp_path, jsonl(rows), output=name) == [1, 6]
    assert complete(tmp_path, jsonl(rows), output=name) == []

    results = READERS[name](tmp_path / name)
    for row, result in zip(rows, results, strict=True):
        assert all(result[key] == row[key] for key in ("id", "prompt", "answer", "input_error"))
        assert result["input_input_error"] == "mine"
    assert [result["generated_text"] for result in results] == [None, "p1", "p2", "p3", "p4", "more"]
    error = {"code": "invalid_request", "message": "line 1: no", "line": 1}
    assert [result["error"] for result in results] == [error, *[None] * 5]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", name]


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.parquet"])
def test_json_lines_that_an_earlier_version_left_under_such_a_name_resume(tmp_path, name):
    complete(tmp_path, jsonl(ROWS))
    (tmp_path / "out").rename(tmp_path / name)
    assert complete(tmp_path, jsonl(ROWS), output=name) == []
    assert [result["generated_text"] for result in READERS[name](tmp_path / name)] == [
        r["prompt"] for r in ROWS
    ]


def test_a_parquet_file_that_is_no_output_is_left_alone(tmp_path):
    pq.write_table(table := pa.table({"a": [1]}), tmp_path / "out.parquet")
    with pytest.raises(UsageError, match="holds something other than"):
        complete(tmp_path, output="out.parquet")
    assert pq.read_table(tmp_path / "out.parquet") == table
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.parquet"]


def test_the_columns_of_a_parquet_input_keep_their_types(tmp_path):
    at, images = pa.array(range(7), pa.timestamp("ns", "UTC")), [{"bytes": b"\xff", "path": None}] * 7
    table = pa.table({"prompt": list("abcdefg"), "at": at, "image": images})
    pq.write_table(table, file := io.BytesIO(), row_group_size=4)
    complete(tmp_path, file.getvalue(), output="out.parquet")
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.select(table.column_names) == table
    assert written["generated_text"] == table["prompt"]
    assert json.loads(written["response"][6].as_py())["body"] == {"choices": [{"text": "g"}]}


@pytest.mark.parametrize(
    ("values", "written"),
    [
        ([None, None, None, 1, 2.5], [None, None, None, 1, 2.5]),
        ([1, 2, 3, "a", None], ["1", "2", "3", "a", None]),
        ([{}], ["{}"]),
        ([2**70], [str(2**70)]),
        ([2**60, 1, 1, 0.5], [str(2**60), "1", "1", "0.5"]),
        (["\ud800"], ["?"]),
        ([], []),
    ],
)
def test_a_json_column_with_no_one_type_becomes_text_in_parquet(tmp_path, values, written):
    complete(tmp_path, jsonl({"prompt": "a", "x": value} for value in values), output="out.parquet")
    assert [result["x"] for result in READERS["out.parquet"](tmp_path / "out.parquet")] == written


def test_a_reply_that_is_not_json_is_an_error_and_spoils_no_line(tmp_path):
    with batch(tmp_path) as (opened, written):
        written.write(next(opened.read())[0], BatchReply("r", 200, b"\x00\xff"))
    assert "reply is not JSON" in loaded((tmp_path / "out").read_bytes())[0]["error"]["message"]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\0" * 9)


def replace(path):
    (copy := path.with_name("copy")).write_bytes(path.read_bytes())
    copy.replace(path)


@pytest.mark.parametrize("done", [2, 5], ids=["midway", "at the end"])
@pytest.mark.parametrize(
    ("spoil", "how"),
    [
        (lambda path: os.truncate(path, 0), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "added to"),
        (os.unlink, "removed"),
        (replace, "replaced"),
        (overwrite, "changed"),
    ],
)
def test_an_output_that_another_program_touches_is_never_a_success(tmp_path, done, spoil, how):
    def run():
        with batch(tmp_path, jsonl(ROWS)) as (opened, written):
            answer(opened, written, most=done)
            spoil(tmp_path / "out")
            answer(opened, written)
            written.finish()

    with pytest.raises(StartError, match=f"was {how} by another program"):
        run()
