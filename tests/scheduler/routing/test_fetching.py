"""The scheduler chooses among host memory, a peer and computing, and hands requests over."""

import random
from statistics import median

import pytest

from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.replica._engines.sim.host import Sharing
from dpmesh.scheduler._latency.transfer import TransferSpeed
from dpmesh.v1 import fleet_pb2 as pb
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER, Move
from tests.scheduler.fleet import Fleet
from tests.scheduler.prefix.test_holdings import held
from tests.scheduler.scene import Scene, homes


def lease_on(fleet, name, prefix=1):
    key = fleet.ask_on(name, tokens=4096, prefix=prefix)
    fleet.release(key)
    return fleet.answers[key].lease


def test_a_prefix_in_host_memory_keeps_its_affinity():
    fleet = Fleet()
    for name in "abc":
        fleet.join(name, afresh=True)
    held(fleet, "b", 1, gpu=0, host=2048)
    lease = fleet.answers[fleet.ask(tokens=4096, prefix=1)].lease
    assert (lease.replica_id, lease.cached_tokens, lease.HasField("fetch")) == ("b", 2048, False)


def test_a_replica_pulls_from_the_peer_with_the_most_in_host_memory():
    fleet = Fleet()
    for name in "abc":
        fleet.join(name, afresh=True, kv_format=1, about={"kv_ticket": name.encode()})
    held(fleet, "a", 1, gpu=0, host=1536)
    held(fleet, "b", 1, gpu=2048, host=1024)
    fetch = (lease := lease_on(fleet, "c")).fetch
    assert (fetch.peer_id, fetch.peer_address, fetch.peer_ticket) == ("a", "a:5710", b"a")
    assert fetch.peer_tokens == lease.cached_tokens == 1536
    assert not lease_on(fleet, "b").HasField("fetch")


@pytest.mark.parametrize(
    "other",
    [{"kv_format": 2}, {"kv_format": 0}, {"about": {"weights": 5}}, {"about": {"weight_version": 1}}],
    ids=str,
)
def test_kv_is_not_pulled_across_formats_or_weights(other):
    fleet = Fleet()
    fleet.join("a", afresh=True, kv_format=1)
    fleet.join("b", afresh=True, **{"kv_format": 1} | other)
    held(fleet, "a", 1, gpu=2048, host=2048)
    assert not lease_on(fleet, "b").HasField("fetch")


def test_a_draining_peer_still_gives_and_an_unhealthy_one_does_not():
    fleet = Fleet()
    for name in "ab":
        fleet.join(name, afresh=True, kv_format=1)
    held(fleet, "a", 1, gpu=2048, host=2048)
    for state, peer in ((pb.REPLICA_STATE_DRAINING, "a"), (pb.REPLICA_STATE_UNHEALTHY, "")):
        fleet.beat("a", state=state)
        assert lease_on(fleet, "b").fetch.peer_id == peer


@pytest.mark.parametrize("way", ["host", "peer"])
def test_a_slow_way_is_turned_off_and_comes_back_once_it_is_quick(way):
    fleet = Fleet()
    for name in "ab":
        fleet.join(name, afresh=True, kv_format=1)
    held(fleet, "b" if way == "host" else "a", 1, gpu=0, host=2048)

    def fetches(fetch_s):
        key = fleet.ask_on("b", tokens=4096, prefix=1)
        tokens, fetch = fleet.answers[key].lease.cached_tokens, fleet.answers[key].lease.fetch
        assert fetch.skip_host == (way == "host" and not tokens)
        fetched = (tokens, 0) if way == "host" else (0, tokens)
        fleet.beat("b", ack=[key], first=[(key, 4096, tokens, *fetched, fetch_s * bool(tokens))], ended=[key])
        return bool(tokens)

    assert 2 <= sum(fetches(2.0) for _ in range(100)) <= 5
    assert [fetches(0.005) for _ in range(500)][-20:] == [True] * 20


def test_a_peer_that_gives_nothing_rests_ever_longer_and_the_others_still_give():
    fleet = Fleet()
    for prefix, name in enumerate("abc"):
        fleet.join(name, afresh=True, kv_format=1)
        held(fleet, name, prefix, gpu=0, host=2048)
    tried = []
    for second in range(100):
        key = fleet.ask_on("c", tokens=4096, prefix=0)
        pulls = bool(fleet.answers[key].lease.fetch.peer_id)
        fleet.beat("c", ack=[key], first=[(key, 4096, 0, 0, 0, 1.0 * pulls)], ended=[key])
        tried += [second] * pulls
        assert lease_on(fleet, "c", prefix=1).fetch.peer_id == "b"
        fleet.now += 1
    assert tried == [0, 10, 30, 70]


def test_a_peer_is_not_blamed_when_another_request_had_pulled_the_prefix():
    fleet = Fleet()
    for name in "ab":
        fleet.join(name, afresh=True, kv_format=1)
    held(fleet, "a", 1, gpu=0, host=2048)
    key = fleet.ask_on("b", tokens=4096, prefix=1)
    fleet.beat("b", ack=[key], first=[(key, 4096, 2048, 2048, 0, 0.1)], ended=[key])
    assert lease_on(fleet, "b").fetch.peer_id == "a"


