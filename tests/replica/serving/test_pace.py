"""Which events on a replica call for a heartbeat."""

from types import SimpleNamespace

import pytest

from dpmesh._errors import MeshError
from dpmesh.replica._serving import admission
from dpmesh.v1.fleet_pb2 import Load, ReplicaInfo
from dpmesh.v1.lease_pb2 import Demand, Lease
from tests.support.scripted import ScriptedEngine

DEMAND = Demand(prompt_tokens=100)


class Replica:
    def __init__(self):
        self.now, self.load = 1000.0, Load()
        self.admission, engine = admission.Admission(ReplicaInfo(id="a")), ScriptedEngine(None)
        engine.load = lambda: self.load
        self.admission.loaded(engine)

    def beat(self):
        """The heartbeat, if one is due."""
        if self.admission.changed.is_set():
            self.admission.changed.clear()
            return self.admission.heartbeat()
        return None

    def step(self, **load):
        self.now += 1 / 128
        self.load = Load(steps=self.load.steps + 1, **load)
        self.admission.stepped()
        return self.beat()


@pytest.fixture
def replica(monkeypatch):
    replica = Replica()
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: replica.now))
    replica.beat()
    return replica


def test_each_step_of_a_prefill_is_reported_and_decoding_only_now_and_then(replica):
    admission = replica.admission
    entry = admission.admit(Lease(id=7), DEMAND)
    admission.submitted(entry)
    assert not replica.beat()
    assert replica.step(running=1, queued_tokens=60).acknowledged == [7]
    assert replica.step(running=1, queued_tokens=20).load.queued_tokens == 20
    admission.first_token(entry, 100, 0)
    assert replica.step(running=1).first_tokens[0].lease_id == 7
    assert [step for step in range(1, 40) if replica.step(running=1)] == [13, 26, 39]
    admission.close(entry, served=True)
    assert replica.beat().ended == [7]


def test_what_the_scheduler_cannot_know_is_reported_at_once(replica):
    replica.admission.admit(Lease(), DEMAND)
    assert replica.beat().load.queued_tokens == 100
    with pytest.raises(MeshError, match="has restarted"):
        replica.admission.admit(Lease(id=7, incarnation=5), DEMAND)
    assert replica.beat().ended == [7]


def test_the_blocks_that_an_abort_frees_are_reported_when_the_engine_shows_them(replica):
    entry = replica.admission.admit(Lease(id=7), DEMAND)
    replica.admission.submitted(entry)
    replica.step(running=2)
    replica.admission.close(entry, served=False)
    assert replica.beat().ended == [7]
    replica.step(running=1)
    assert replica.step(running=1, free_blocks=9).load.free_blocks == 9
