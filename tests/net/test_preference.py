"""A list of schedulers is read strictly, and every part prefers the earliest that answers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._limits import MAX_SCHEDULERS
from dpmesh._net.address import Address, local_host_towards, parse_schedulers
from dpmesh._net.preference import LEAVE_AFTER_S, RETURN_AFTER_S, Preference

STEP_S = 0.25
ANSWERS = st.lists(st.booleans(), min_size=3, max_size=3)
HISTORIES = st.lists(st.tuples(ANSWERS, st.sampled_from([1, 3, 20, 60])), max_size=8)


def choices(history):
    """At each step: the time, who answers, and the choice."""
    preference, steps = Preference(3), [answering for answering, count in history for _ in range(count)]
    return [(n * STEP_S, each, preference.choose(each, n * STEP_S)) for n, each in enumerate(steps)]


@given(HISTORIES, ANSWERS.filter(any))
def test_whatever_came_before_a_steady_network_leads_to_the_earliest_that_answers(history, last):
    assert choices([*history, (last, int(RETURN_AFTER_S / STEP_S) + 2)])[-1][2] == last.index(True)


@given(HISTORIES)
def test_it_moves_only_from_a_silent_one_or_to_an_earlier_one_that_has_long_answered(history):
    steps, before = choices(history), 0
    for now, answering, chosen in steps:

        def during(span_s, index, now=now):
            return {each[index] for at, each, _ in steps if now - span_s <= at <= now}

        if chosen != before:
            returns = chosen < before and during(RETURN_AFTER_S, chosen) == {True}
            assert answering[chosen]
            assert returns or during(LEAVE_AFTER_S, before) == {False}
        elif now > 1 and during(1, chosen) == {False}:
            assert not any(during(1, other) == {True} for other in range(3))
        before = chosen


def test_a_list_keeps_its_order_and_loses_spaces_and_repeats():
    assert str(parse_schedulers("b:1, [::1]:2,b:1")) == "b:1,[::1]:2"
    assert parse_schedulers("b:1,b:1") == Address("b", 1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a:1,", "'' is not HOST:PORT"),
        ("a,b:1", "'a' is not HOST:PORT"),
        (",".join(f"a:{port}" for port in range(MAX_SCHEDULERS + 1)), f"the limit is {MAX_SCHEDULERS}"),
    ],
)
def test_a_bad_list_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_schedulers(text)


def test_a_name_that_does_not_resolve_is_skipped_in_choosing_an_interface():
    assert local_host_towards(parse_schedulers("a..b:1,127.0.0.1:1")) == "127.0.0.1"
