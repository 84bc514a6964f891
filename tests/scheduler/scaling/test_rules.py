"""The pure rules: how many replicas, on which hosts, and with which flags."""

import math
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._config.flags import merge_flags
from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh.replica._engines.engine import EngineSpec
from dpmesh.scheduler._scaling.autoscale import GROW_AFTER_S, Autoscaler
from dpmesh.scheduler._scaling.reading import LoadReading
from dpmesh.scheduler._scaling.split import Host, split
from dpmesh.v1.spec_pb2 import Scaling

CALM_S = 30


def follow(demands, *, start=1, low=0, high=16, load_s=10, full=1.0):
    """The count in each second. A demand is in replicas, and a full one shows a utilization of `full`."""
    scaler, scaling = Autoscaler(), Scaling(min_replicas=low, max_replicas=high, scale_down_after_s=CALM_S)
    ready_at, counts, delay_s = [0] * start, [], 0
    for now, demand in enumerate(demands):
        ready = sum(at <= now for at in ready_at)
        delay_s = delay_s + 1 if demand > ready else 0
        busy, queued = full * min(demand, ready), max(0, demand - ready) * bool(ready)
        reading = LoadReading(ready, busy, queued, delay_s > 1, demand > 0, loading=ready < len(ready_at))
        counts.append(count := scaler.decide(len(ready_at), reading, scaling, now))
        ready_at = (ready_at + [now + load_s] * count)[:count]
    return counts


def moves(counts):
    return [
        (now, after - before) for now, (before, after) in enumerate(pairwise(counts), 1) if after != before
    ]


FULL = st.sampled_from([1.0, 0.6, 0.2])


@given(st.floats(0.01, 12), st.integers(0, 16), st.integers(0, 60), FULL)
def test_a_steady_load_ends_at_one_count_that_carries_it(demand, start, load_s, full):
    counts = follow([demand] * (300 + 12 * load_s), start=start, load_s=load_s, full=full)
    assert len(set(counts[-100:])) == 1
    assert demand <= counts[-1] <= math.ceil(demand / 0.6) + 1
    # It may find the limit of a replica by going under it once. After growing, it never shrinks and regrows.
    signs = "".join("+" if change > 0 else "-" for _, change in moves([start, *counts]))
    assert not re.search(r"\+-+\+", signs)


PHASES = st.lists(
    st.tuples(st.sampled_from([0, 0, 0.1, 1, 3, 9, 40]), st.integers(1, 50)), min_size=1, max_size=12
)


@given(PHASES, st.integers(0, 3), st.integers(0, 8), FULL)
def test_any_load_keeps_to_the_bounds_and_nothing_new_is_removed_before_a_calm(phases, low, extra, full):
    demands = [demand for demand, seconds in phases for _ in range(seconds)] + [0] * (CALM_S + 12)
    high = max(1, low + extra)
    counts = follow(demands, start=low, low=low, high=high, full=full)
    assert all(max(low, demand > 0) <= count <= high for demand, count in zip(demands, counts, strict=True))
    for (grown_at, first), (shrunk_at, second) in pairwise(moves([low, *counts])):
        assert not first > 0 > second or shrunk_at - grown_at >= CALM_S
    assert counts[-1] == low


def test_a_short_burst_adds_nothing_and_a_slow_load_does_not_make_it_run_away():
    burst = [0.1] * 10 + [50] * int(GROW_AFTER_S) + [0.1] * 10
    assert set(follow(burst)) == {1}
    assert follow([50] * 100, load_s=200)[-1] == 2


def test_a_load_that_comes_in_waves_keeps_its_replicas_between_them():
    counts = follow(([4] * 25 + [0] * 20) * 10, load_s=2)
    assert all(change > 0 for _, change in moves(counts))


AMOUNTS = st.sampled_from([0, 0.5, 3])
READINGS = st.builds(
    LoadReading, st.integers(0, 2), AMOUNTS, AMOUNTS, st.booleans(), broken=st.integers(0, 3)
)


@given(READINGS, st.integers(0, 3))
def test_even_a_reading_that_contradicts_itself_gives_a_count_in_bounds(reading, count):
    scaler, scaling = Autoscaler(), Scaling(min_replicas=1, max_replicas=2, scale_down_after_s=1)
    assert {scaler.decide(count, reading, scaling, now) for now in range(6)} <= {1, 2}


def test_a_drained_replica_does_not_stand_in_the_way_of_growth():
    scaler, scaling = Autoscaler(), Scaling(max_replicas=9, scale_down_after_s=CALM_S)
    reading = LoadReading(ready=1, busy=1, queued=5, late=True, active=True, drained=1)
    assert [scaler.decide(2, reading, scaling, now) for now in range(5)][-1] == 3


def test_an_idle_model_is_kept_while_it_loads_and_woken_by_one_request():
    counts = follow([0] * 10 + [0.01] + [0] * 200, start=0, load_s=100)
    assert moves(counts) == [(10, 1), (110 + CALM_S, -1)]


SMALL = st.integers(0, 6)
HOSTS = st.lists(
    st.builds(lambda a, b, low, more: Host(a, b, low, low + more, b // 2), SMALL, SMALL, SMALL, SMALL),
    min_size=1,
)


@given(HOSTS, st.data())
def test_a_split_is_exact_stable_and_leaves_no_room_unused(hosts, data):
    total = data.draw(st.integers(sum(host.low for host in hosts), sum(host.high for host in hosts)))
    shares = split(total, hosts)
    after = [host._replace(share=share) for host, share in zip(hosts, shares, strict=True)]
    assert sum(shares) == total
    assert all(host.low <= host.share <= host.high for host in after)
    assert split(total, after) == shares
    waits = any(host.share > max(host.room, host.low) for host in after)
    assert not (waits and any(host.share < min(host.room, host.high) for host in after))
    if total >= sum(max(host.low, min(host.share, host.high)) for host in hosts):
        assert all(
            new.share >= min(old.share, old.room, old.high) for old, new in zip(hosts, after, strict=True)
        )


@pytest.mark.parametrize(
    ("old", "new", "without", "expected"),
    [
        ("--a 1 --b 2", "--a=3", "", "--b 2 --a=3"),
        ("--max_model_len=1 -tp 2", "--max-model-len 2 --tensor-parallel-size 4", "", None),
        ("--enforce-eager --seed -1", "--no-enforce-eager", "", "--seed -1 --no-enforce-eager"),
        ("--names a b --c.x 1 --c.y 2", "--c.y 3", "--names", "--c.x 1 --c.y 3"),
    ],
)
def test_a_flag_replaces_the_one_of_its_name_however_it_is_spelt(old, new, without, expected):
    assert merge_flags(old.split(), new.split(), without.split()) == (expected or new).split()


def counts(replicas=None, low=None, high=None):
    first, scaling = ModelConfig(
        EngineSpec("sim", "m"), replicas, min_replicas=low, max_replicas=high
    ).counts(4)
    return first, scaling.min_replicas, scaling.max_replicas


def test_the_counts_that_are_left_out_follow_from_the_others():
    assert [counts(), counts(2), counts(low=0), counts(high=8), counts(3, 0)] == [
        (4, 4, 4),
        (2, 2, 2),
        (1, 0, 4),
        (1, 1, 8),
        (3, 0, 3),
    ]
    with pytest.raises(UsageError, match="--min-replicas 3 is above --max-replicas 2"):
        counts(low=3, high=2)
    with pytest.raises(UsageError, match="--replicas 9 is outside the bounds of 1 to 2"):
        counts(9, high=2)
