"""A slice of `make chaos-virtual` loses nothing, replays exactly, and finds faults that are put back."""

import pytest

from tests.virtual.chaos import run

SIZE = {"requests": 200, "faults": 12}


def wrong(result):
    return "\n".join(result.history) if result.outcomes.keys() != {"right"} else ""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
def test_no_request_is_lost_altered_or_answered_twice(seed):
    result = run(seed, requests=500, faults=25)
    assert (result.outcomes.total() >= 500, result.faults.total()) == (True, 25)
    assert not wrong(result)


@pytest.mark.slow
def test_a_seed_replays_exactly_and_another_does_not():
    first, again, other = run(1, **SIZE), run(1, **SIZE), run(3, **SIZE)
    assert first == again
    assert first.digest != other.digest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fix", "removed"),
    [
        ("dpmesh.scheduler._fleet.missing.Missing.lose_replica", lambda *_: None),
        ("dpmesh.scheduler._fleet.endpoint.UNREACHABLE_LIMIT_S", 0),
    ],
    ids=["lost heartbeats mean no replica", "a failed dial means no replica"],
)
def test_it_finds_a_fault_whose_fix_is_removed(monkeypatch, fix, removed):
    with monkeypatch.context() as broken:
        broken.setattr(fix, removed)
        seed = next(seed for seed in range(1, 30) if "no ready replica" in wrong(run(seed, **SIZE)))
    assert not wrong(run(seed, **SIZE))
