"""The reader of vLLM's flags gives the same answers however a flag is spelt."""

import argparse

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._config.engine import EngineSpec, flag_value
from dpmesh._config.flags import SHORT_FORMS, is_on, merge_flags, read_flags, spellings, without_flags
from dpmesh._errors import UsageError
from dpmesh.replica._engines.sim.launch import footprint

NAMES = [*SHORT_FORMS.values(), "max-model-len", "seed"]
VALUES = st.sampled_from(["2", "-1", "-0.5", "a_b", "a=b", '{"a": 1}', "- item", "two\nlines"])
MEANINGS = st.lists(st.tuples(st.sampled_from(NAMES), VALUES), max_size=6)


def spelt(data, meanings):
    words = []
    for name, value in meanings:
        flag = data.draw(st.sampled_from(spellings(name)))
        words += data.draw(st.sampled_from([[flag, value], [f"{flag}={value}"]]))
    return words


def meant(words):
    return [(flag.name, *flag.values) for flag in read_flags(words)]


@given(MEANINGS, st.data())
def test_every_spelling_reads_as_argparse_reads_it(meanings, data):
    words, parser = spelt(data, meanings), argparse.ArgumentParser(allow_abbrev=False)
    for name in NAMES:
        parser.add_argument(*spellings(name), dest=name)
    assert meant(words) == meanings
    assert {name: flag_value(words, name, str, None) for name in NAMES} == vars(parser.parse_args(words))


@given(MEANINGS, MEANINGS, st.data())
def test_a_merge_replaces_the_flags_that_are_named_again_and_no_others(old, new, data):
    kept = [(name, value) for name, value in old if name not in dict(new)]
    assert meant(merge_flags(spelt(data, old), spelt(data, new), [])) == kept + new


@given(st.lists(st.text(max_size=8) | st.text("-=_noqtp", max_size=8)))
def test_no_word_is_lost_or_changed(words):
    assert without_flags(words) == words


def test_the_last_of_a_switch_and_its_negation_counts():
    assert is_on(["--no-enable-expert-parallel", "-ep"], "enable-expert-parallel")
    assert not is_on(["-ep", "--no-enable_expert_parallel"], "enable-expert-parallel")


def test_a_dotted_key_with_any_characters_is_a_flag_and_not_the_value_of_the_one_before():
    words = ["--hf-token", "secret", "--hf-overrides.a:b", "1", "--speculative-config.x/y=1"]
    assert without_flags(words, "hf-token") == words[2:]


def test_a_one_letter_flag_may_touch_its_value():
    assert meant(["-n2", "-qgptq_marlin"]) == [("nnodes", "2"), ("quantization", "gptq_marlin")]


@pytest.mark.parametrize(("words", "cause"), [("-tp", "expected one"), ("-tp x", "invalid int value: 'x'")])
def test_a_wrong_value_is_named(words, cause):
    with pytest.raises(UsageError, match=f"--tensor-parallel-size: {cause}"):
        flag_value(words.split(), "tensor-parallel-size", int, 1)


def test_a_new_short_form_is_written_once(monkeypatch):
    monkeypatch.setitem(SHORT_FORMS, "sd", "seed")
    assert footprint(EngineSpec("sim", "m", flags=["-sd", "7"])).seed == 7
    assert merge_flags(["--seed", "1"], ["-sd", "7"], []) == ["-sd", "7"]
