"""The simulator models host memory, pulls and fixed splits, for dpmesh and for the peers' rules."""

import pytest

from dpmesh._simulator.replay import Scenario, play, replay
from dpmesh._simulator.traffic import Arrival, Traffic, pieces
from dpmesh.replica._engines.holdings import Holdings
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.replica._engines.sim.host import PULL_LIMIT_S, HostMemory, Sharing

# Nine prompts come three times each, and no GPU holds more than two.
ROUNDS = Traffic([Arrival(at, 4096, 30, pieces([at % 9] * 8, 4096, 512)) for at in range(27)])


def fleet(gib, **speeds):
    return [Hardware(kv_tokens=9000, sharing=Sharing(gib, **speeds))] * 2


@pytest.mark.parametrize("policy", ["least-loaded", "lmetric"])
def test_host_memory_keeps_what_the_gpus_cannot(policy):
    alone, shared = (replay(ROUNDS, Scenario(fleet(gib), policy), 2) for gib in (0, 8))
    assert alone.cached_share < 0.3
    assert shared.cached_share == pytest.approx(2 / 3, abs=0.01)
    assert shared.host_share > 0.5


def test_a_peers_rule_that_ignores_caches_still_pulls():
    assert replay(ROUNDS, Scenario(fleet(8), "in-turn"), 2).peer_share == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(("policy", "waits_first"), [("least-loaded", False), ("lmetric", True)])
def test_a_hand_over_delays_dpmeshs_second_token_and_a_peers_first(policy, waits_first):
    request, *_ = play(ROUNDS, Scenario(fleet(8, peer_gb_s=1), policy, prefillers=1), 0.5)
    assert request.moves == 1
    assert (request.first_token_at > 0.5, request.stalls.longest_s > 0.5) == (waits_first, not waits_first)


def test_pulls_from_one_peer_take_turns_and_one_that_is_too_slow_brings_nothing():
    peer, *pullers = (HostMemory(Sharing(1, token_kib=1e6 / 1024, peer_gb_s=1), Holdings()) for _ in range(4))
    fetched = [each.transfer(0, 4000, 0, peer) for each in pullers]
    assert fetched == [(0, 4000, 4), (0, 4000, 8), (0, 0, PULL_LIMIT_S)]
