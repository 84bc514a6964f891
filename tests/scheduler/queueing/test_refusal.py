"""A request for a model with no ready replica waits if one is coming, and otherwise is told why not."""

import pytest

from dpmesh.v1 import fleet_pb2 as pb
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND, NO_REPLICA
from dpmesh.v1.operations_pb2 import SupervisorReport
from tests.scheduler.fleet import Fleet


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.join("other", models=["other"])
    return fleet


def supervise(fleet, state):
    replica = pb.ReplicaStatus(info=pb.ReplicaInfo(id="a", models=["m"]), state=state)
    fleet.note(fleet.core.supervisor_report(SupervisorReport(replicas=[replica]), fleet.now))


def why_no_replica(fleet, model="m"):
    error = fleet.refusal(fleet.ask(model))
    assert error.reason == NO_REPLICA
    return error.message


def test_a_request_waits_for_a_replica_that_is_starting(fleet):
    supervise(fleet, pb.REPLICA_STATE_STARTING)
    assert fleet.where(fleet.ask()) is None


def test_a_request_waits_for_a_model_that_will_be_started_for_it(fleet):
    fleet.core.datastore.awaited.add("m")
    assert fleet.where(fleet.ask()) is None


def test_a_request_waits_for_a_draining_replica_only_if_that_will_restart(fleet):
    fleet.join("a", state=pb.REPLICA_STATE_DRAINING)
    supervise(fleet, pb.REPLICA_STATE_STARTING)  # which is out of date
    assert "no ready replica" in why_no_replica(fleet)
    supervise(fleet, pb.REPLICA_STATE_RESTARTING)
    assert fleet.where(fleet.ask()) is None


def test_a_request_waits_for_a_new_adapter_unless_no_replica_can_load_it(fleet):
    fleet.core.datastore.bases["x"] = "other"
    assert fleet.where(fleet.ask("x")) is None
    fleet.core.datastore.unloadable.add("x")
    assert "no replica can load" in why_no_replica(fleet, "x")


@pytest.mark.parametrize(("max_replicas", "cause"), [(0, "scaled to zero"), (1, "no ready replica")])
def test_a_model_that_is_wanted_but_has_never_run_is_not_called_unknown(fleet, max_replicas, cause):
    fleet.core.datastore.desired["m"] = pb.ModelStatus(model="m", max_replicas=max_replicas)
    assert cause in why_no_replica(fleet)


def test_a_mistyped_name_is_unknown_even_after_the_last_replica_has_left(fleet):
    fleet.leave("other")
    assert fleet.refusal(fleet.ask("otter")).reason == MODEL_NOT_FOUND
