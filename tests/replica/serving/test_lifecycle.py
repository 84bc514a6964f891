"""A replica's state follows the lifecycle table, and the files that users deploy agree with that table."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import _lifecycle as table
from dpmesh._errors import MeshError
from dpmesh.client._overview import state_name
from dpmesh.replica._serving.admission import Admission
from dpmesh.v1.fleet_pb2 import Rank, ReplicaInfo, ReplicaState
from dpmesh.v1.lease_pb2 import Demand, Lease
from tests.support.scripted import ScriptedEngine

EVENTS = {
    "load": lambda admission, _: admission.loaded(ScriptedEngine(None)),
    "dial": lambda admission, yes: admission.lifecycle.reached(yes),
    "drain": lambda admission, yes: admission.lifecycle.drain(yes),
    "stop": lambda admission, _: admission.lifecycle.drain(True, for_good=True),
    "probe": lambda admission, yes: admission.readmit() if yes else admission.eject(),
    "die": lambda admission, _: admission.died(),
    "group": lambda admission, yes: admission.lifecycle.follow_group(
        admission.lifecycle.drains, stopping=admission.lifecycle.stopping, ready=yes, empty=yes
    ),
}


def test_the_table_has_a_row_for_each_state_of_the_proto():
    assert set(table.NEXT) == set(ReplicaState.values()) - {0}
    assert {name for names in table.NEXT.values() for name in names} <= set(map(state_name, table.NEXT))


@given(is_rank=st.booleans(), events=st.lists(st.tuples(st.sampled_from(sorted(EVENTS)), st.booleans())))
def test_in_any_order_of_events_a_replica_takes_only_listed_steps(is_rank, events):
    admission = Admission(ReplicaInfo(id="a", rank=Rank(size=2) if is_rank else None))
    for event, yes in events:
        if event == "group" and not is_rank:
            continue
        before = admission.heartbeat().state
        EVENTS[event](admission, yes)
        after = admission.heartbeat().state
        assert after == before or state_name(after) in table.NEXT[before]
        if after == table.READY:
            admission.close(admission.admit(Lease(), Demand()), served=True)
        elif after not in (table.LOADING, table.UNREACHABLE):  # it may only be waiting to be dialled
            with pytest.raises(MeshError, match=r"is draining|is not ready"):
                admission.admit(Lease(), Demand())


async def test_an_order_that_a_replica_hears_and_cannot_carry_out_fails_at_once(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.service._DRAIN_CONFIRM_LIMIT_S", 600)
    caller = await mesh.start()
    await caller.client.drain("r0")
    mesh.replicas[0].admission.lifecycle.drain(True, for_good=True)
    with pytest.raises(MeshError, match="did not confirm"):
        await asyncio.wait_for(caller.client.drain("r0", undo=True), 60)
