"""The sim's batcher prefills, caches and preempts as vLLM's scheduler does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh.replica._engines.sim.batcher import Batcher, Sequence
from dpmesh.replica._engines.sim.hardware import Hardware


def prompt(name, tokens, output=1):
    return Sequence(tokens, output, [((name, block), 10) for block in range(tokens // 10)])


def serve(batcher, seq):
    batcher.add(seq)
    while batcher:
        batcher.plan()
        batcher.finish()
    return seq.cached_tokens


def test_a_long_prompt_is_prefilled_in_chunks_at_the_modelled_pace():
    batcher = Batcher(Hardware(max_num_batched_tokens=1000))
    batcher.add(seq := Sequence(prompt_tokens=1500, max_tokens=2))
    seen = []
    while batcher:
        seen.append((round(batcher.plan() * 1e6), batcher.finish(), batcher.load().queued_tokens))
    assert seen == [
        (6000 + 19_000 + 400, ([], []), 500),
        (6000 + 9500 + 500, ([seq], []), 0),
        (pytest.approx(6098, abs=1), ([], [seq]), 0),
    ]
    load = batcher.load()
    assert (load.steps, load.prefilled_tokens, load.decoded_tokens) == (3, 1500, 2)
    assert load.busy_s == pytest.approx(sum(step_us for step_us, _, _ in seen) / 1e6, abs=1e-5)


def test_a_prefix_is_cached_until_its_room_is_needed_and_goes_from_the_tail():
    batcher = Batcher(Hardware(kv_tokens=200))
    assert serve(batcher, prompt("a", 100)) == 0
    assert serve(batcher, prompt("a", 100)) == 99
    assert serve(batcher, prompt("b", 150)) == 0
    assert serve(batcher, prompt("a", 120)) == 50


def test_an_aborted_prefill_caches_only_what_it_computed():
    batcher = Batcher(Hardware(max_num_batched_tokens=30))
    batcher.add(aborted := prompt("a", 100))
    batcher.plan()
    batcher.finish()
    batcher.remove(aborted)
    assert serve(batcher, prompt("a", 100)) == 30


SIZES = st.tuples(st.sampled_from("ab"), st.integers(1, 200), st.integers(1, 100))


@given(st.lists(SIZES, min_size=1, max_size=12), st.integers(1, 6), st.integers(1, 60))
def test_every_sequence_gets_its_tokens_within_the_limits_and_returns_its_room(sizes, slots, abort_at):
    batcher = Batcher(Hardware(slots, max_num_batched_tokens=64, kv_tokens=320))
    tokens = {prompt(*size): 0 for size in sizes}
    for seq in tokens:
        batcher.add(seq)
    while batcher:
        batcher.plan()
        assert sum(batcher.prefilling.values()) + len(batcher.decoding) <= 64
        assert batcher.load().running <= slots
        assert batcher.kv.free_tokens >= 0
        if batcher.steps == abort_at:
            batcher.remove(tokens.popitem()[0])
        _, ended = batcher.finish()
        for seq in (*batcher.decoding, *ended):
            tokens[seq] += 1
        assert batcher.steps < 100_000
    assert all(count == seq.max_tokens for seq, count in tokens.items())
    assert (batcher.kv.free_tokens, batcher.load().queued_tokens) == (320, 0)
