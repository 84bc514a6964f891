"""A replica judges each request for itself, whatever the lease says."""

import pytest

from dpmesh import MeshError
from dpmesh._limits import MAX_SEQUENCES
from dpmesh.replica._serving.admission import BACKLOG_LIMIT_REQUESTS, ISOLATION_STEPS, Admission
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.fleet_pb2 import Load, ReplicaInfo
from dpmesh.v1.lease_pb2 import Demand, Lease
from tests.support.scripted import ScriptedEngine

INCARNATION = 5


@pytest.fixture
def admission():
    admission = Admission(ReplicaInfo(id="r", incarnation=INCARNATION))
    admission.loaded(ScriptedEngine(None))
    admission.lifecycle.reached(True)
    return admission


def admit(admission, *, sequences=1, incarnation=INCARNATION, isolate=False):
    return admission.admit(Lease(id=1, incarnation=incarnation), Demand(sequences=sequences), isolate=isolate)


def refusal(admission, **fields):
    with pytest.raises(MeshError) as failure:
        admit(admission, **fields)
    assert failure.value.reason == reasons.REPLICA_REFUSED, "the client would not try another replica"
    return failure.value.message


def test_a_lease_from_before_a_restart_is_refused_and_the_scheduler_hears_that_it_is_over(admission):
    assert "has restarted" in refusal(admission, incarnation=INCARNATION - 1)
    heartbeat = admission.heartbeat()
    assert (heartbeat.acknowledged, heartbeat.ended, heartbeat.load.waiting) == ([1], [1], 0)


def test_a_draining_or_failing_replica_refuses_and_says_which_it_is(admission):
    admission.eject()
    assert "is not ready" in refusal(admission)
    admission.lifecycle.drain(True)
    assert "is draining" in refusal(admission)


def test_a_replica_that_the_scheduler_cannot_reach_serves_a_caller_who_can(admission):
    admission.lifecycle.reached(False)
    assert admit(admission)


def test_a_suspect_has_the_replica_to_itself_until_some_steps_after_its_first_token(admission):
    suspect = admit(admission, isolate=True)
    assert "may kill it" in refusal(admission)
    admission.first_token(suspect, 1, 0)
    assert "may kill it" in refusal(admission)
    admission.engine.load = lambda: Load(steps=ISOLATION_STEPS)
    assert admit(admission)


def test_a_full_replica_takes_only_tokenizer_calls_until_a_request_ends(admission):
    limit = admission.info.capacity.max_num_seqs + BACKLOG_LIMIT_REQUESTS
    first, *_ = (admit(admission) for _ in range(limit))
    assert "is full" in refusal(admission)
    admission.close(admit(admission, sequences=0), served=True)
    admission.close(first, served=True)
    assert admit(admission)


def test_too_many_sequences_are_the_callers_fault(admission):
    with pytest.raises(MeshError) as failure:
        admit(admission, sequences=MAX_SEQUENCES + 1)
    assert failure.value.reason == reasons.INVALID_REQUEST
