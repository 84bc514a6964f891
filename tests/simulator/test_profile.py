"""A profile is fitted to an engine's times, and sets the simulator's flags."""

import json
from operator import mul

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpmesh._cli.arguments import parse
from dpmesh._errors import UsageError
from dpmesh._simulator.fleet import FrontTime
from dpmesh._simulator.profile import fit
from dpmesh._simulator.replay import Scenario, replay
from dpmesh._simulator.traffic import Arrival, Traffic
from dpmesh.replica._engines.sim.hardware import Hardware

H100 = (6000, 19, 0.0008, 30, 0.045)
WORK = [[1, n, n * n / 2, 0, 0] for n in (16, 128, 1024, 8192)]
WORK += [[1, 0, 0, batch, batch * context] for batch in (1, 8, 64) for context in (50, 4000)]


@settings(max_examples=15)
@given(st.tuples(st.floats(0.1, 10), *[st.just(0) | st.floats(0.1, 10)] * 4))
def test_the_fit_finds_the_costs_that_made_the_times(factors):
    costs = list(map(mul, H100, factors))
    found, error = fit([(work, sum(map(mul, work, costs))) for work in WORK])
    assert error < 1e-3
    assert all(abs(a - b) < 0.02 * usual for a, b, usual in zip(found, costs, H100, strict=True))


def test_no_cost_is_below_zero_and_a_bad_fit_shows():
    (base, slope), error = fit([([1, 1], 12), ([1, 2], 10), ([1, 3], 8)])
    assert (8 < base < 12, slope, error > 0.15) == (True, 0, True)


def test_time_outside_the_engine_adds_to_ttft_and_not_to_tpot():
    traffic = Traffic([Arrival(at_s, 1000, 30) for at_s in (0, 1)])
    plain, slow = (
        replay(traffic, Scenario([Hardware()], front=FrontTime(us, 0.002 * us)), 1) for us in (0, 5000)
    )
    assert slow.first_token_p50_s - plain.first_token_p50_s == pytest.approx(0.015)
    assert slow.token_p50_s == pytest.approx(plain.token_p50_s)


@pytest.mark.parametrize(("block_tokens", "cached"), [(1, 200), (16, 192), (128, 128), (256, 0)])
def test_only_whole_blocks_of_a_shared_prefix_are_reused(block_tokens, cached):
    traffic = Traffic([Arrival(n, 300, 1, [(7, 100), (8, 100), (n, 100)]) for n in (0, 1)])
    result = replay(traffic.in_whole_blocks(block_tokens), Scenario([Hardware()]), 1)
    assert result.cached_share == cached / 600


@pytest.fixture
def parsed(tmp_path):
    def parsed(content, *flags, encoding="utf-8"):
        (path := tmp_path / "report.json").write_text(json.dumps(content), encoding=encoding)
        return parse(["simulate", "trace", *flags, "--profile", str(path)])

    return parsed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_sets_the_defaults_and_a_flag_overrides_it(parsed, encoding):
    profile = {"version": 1, "base_us": 900, "kv_tokens": 5000, "async_scheduling": True}
    for content in profile, {"passed": False, "profile": profile}:
        args = parsed(content, "--kv-tokens", "7", encoding=encoding)
        assert (args.base_us, args.kv_tokens, args.async_scheduling, args.decode_us) == (900, 7, True, 30)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ({"profile": None}, "has no profile"),
        ({"version": 2}, "version 2"),
        ({"base": 1}, "no 'base'"),
        ({"base_us": -1}, "base_us cannot be -1"),
        ({"kv_tokens": "many"}, "kv_tokens cannot be 'many'"),
        ({"async_scheduling": "no"}, "true or false"),
    ],
)
def test_a_wrong_profile_is_refused_with_its_cause(parsed, content, complaint):
    with pytest.raises(UsageError, match=complaint):
        parsed(content)
