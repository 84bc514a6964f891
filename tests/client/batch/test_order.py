"""The order in which a batch's requests are sent."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh.client._batch.order import LANES, ordered, outline

PROMPTS = st.lists(st.sampled_from(["a" * 300, "b" * 300, "é" * 700, "c"]), max_size=5).map("".join)
BODIES = st.fixed_dictionaries(
    {"prompt": PROMPTS}, optional={"max_tokens": st.integers(-1, 500) | st.just("many")}
)


def order_of(bodies, **options):
    return list(ordered((outline(*each) for each in enumerate(bodies)), len(bodies), **options))


@settings(max_examples=40)
@given(st.lists(BODIES, max_size=40), st.integers(1, 20))
def test_every_request_is_sent_once_and_stays_within_its_window(bodies, window):
    order = order_of(bodies, window=window)
    assert sorted(order) == list(range(len(bodies)))
    assert all(abs(position - index) < window for position, index in enumerate(order))


def test_it_reads_no_further_ahead_than_a_window():
    read = []

    def outlines():
        for index in range(1000):
            read.append(index)
            yield outline(index, {"prompt": "x"})

    for sent, _ in enumerate(ordered(outlines(), 1000, window=50)):
        assert len(read) <= sent + 50


def test_long_requests_go_first_even_from_just_past_the_end_of_a_window():
    bodies = [{"prompt": f"question {index}", "max_tokens": 10} for index in range(101)]
    bodies[100]["max_tokens"] = 5000
    bodies[30]["prompt"] = "a long document " * 10_000
    order = order_of(bodies, window=100)
    assert (order[0], order[51]) == (30, 100)


def test_conversations_that_share_a_prefix_are_sent_close_together_but_not_in_one_burst():
    rng = random.Random(0)
    system = {"role": "system", "content": "Be brief. " * 100}
    documents = [rng.randbytes(3000).hex() for _ in range(100)]
    topics = rng.sample(range(100), 500, counts=[5] * 100)
    turns = [
        {"role": "user", "content": f"{documents[topic]} {index}?"} for index, topic in enumerate(topics)
    ]
    order = order_of([{"messages": [system, turn], "max_tokens": rng.randint(1, 99)} for turn in turns])
    for topic in range(100):
        positions = [position for position, index in enumerate(order) if topics[index] == topic]
        assert 4 < positions[-1] - positions[0] <= 4 * LANES
