"""The count of replicas follows the SLO: its TPOT, its misses and the requests that it refuses."""

import random
from dataclasses import replace

import pytest

from bench.autoscale import ElasticMesh, Kind, autoscaled
from dpmesh._simulator.fleet import Clock, SimRequest
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.scheduler._scaling.autoscale import Autoscaler
from dpmesh.scheduler._scaling.headroom import LEAST_LOAD
from dpmesh.scheduler._scaling.reading import LoadReading
from dpmesh.v1.spec_pb2 import Scaling

BOUNDS = Scaling(min_replicas=1, max_replicas=1000, scale_down_after_s=300)


def follow(read, seconds, *, first=4, start_s=1):
    """`read` is given the second and the ready replicas. Returns both counts in each second."""
    scaler, ready_at, counts = Autoscaler(), [start_s] * first, []
    for now in range(seconds):
        ready = sum(at <= now for at in ready_at)
        reading = read(now, ready) if ready else LoadReading()
        reading = replace(reading, ready=ready, active=True, loading=ready < len(ready_at))
        count = scaler.decide(len(ready_at), reading, BOUNDS, now)
        ready_at = (ready_at + [now + start_s] * count)[:count]
        counts.append((count, ready))
    return counts


def test_misses_add_replicas_until_the_slo_is_met_though_nothing_waits():
    def read(_, ready):
        return LoadReading(busy=3, served=10, missed=3 * (3 / ready > 0.55))

    counts = [ready for _, ready in follow(read, 6000)]
    assert counts.count(6) > 0.85 * len(counts)  # now and then it tries one fewer


def test_misses_that_the_share_allows_add_none():
    def read(allowed_misses):
        return lambda *_: LoadReading(busy=3, served=100, missed=5, allowed_misses=allowed_misses)

    assert follow(read(0.1), 900)[-1] == (4, 4)
    assert follow(read(0.01), 900)[-1] > (4, 4)


def test_misses_that_no_replica_cures_add_only_so_many():
    counts = follow(lambda *_: LoadReading(busy=3, served=10, missed=10), 3000)
    assert 4 < max(counts)[0] <= 3 / LEAST_LOAD + 1


def test_refusals_add_replicas_within_seconds_though_the_queue_is_short():
    def read(now, ready):
        offered = 3 if now < 600 else 7
        refused = 10 * max(0, offered - ready)
        return LoadReading(busy=min(offered, ready), served=10 * offered - refused, refused=refused)

    counts = follow(read, 1500, start_s=90)
    assert (counts[599][0], counts[630][0] > 5, counts[-1][0]) == (4, True, 8)


def test_a_rising_load_has_its_replicas_before_it_needs_them():
    def load(now):
        return 2 + max(0, now - 300) / 200

    counts = follow(lambda now, _: LoadReading(busy=load(now)), 2000, start_s=90)
    assert all(load(now) <= ready <= load(now) + 3 for now, (_, ready) in list(enumerate(counts))[90:])


@pytest.mark.slow
def test_a_tighter_tpot_takes_more_replicas_unless_none_could_meet_it():
    kind = Kind((1000, 0.3, 4000), (100, 0.3, 400), Hardware(speed=0.1))

    def wanted(tpot_s):
        clock, rng, slo = Clock(), random.Random(0), Slo(ttft_s=10, tpot_s=tpot_s)
        mesh = ElasticMesh(clock, kind.hardware, slo, 1)
        count = autoscaled(mesh, slo)
        for number in range(1, 240):
            clock.run_until(number / 2)
            mesh.arrive(SimRequest.of(kind.draw(rng, clock.now), number))
            mesh.keep(replicas := count(mesh))
        return replicas

    assert wanted(0.09) > wanted(0.5) == wanted(0.05) == 1
