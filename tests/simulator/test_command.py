"""`dpctl simulate` answers its three questions."""

import json
import random
import subprocess
import sys

import pytest

from dpmesh._simulator import search
from dpmesh._simulator.peers import RULES, View
from dpmesh._simulator.replay import Scenario, replay
from dpmesh._simulator.trace import read_trace
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Questions about 30 documents, two a second."""
    rng, path = random.Random(1), tmp_path_factory.mktemp("traces") / "documents.jsonl"
    rows = [
        {
            "timestamp": 500 * index,
            "input_length": 512 * 16,
            "output_length": rng.randint(5, 15),
            "hash_ids": [*[rng.randrange(30)] * 12, *[index] * 4],
        }
        for index in range(150)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def dpctl(*args):
    command = [sys.executable, "-m", "dpmesh._cli", "simulate", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def answer(*args):
    done = dpctl(*args, "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.slow
def test_the_default_policy_carries_more_than_round_robin_and_its_capacity_is_the_edge(trace):
    ours, theirs = (
        answer(trace, "--replicas", 2, "--policy", name) for name in ("least-loaded", "round-robin")
    )
    assert ours["capacity_rps"] > theirs["capacity_rps"]
    assert (ours["engine"], ours["finished"], ours["within_target"] >= 0.9) == ("sim", 150, True)
    assert answer(trace, "--replicas", 2, "--rate", 1.5 * ours["capacity_rps"])["within_target"] < 0.9


@pytest.mark.slow
def test_sizing_names_the_fewest_replicas_and_draws_the_plot(trace, tmp_path):
    found = answer(trace, "--size-for", 30, "--policy", "lmetric", "--plot", tmp_path / "plot.svg")
    fewer = Scenario([Hardware()] * (found["replicas"] - 1), "lmetric")
    assert found["passed"]
    assert not replay(read_trace(trace, 10**6), fewer, 30).passed
    assert "requests a second" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_the_table_names_its_engine_and_bad_input_gets_one_line(trace, tmp_path):
    done = dpctl(trace, "--rate", "recorded")
    assert "The trace has 150 requests over 74.5 s, or 2.013 a second." in done.stdout
    assert "WITHIN-TARGET" in done.stdout
    assert "modelled (sim)" in done.stdout
    (bad := tmp_path / "bad.jsonl").write_text(trace.read_text() + "\n{")
    for args, complaint in (
        ([bad], "line 151"),
        ([trace, "--policy", "best"], "lmetric"),
        ([trace, "--peer-gb-s", 1], "need --kv-share"),
        ([trace, "--kv-share", 1, "--no-prefix-caching"], "needs prefix caching"),
    ):
        done = dpctl(*args)
        assert (done.returncode, done.stderr.count("\n"), complaint in done.stderr) == (2, 1, True)


def test_slower_engines_with_a_target_to_match_give_the_same_result(trace):
    traffic = read_trace(trace, 10**6)
    usual = replay(traffic, Scenario([Hardware()] * 2), 20)
    slow = replay(traffic, Scenario([Hardware(speed=0.05)] * 2, slo=Slo(ttft_s=20, tpot_s=1)), 1)
    assert slow.within_target == pytest.approx(usual.within_target, abs=0.06)


def test_a_loop_shares_no_prefix_between_laps_and_fails_when_the_queue_grows(trace):
    traffic, anything = read_trace(trace, 10**6), Slo(ttft_s=1e6, tpot_s=1e6)
    once = replay(traffic, Scenario([Hardware()], "in-turn", anything), 30)
    looped = replay(traffic, Scenario([Hardware()], "in-turn", anything, loop_s=20), 30)
    assert (looped.requests, looped.cached_share) == (600, pytest.approx(once.cached_share, abs=0.01))
    assert (once.passed, looped.within_target, looped.passed) == (True, 1, False)


def test_each_peer_follows_its_published_rule():
    cached = View(
        requests=10, waiting=2, kv_use=0.75, held_tokens=9000, queued_tokens=1000, new_tokens=200, match=0.8
    )
    cold = View(
        requests=4, waiting=0, kv_use=0.5, held_tokens=5000, queued_tokens=0, new_tokens=1000, match=0
    )
    assert {name: rule([cached, cold]) for name, rule in RULES.items()} == {
        "in-turn": [0, 0],
        "vllm-dp": [13, 4],
        "smg-least-load": pytest.approx([0.95, 0.15]),
        "cache-aware": [10, float("inf")],
        "llm-d": pytest.approx([-2.9, -3]),
        "dynamo": [10_200, 6000],
        "lmetric": [13_200, 5000],
    }
    assert RULES["cache-aware"]([cached._replace(requests=100), cold]) == [100, 4]


def test_round_robin_is_the_schedulers_own_and_so_skips_a_full_replica(trace):
    traffic, fleet = read_trace(trace, 10**6), [Hardware(max_num_seqs=1, speed=0.1), Hardware()]
    own, blind = (replay(traffic, Scenario(fleet, policy), 2) for policy in ("round-robin", "in-turn"))
    assert own.first_token_p99_s < blind.first_token_p99_s / 5


def test_the_simulated_scheduler_is_told_the_slo(trace):
    traffic = read_trace(trace, 10**6)
    tight, loose = (replay(traffic, Scenario([Hardware()], slo=Slo(ttft_s=each)), 50) for each in (1, 100))
    assert tight.finished < loose.finished == 150


@pytest.mark.slow
def test_bounded_capacity_is_lower_for_a_rule_that_leaves_a_long_tail(trace):
    traffic = read_trace(trace, 10**6)
    scenario = Scenario([Hardware()], "in-turn", Slo(ttft_s=0.2, prefill_factor=0, tpot_s=10, share=0.05))
    plain = search.capacity(traffic, scenario)
    bounded = search.bounded_capacity(traffic, scenario, plain)
    assert plain.within_bound < 0.99 <= bounded.within_bound
    assert bounded.rate_rps < plain.rate_rps


@pytest.mark.slow
def test_the_slos_flags_have_two_spellings_and_may_be_zero(trace):
    ours = answer(trace, "--replicas", 1, "--ttft", 2, "--tpot", 0.03, "--slo-share", 0.95)
    assert ours == answer(trace, "--replicas", 1, "--first-token-s", 2, "--token-s", 0.03, "--share", 0.95)
    assert 0 < ours["bounded_capacity_rps"] <= ours["capacity_rps"]
    zero = answer(trace, "--rate", 50, "--ttft", 0, "--tpot", 0, "--prefill-factor", 0, "--slo-share", 1)
    assert zero["within_target"] == 0
