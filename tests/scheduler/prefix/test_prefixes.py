"""The prefix index follows the engines' caches, and stays within its bounds."""

import random

import pytest

from dpmesh.scheduler._prefix import index
from dpmesh.scheduler._prefix.tree import Node
from tests.scheduler.fleet import Fleet


def expected(fleet, **fields):
    """The cached tokens that a lease for such a request names."""
    request = fleet.ask(**fields)
    fleet.release(request)
    return fleet.answers[request].lease.cached_tokens


@pytest.mark.parametrize("replicas", [3, 200])
def test_a_prompt_returns_to_the_replica_that_has_its_prefix(replicas):
    fleet = Fleet()
    for name in range(replicas):
        fleet.join(str(name))
    firsts = [fleet.ask(tokens=2048, prefix=prefix) for prefix in range(3)]
    for request in firsts:
        fleet.serve(request, 2048)
    for prefix in (2, 0, 1):
        later = fleet.ask(tokens=3000, prefix=prefix)
        assert fleet.where(later) == fleet.where(firsts[prefix])
        assert fleet.answers[later].lease.cached_tokens == 2048


@pytest.mark.parametrize("burden", [{"running": 256}, {"running": 4, "queued_tokens": 100_000}])
def test_affinity_gives_way_under_load(burden):
    fleet = Fleet()
    for name in "ab":
        fleet.join(name)
    fleet.serve(fleet.ask(tokens=4096, prefix=1), 4096)
    fleet.beat("a", **burden)
    request = fleet.ask(tokens=4096, prefix=1)
    fleet.wait(0.2)
    assert fleet.where(request) == "b"


def test_the_index_keeps_only_what_fits_in_the_replicas_free_blocks():
    fleet = Fleet()
    fleet.join("a", blocks=320)
    for prefix in range(3):
        fleet.serve(fleet.ask(tokens=2048, prefix=prefix), 2048)
    assert [expected(fleet, tokens=3000, prefix=prefix) for prefix in range(3)] == [0, 2048, 2048]
    fleet.beat("a", running=1, free_blocks=0)
    assert not fleet.nodes()


def test_the_index_is_bounded_in_bytes_too_and_the_replicas_share_that(monkeypatch):
    monkeypatch.setattr(index, "INDEX_BYTES", 10_000)
    fleet = Fleet()
    for name in "ab":
        fleet.join(name)
    fleet.wait(1)
    for prefix in range(40):
        fleet.serve(fleet.ask(tokens=1024, prefix=prefix), 1024)
    assert len(fleet.nodes()) == 10
    assert [expected(fleet, tokens=1100, prefix=prefix) for prefix in (0, 39)] == [0, 1024]


def test_a_lease_that_is_not_used_leaves_no_prefix():
    fleet = Fleet()
    fleet.join("a")
    assert [expected(fleet, tokens=2048, prefix=1) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("true_tokens", [1024, 4096])
def test_predictions_are_in_the_engines_tokens_once_it_has_reported(true_tokens):
    fleet = Fleet()
    fleet.join("a")
    fleet.serve(fleet.ask(tokens=2048, prefix=1), true_tokens)
    assert expected(fleet, tokens=3000, prefix=1) == true_tokens
    fleet.ask(tokens=1000)
    assert fleet.load("a").queued_tokens == pytest.approx(true_tokens / 2.048, rel=0.06)


def test_a_replica_that_never_hits_is_not_believed_until_it_does():
    fleet = Fleet()
    fleet.join("a")
    for cached in (0, 2048):
        for _ in range(40):
            fleet.serve(fleet.ask(tokens=2100, prefix=1), 2100, cached)
        assert expected(fleet, tokens=2100, prefix=1) == pytest.approx(cached, abs=64)


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_spells_each_prompt_and_keeps_its_sizes_sound_whatever_callers_claim(seed):
    rng, root, pinned = random.Random(seed), Node(measured=True), []
    for _ in range(300):
        if pinned and rng.random() < 0.5:
            pinned.pop(rng.randrange(len(pinned)))[0].unpin()
        else:
            hashes = [1]
            for _ in range(rng.randrange(6)):
                hashes.append(3 * hashes[-1] + (rng.random() < 0.2))
            ends = sorted(rng.choice([0, 1, 50, 1000, 20_000]) for _ in hashes)
            pinned.append((root.pin(hashes, ends), hashes))
            pinned[-1][0].spread(rng.choice([1, 100, 5000]), ends[-1], measured=rng.random() < 0.5)
        for node, hashes in pinned:
            spelled = []
            while node.parent:
                assert node.end >= 0
                assert node.parent.children[node.hashes[0]] is node
                spelled[:0], node = node.hashes, node.parent
            assert spelled == hashes
    for node, _ in pinned:
        node.unpin()
    assert not root.children
