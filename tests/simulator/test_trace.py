"""Traces are read as people save them, or refused with the line at fault."""

import pytest

from dpmesh._errors import UsageError
from dpmesh._simulator import trace

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:17:03.9799600,4808,10
2023-11-16 18:17:04.4799600,31,8
"""
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 1500, "input_length": 1024, "output_length": 7, "hash_ids": [0, 2]}\n'
)
BURST_GPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,4808,10,4818,API log
5.5,GPT-4,31,8,39,Conversation log
"""
BAILIAN = (
    '{"chat_id": 7, "parent_chat_id": -1, "timestamp": 61.0, "input_length": 20, "output_length": 5, '
    '"hash_ids": [0, 1]}\n'
    '{"chat_id": 9, "parent_chat_id": 7, "timestamp": 61.5, "input_length": 40, "output_length": 5, '
    '"hash_ids": [0, 2, 3]}\n'
)
RECORDED = (
    '{"timestamp":1000,"model":"m","input_length":100,"output_length":5,"prefixes":{"aa":60,"bb":100}}\n'
    '{"timestamp":1500,"model":"m","input_length":200,"output_length":5,"prefixes":{"aa":70,"cc":200}}\n'
)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (path := tmp_path / "trace").write_bytes(text.encode(encoding))
        return trace.read_trace(path, kv_tokens=10_000, **options).requests

    return read


def test_both_formats_give_times_sizes_and_shared_prefixes(read):
    assert [(r.at_s, r.prompt_tokens, r.output_tokens) for r in read(AZURE)] == [(0, 4808, 10), (0.5, 31, 8)]
    first, second = read(MOONCAKE)
    assert (second.at_s, [tokens for _, tokens in first.pieces]) == (0.5, [512, 88])
    assert first.pieces[0] == second.pieces[0]
    assert first.pieces[1][0] != second.pieces[1][0]


def test_each_format_has_its_own_unit_of_time_unless_one_is_given(read):
    assert read(BURST_GPT) == read(AZURE)
    second = read(BAILIAN)[1]
    assert (second.at_s, [tokens for _, tokens in second.pieces]) == (0.5, [16, 16, 8])
    assert [read(text, unit="s")[1].at_s for text in (MOONCAKE, BAILIAN, AZURE)] == [500, 0.5, 0.5]
    assert read(BURST_GPT, unit="ms")[1].at_s == 0.0005


def test_a_recorded_prefix_has_one_length_and_a_recording_one_model(read):
    assert [[tokens for _, tokens in each.pieces] for each in read(RECORDED)] == [[60, 40], [60, 140]]
    mixed = RECORDED + RECORDED.replace('"m"', '"n"')
    assert read(mixed, model="n") == read(RECORDED)
    for model, complaint in ("", "choose one with --model: m, n"), ("o", "no requests to 'o'; it names m, n"):
        with pytest.raises(UsageError, match=complaint):
            read(mixed, model=model)


@pytest.mark.parametrize("text", [AZURE, MOONCAKE, BURST_GPT, BAILIAN, RECORDED])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n\r\n"),
        lambda text: "Requests, November\n\n" + text,
        str.upper,
        lambda text: text.replace("4808", "4.808E+03").replace("5.5,", "5.5E+00,"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(read, text, saved):
    assert read(saved(text)) == read(text)


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_other_separators_and_empty_rows_read_the_same(read, separator):
    assert read((AZURE + ",,\n").replace(",", separator)) == read(AZURE)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "line 1: no requests"),
        ("when,in,out\n1,2,3\n", "line 1: no requests"),
        ("TIMESTAMP,ContextTokens\n", "line 1: the header needs"),
        (AZURE + "16/11/2023 18:17,1,1", "line 4: TIMESTAMP must look like"),
        (AZURE + "2023-11-16 18:17:05,4,808,10", "line 4: 4 field"),
        (AZURE + "2023-11-16 18:17:05,4.808,10", "line 4: ContextTokens must be a whole number"),
        (AZURE + "2023-11-16 18:17:05,9999,10", "line 4: the request does not fit"),
        (MOONCAKE + "\n" + MOONCAKE[:30], "line 4: not a JSON object"),
        (MOONCAKE[1:], "line 1: not a JSON object"),
        (MOONCAKE.replace("1500", "NaN"), "line 2: timestamp must be"),
        (MOONCAKE.replace(": 7", ": -7"), "line 2: output_length must be"),
        (MOONCAKE.replace("input_", "in_"), "line 1: input_length is missing"),
        (MOONCAKE.replace("[0, 2]", "[0, 2, 3]"), "line 2: 3 hash_ids are too many"),
        (MOONCAKE.replace("[0, 2]", '"0 2"'), "line 2: hash_ids must be"),
    ],
)
def test_a_malformed_trace_is_refused_with_its_line(read, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        read(text)


def test_another_encoding_and_too_many_requests_are_refused(read, monkeypatch):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read(AZURE, "utf-16")
    monkeypatch.setattr(trace, "MAX_TRACE_REQUESTS", 1)
    with pytest.raises(UsageError, match="line 3: the trace is over the limit"):
        read(AZURE)
