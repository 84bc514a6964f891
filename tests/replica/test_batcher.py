import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh.replica._sim.batcher import Batcher, Sequence, StepTime


def test_a_long_prompt_is_prefilled_in_chunks_at_the_modelled_pace():
    batcher = Batcher(8, 1000, 1000, StepTime())
    batcher.waiting.append(seq := Sequence(prompt_tokens=1500, max_tokens=2))
    seen = []
    while batcher.running or batcher.waiting:
        step = batcher.plan()
        seen.append((round(step.duration_s * 1e6), batcher.finish(step), batcher.queued_tokens))
    assert seen == [
        (6000 + 19_000 + 400, [], 500),
        (6000 + 9500 + 500, [seq], 0),
        (pytest.approx(6098, abs=1), [seq], 0),
    ]


@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 100)), min_size=1, max_size=12), st.integers(1, 6)
)
def test_every_sequence_finishes_within_the_limits_and_returns_its_blocks(sizes, slots):
    batcher = Batcher(slots, 64, 20, StepTime())
    sequences = [Sequence(*size) for size in sizes]
    batcher.waiting.extend(sequences)
    for _ in range(100_000):
        step = batcher.plan()
        assert sum(step.grants.values()) <= 64
        assert len(batcher.running) <= slots
        assert 0 <= batcher.free_blocks == 20 - sum(seq.blocks for seq in sequences)
        batcher.finish(step)
        if not batcher.running and not batcher.waiting:
            break
    assert [seq.generated for seq in sequences] == [max_tokens for _, max_tokens in sizes]
    assert batcher.free_blocks == 20