def test_a_trial_is_priced_so_that_it_can_win():
    speed = TransferSpeed()
    speed.observe(100, 10.0)
    for _ in range(8):
        assert speed.transfer_s(1000, computing_s=0.02) == 100
        speed.note_choice(taken=False)
    assert speed.transfer_s(1000, computing_s=0.02) < 0.02


@pytest.mark.parametrize(
    ("decoder", "asked", "is_split"),
    [
        ({}, {}, True),
        ({}, {"sequences": 4, "prefix": 1}, True),
        ({}, {"sequences": 4}, False),
        ({}, {"can_move": False}, False),
        ({"context": 4096}, {}, False),
    ],
    ids=["plain", "samples of one prompt", "several prompts", "a stub", "a decoder with a short context"],
)
def test_what_cannot_be_handed_over_uses_every_replica(decoder, asked, is_split):
    fleet = Fleet()
    fleet.join("p", about={"role": pb.ROLE_PREFILL})
    fleet.join("d", about={"role": pb.ROLE_DECODE}, **decoder)
    leases = [fleet.answers[fleet.ask(tokens=1024, **{"can_move": True} | asked)].lease for _ in range(4)]
    wanted = {("p", True)} if is_split else {("p", False), ("d", False)}
    assert {(lease.replica_id, lease.hand_over) for lease in leases} == wanted


def test_a_decoder_works_beside_replicas_with_no_role():
    fleet = Fleet()
    fleet.join("plain")
    fleet.join("d", about={"role": pb.ROLE_DECODE})
    leases = [fleet.answers[fleet.ask(tokens=1024, can_move=True)].lease for _ in range(4)]
    assert {(lease.replica_id, lease.hand_over) for lease in leases} == {("plain", False), ("d", False)}


def test_a_hand_over_passes_over_a_decoder_that_has_failed_the_request():
    fleet = Fleet()
    fleet.join("p", about={"role": pb.ROLE_PREFILL})
    idle = fleet.join("idle", about={"role": pb.ROLE_DECODE})
    fleet.join("busy", about={"role": pb.ROLE_DECODE}, running=100)
    move = {"move": Move(reason=MOVE_REASON_HAND_OVER, replica_id="p"), "output_tokens": 1}
    assert fleet.where(fleet.ask(**move, avoid=[idle.incarnation])) == "busy"
    assert fleet.where(fleet.ask(**move)) == "idle"


def test_a_late_first_token_is_a_miss_though_the_hand_over_outruns_its_heartbeat():
    fleet = Fleet()
    fleet.join("p", about={"role": pb.ROLE_PREFILL})
    fleet.join("d", about={"role": pb.ROLE_DECODE})
    fleet.core.datastore.served("m").pool.state_slo({"ttft_s": 1, "prefill_factor": 0})
    fleet.beat("p", ack=[key := fleet.ask(can_move=True)], running=1)
    fleet.now += 5
    moved = fleet.ask(move=Move(reason=MOVE_REASON_HAND_OVER, replica_id="p", lease_id=key), output_tokens=1)
    fleet.beat("d", ack=[moved], first=[(moved, 100, 0)], ended=[moved])
    assert fleet.core.outcomes.verdicts == {("m", "missed_ttft"): 1}


def test_decoders_do_not_hide_an_overload_of_prefill():
    def median_ttft_s(decoders):
        scene = Scene(*[Hardware(sharing=Sharing(gib=8))] * (1 + decoders), prefillers=1, slo=Slo())
        jobs = []
        for _ in range(300):
            jobs.append(scene.send(4000, 5))
            scene.run(0.04)
        scene.run()
        return median(job.first_token_at - job.arrived_at for job in jobs if not job.refused)

    assert median_ttft_s(7) < 1.5 * median_ttft_s(1)


@pytest.mark.parametrize("replicas", [4, 40])
def test_roles_split_every_request_and_its_kv_goes_along(replicas):
    scene = Scene(*[Hardware(sharing=Sharing(gib=8))] * replicas, prefillers=replicas // 2)
    rng, jobs = random.Random(0), []
    for _ in range(80):
        jobs.append(scene.send(rng.randint(1000, 4000), 100))
        scene.run(0.05)
    scene.run()
    loads = [engine.batcher.load() for engine in scene.engines]
    assert all(job.moves == 1 and not job.refused for job in jobs)
    assert min(map(int, homes(jobs))) >= replicas // 2
    assert len(homes(jobs)) > 1
    assert sum(load.prefilled_tokens for load in loads[replicas // 2 :]) == len(jobs)


@pytest.mark.parametrize("role", [pb.ROLE_PREFILL, pb.ROLE_DECODE])
def test_a_fleet_with_one_role_serves_without_handing_over(role):
    fleet = Fleet()
    fleet.join("a", about={"role": role})
    assert not fleet.answers[key := fleet.ask(can_move=True)].lease.hand_over
    assert fleet.where(key) == "a"
