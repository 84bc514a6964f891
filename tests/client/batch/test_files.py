"""Reading a batch's input, and resuming from its output."""

import codecs
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh.client._batch import rows, source
from dpmesh.client._batch.dispatch import BatchReply
from dpmesh.client._batch.output import open_output
from dpmesh.client._batch.source import open_source
from dpmesh.v1.error_pb2 import INVALID_REQUEST

LINES = [
    '{"custom_id": "é1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Où est le café ?"}}',
    '{"prompt": "海\u2028\u0085 🌊", "max_tokens": 3}',
    '{"messages": [{"role": "user", "content": "naïve"}]}',
]
CLEAN = "".join(f"{line}\n" for line in LINES).encode()
SETTINGS = {"model": "m"}


def read(path, data=None, defaults=None):
    if data is not None:
        path.write_bytes(data)
    with open_source(path, defaults or {}) as opened:
        return opened.digest, [opened.row(each.key) for each in opened.outlines(lambda _: False)]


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
        (b"id,prompt\n1,Hello\n", "is not JSON Lines"),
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
        (b'{"custom_id": {}, "prompt": "a"}', "custom_id must be"),
        (b'{"prompt": %s}' % (b"[" * 500 + b"]" * 500), "nested"),
        (b'{"prompt": %s}' % (b"[" * 500_000), "nested"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_names_its_problem(text, problem):
    assert problem in rows.parse(text, 1, {}).problem


def test_defaults_fill_only_what_a_row_leaves_out():
    defaults = {"model": "m", "max_tokens": 9, "temperature": 1}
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
    with open_source(tmp_path / "in", {}) as opened:
        first, *_ = opened.outlines(lambda _: False)
        (tmp_path / "in").write_bytes(b" " + CLEAN)
        with pytest.raises(StartError, match="changed while the batch was running"):
            opened.row(first.key)


@contextmanager
def batch(folder, data=CLEAN, settings=SETTINGS, output="out"):
    (folder / "in").write_bytes(data)
    with open_source(folder / "in", {}) as opened, open_output(folder / output, opened, settings) as written:
        yield opened, written


def answer(opened, written, rng=None):
    """Returns the numbers of the rows that it had to do. Every third one fails."""
    places = [each.key for each in opened.outlines(written.is_done)]
    for place in rng.sample(places, len(places)) if rng else places:
        error = MeshError(INVALID_REQUEST, "no") if place.number % 3 == 0 else None
        written.write(
            place, opened.row(place).custom_id, BatchReply("r", 200, '{"text":\n"海"}'.encode(), error)
        )
    return [place.number for place in places]


@settings(max_examples=40)
@given(st.integers(0, 12), st.lists(st.floats(0, 1), max_size=4), st.randoms(use_true_random=True))
def test_a_cut_at_any_byte_loses_only_the_torn_row_and_ends_in_input_order(count, cuts, rng):
    data = b'{"prompt": "a"}\n' * count
    with tempfile.TemporaryDirectory() as name:
        folder, kept = Path(name), b""
        for cut in [*cuts, 1]:
            with batch(folder, data) as (opened, written):
                redone = answer(opened, written, rng)
            whole = [json.loads(line)["custom_id"] for line in kept.split(b"\n")[:-1]]
            assert not {f"request-{number}" for number in redone} & set(whole)
            written = (folder / "out").read_bytes()
            (folder / "out").write_bytes(kept := written[: round(cut * len(written))])
        with batch(folder, data) as (_, written):
            assert (written.done, written.failed) == (count, count // 3)
            written.sort()
        ids = [json.loads(line)["custom_id"] for line in (folder / "out").read_bytes().splitlines()]
        assert ids == [f"request-{number + 1}" for number in range(count)]
        assert sorted(path.name for path in folder.iterdir()) == ["in", "out"]


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (bytes, {"data": CLEAN.replace(b"3", b"4")}, "results of another input, or .*in has changed"),
        (bytes, {"settings": {"model": "n"}}, "another model or other flags"),
        (bytes, {"output": "in"}, "same file as the input"),
        (lambda out: out.replace(b"dpmesh1", b"dpmesh2"), {}, "has resume format 2"),
        (lambda out: out + out, {}, "line 4 of .* repeats a result"),
        (lambda out: out.replace(b"\n", b"\nnote\n", 1), {}, "line 2 of .* is not a result"),
        (lambda out: out + b"note\n", {}, "line 4 of .* is not a result"),
        (lambda _: b"my thesis", {}, "holds something other than"),
        (lambda _: b'{"id": "vllm-1", "custom_id": "a", "error": null}\n', {}, "holds something other than"),
        (lambda _: CLEAN, {}, "holds something other than"),
    ],
)
def test_an_output_that_is_not_this_batchs_is_refused_and_left_alone(tmp_path, spoil, options, message):
    with batch(tmp_path) as opened:
        answer(*opened)
    (tmp_path / "out").write_bytes(before := spoil((tmp_path / "out").read_bytes()))
    with pytest.raises(UsageError, match=message), batch(tmp_path, **options):
        pass
    assert (tmp_path / "out").read_bytes() == before


def test_deleting_a_result_has_that_row_done_again(tmp_path):
    with batch(tmp_path) as opened:
        answer(*opened)
    lines = (tmp_path / "out").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(lines[0] + lines[2])
    with batch(tmp_path) as opened:
        assert answer(*opened) == [2]


def test_two_runs_cannot_write_one_output(tmp_path):
    with batch(tmp_path), pytest.raises(UsageError, match="another batch is writing"), batch(tmp_path):
        pass
