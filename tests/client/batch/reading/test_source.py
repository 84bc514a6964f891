"""Reading a batch's input as JSON lines."""

import codecs
import json

import pytest

from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.reading import rows, source
from dpmesh.client._batch.reading.recipe import Recipe
from dpmesh.client._batch.reading.source import open_source
from tests.client.batch.files import CLEAN, LINES, read


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
        CLEAN.rstrip(),
        CLEAN.replace(b"}\n{", b"}\n" + codecs.BOM_UTF8 + b"{"),
    ],
    ids=["byte-order mark", "CRLF", "blank lines", "no final newline", "joined files"],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one_and_resumes_its_output(tmp_path, saved):
    digest, clean = read(tmp_path / "clean", CLEAN)
    assert [row.custom_id for row in clean] == ["é1", "request-2", "request-3"]
    assert clean[1].body == {"prompt": "海\u2028\u0085 🌊", "max_tokens": 3}
    assert read(tmp_path / "saved", saved) == (digest, clean)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.decode().encode("utf-16"), "is in UTF-16; save it as UTF-8"),
        (CLEAN.decode().encode("utf-16-le"), "is in UTF-16-LE"),
        (f"[{','.join(LINES)}]".encode(), "is a JSON array"),
        (json.dumps(list(map(json.loads, LINES)), indent=2).encode(), "is a JSON array"),
        (json.dumps(json.loads(LINES[0]), indent=2).encode(), "each line must hold one whole JSON object"),
        (b"id,prompt\n1,Hello\n", "is not JSON Lines.*--input-format"),
        (b'{"question": "a"}\n' * 2, "line 1: .* it has 'question'. Choose the prompt with --prompt-column"),
        (b'{"body": "Dear Ann"}', "line 1: 'body' is not a request; choose the prompt with --prompt-column"),
    ],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "in", data)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b'{"prompt": "a', "not valid JSON: Unterminated string starting at column 12"),
        ('{"prompt": "é"}'.encode("latin-1"), "byte 13 is not UTF-8"),
        (b'{"prompt": "a"}\r{"prompt": "b"}', "more follows the row at column 17"),
        (b'"Hello"', "not a JSON object"),
        (b'{"text": "Hello"}', "exactly one of 'body', 'prompt' and 'messages'; it has 'text'"),
        (b'{"prompt": "a", "messages": []}', "exactly one of"),
        (b'{"url": "/v1/files", "body": {}}', "url must be one of"),
        (b'{"url": [], "body": {}}', "url must be one of"),
        (b'{"method": "GET", "url": "/v1/completions", "body": {}}', "method must be POST"),
        (b'{"url": "/v1/completions", "body": "{}"}', "body must be a JSON object"),
        (b'{"prompt": 7}', "'prompt' must be text, token ids or a conversation"),
        (b'{"messages": "Hello"}', "'messages' must be a conversation"),
        (b'{"custom_id": {}, "prompt": "a"}', "custom_id must be"),
        (b'{"prompt": %s}' % (b"[" * 500 + b"]" * 500), "nested"),
        (b'{"prompt": %s}' % (b"[" * 500_000), "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_names_its_problem(text, problem):
    assert problem in rows.parse(text, 1, Recipe()).problem


def test_defaults_fill_only_what_a_row_leaves_out():
    defaults = Recipe({"model": "m", "max_tokens": 9, "temperature": 1})
    row = rows.parse(b'{"prompt": "a", "temperature": 0, "max_tokens": null, "stream": true}', 1, defaults)
    assert row.body == {"prompt": "a", "temperature": 0, "max_tokens": 9, "model": "m"}
    row = rows.parse(b'{"method": "post", "url": "/v1/embeddings", "body": {"input": "a"}}', 1, defaults)
    assert row.body == {"input": "a", "model": "m"}


def test_a_repeated_id_and_an_oversized_row_spoil_only_themselves(tmp_path, monkeypatch):
    for module in (rows, source):
        monkeypatch.setattr(module, "MAX_REQUEST_BYTES", 1 << 20)
    huge = b'{"prompt": "%s"}\n' % (b"x" * (3 << 20))
    _, found = read(tmp_path / "in", b"\n" + CLEAN + huge + CLEAN)
    assert [row.problem for row in found[3:]] == [
        "the row is over the limit of 1 MiB",
        "line 2 has the same custom_id",
        "",
        "",
    ]


def test_an_input_that_changes_during_the_run_stops_it(tmp_path):
    (tmp_path / "in").write_bytes(CLEAN)
    with open_source(tmp_path / "in", Recipe()) as opened:
        first, *_ = opened.outlines(lambda _: False)
        (tmp_path / "in").write_bytes(b" " + CLEAN)
        with pytest.raises(StartError, match="changed while the batch was running"):
            opened.row(first.key)
