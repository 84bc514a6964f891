"""The same rows give the same requests from every format, however the file was saved."""

import codecs
import csv
import gzip
import io
import os
import random
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dpmesh._errors import UsageError
from dpmesh.client._batch.reading import formats
from tests.client.batch.files import jsonl, read

ROWS = [
    {"id": "007", "prompt": 'Où est "le café",\nici?', "max_tokens": 3},
    {"id": "8", "prompt": "海", "stop": ["a", "b"]},
]
BODIES = [{key: value for key, value in row.items() if key != "id"} for row in ROWS]
CSV = 'id,prompt,max_tokens,stop\n007,"Où est ""le café"",\nici?",3,\n8,海,,"[""a"", ""b""]"\n'


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def separated(separator):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(csv.reader(io.StringIO(CSV)))
    return file.getvalue()


TABLE = pa.Table.from_struct_array(pa.array(ROWS))
SAVED = {
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.tsv": separated("\t"),
    "bars.csv": separated("|"),
    "titled.csv": "Questions, second draft\n\n,,,\n" + CSV + ",,,\n\n",
    "worded.csv": CSV.replace("prompt,max_tokens", " Prompt ,Max Tokens"),
    "typed.csv": 'id, prompt, max_tokens, stop\n007, "Où est ""le café"",\nici?", 3\n' + CSV.splitlines()[-1],
    "joined.csv": CSV.replace("\n8,", "\n\ufeffid,prompt,max_tokens,stop\n8,"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed": gzip.compress(codecs.BOM_UTF8 + jsonl(ROWS)),
    "misnamed.txt": jsonl(ROWS),
    "clean.parquet": parquet(TABLE),
    "unnamed": parquet(TABLE, compression="zstd", row_group_size=1),
    "worded.parquet": parquet(TABLE.rename_columns(["id ", "PROMPT", "Max Tokens", "stop"])),
    "coded.parquet": parquet(TABLE.set_column(1, "prompt", TABLE["prompt"].dictionary_encode())),
}


def as_bytes(data):
    return data.encode() if isinstance(data, str) else data


@pytest.mark.parametrize("name", SAVED)
def test_each_format_gives_the_same_requests(tmp_path, name):
    _, rows = read(tmp_path / name, as_bytes(SAVED[name]))
    assert [row.body for row in rows] == BODIES
    assert [(row.custom_id, row.columns["id"]) for row in rows] == [("request-1", "007"), ("request-2", "8")]


@pytest.mark.parametrize(("name", "format"), [("packed.csv.gz", "csv"), ("clean.parquet", None)])
def test_a_pipe_reads_as_a_file(name, format, monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, SAVED[name])
    os.close(writing)
    with open(reading) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert [row.body for row in read(Path("-"), format=format)[1]] == BODIES


def test_text_has_a_prompt_on_each_line(tmp_path):
    _, rows = read(tmp_path / "in.txt", '\ufeffSay "hi", twice \r\n \r\n  海\u2028x'.encode())
    assert [row.body for row in rows] == [{"prompt": 'Say "hi", twice'}, {"prompt": "  海\u2028x"}]


@pytest.mark.parametrize("seed", range(20))
def test_any_cells_that_a_spreadsheet_writes_come_back_with_their_lines(tmp_path, seed):
    rng, file, lines = random.Random(seed), io.StringIO(), []
    cells = [["x" + "".join(rng.choices(' ,;\t|"\né{', k=6)) for _ in "ab"] for _ in range(5)]
    writer = csv.writer(file, delimiter=rng.choice(",;\t|"), lineterminator="\n")
    writer.writerow(["prompt", "custom_id"])
    for row in cells:
        lines.append(file.getvalue().count("\n") + 1)
        writer.writerow(row)
    writer.writerow(cells[twin := rng.randrange(5)])
    *rows, last = read(tmp_path / "in.csv", file.getvalue().encode())[1]
    assert [[row.body["prompt"], row.custom_id] for row in rows] == cells
    assert last.problem == f"line {lines[twin]} has the same custom_id"


def test_what_json_lacks_becomes_text_and_a_struct_loses_the_keys_of_other_rows(tmp_path):
    turns = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "Ann"}]]
    others = {
        "at": pa.array([1, 1], pa.timestamp("ns")),
        "cost": [Decimal("1.50")] * 2,
        "image": [b"\xff"] * 2,
    }
    table = pa.table({"prompt": turns, "score": [float("nan"), 1], **others})
    first, second = read(tmp_path / "in", parquet(table))[1]
    assert [first.body, second.body] == [{"messages": each} for each in turns]
    expected = {"score": None, "at": "1970-01-01 00:00:00.000000001", "cost": "1.50", "image": "/w=="}
    assert first.columns == {"prompt": turns[0], **expected}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.csv", "id,question\n1,Why?\n", "no header with 'prompt' or 'messages'; it begins 'id,question'"),
        ("in.csv", "prompt\nWhy?\nWell, why?\n", "line 3: 2 cells, where the header has 1"),
        ("in.csv", 'prompt\n"Why?\nWell\n', "line 2: unexpected end of data"),
        ("in.csv", "prompt,a,a\n", "two columns of one name"),
        ("in.csv", CSV.encode("utf-16"), "is in UTF-16"),
        ("in.txt", "a\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("in.gz", SAVED["packed"][:-9], "damaged gzip file"),
        ("in.parquet", SAVED["clean.parquet"][:-9], "cannot read .* as Parquet"),
        ("in.parquet", b"PAR1" + b"\xff" * 99 + SAVED["clean.parquet"][103:], "cannot read .* as Parquet"),
        ("in.parquet", parquet(pa.table({"text": ["a"]})), "row 1: .* it has 'text'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, data, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name, as_bytes(data))


@pytest.mark.parametrize("name", ["clean.csv", "packed", "clean.parquet"])
def test_too_many_rows_are_refused(tmp_path, name, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROWS", 1)
    with pytest.raises(UsageError, match="over the limit of 1 rows"):
        read(tmp_path / name, as_bytes(SAVED[name]))


def test_without_pyarrow_parquet_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"\[parquet\] extra"):
        read(tmp_path / "in", SAVED["clean.parquet"])
