"""An operator's order to a scheduler that has just started waits for the part that it concerns."""

import asyncio

import pytest

from dpmesh import MeshError
from dpmesh._net.transport import channel
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import SupervisorMessage
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from tests.support.heartbeats import crashed

ORDERS = {
    "drain": lambda client: client.drain("r0"),
    "restart": lambda client: client.restart("r0"),
    "logs": lambda client: client.read_log("r0"),
    "add": lambda client: client.add_adapter("sql", "org/sql", model="m"),
    "remove": lambda client: client.remove_adapter("sql"),
}


@pytest.fixture
async def client(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SETTLING_S", 900)
    return (await mesh.start(replicas=0)).client


async def held(order):
    task = asyncio.create_task(order)
    await asyncio.wait([task], timeout=0.3)
    assert not task.done(), task.exception()
    return task


async def test_a_drain_waits_for_its_replica(mesh, client):
    draining = await held(ORDERS["drain"](client))
    await mesh.add_replica(ready=False)
    assert (await draining).state in (fleet.REPLICA_STATE_DRAINING, fleet.REPLICA_STATE_DRAINED)


async def test_a_new_adapter_waits_for_a_replica_to_try_it_on(mesh, client):
    await mesh.add_replica("--enable-lora")
    await mesh.scheduler_part.aclose()
    await mesh.start_scheduler()
    async with mesh.calling(None) as caller:
        assert (await ORDERS["add"](caller.client)).adapter.name == "sql"


async def test_a_removal_waits_to_hear_of_its_adapter(mesh, client):
    await mesh.add_replica("--enable-lora")
    await ORDERS["add"](client)
    await mesh.scheduler_part.aclose()
    await mesh.start_scheduler()
    async with mesh.calling(None) as caller:
        assert (await ORDERS["remove"](caller.client)).adapter.name == "sql"
        assert await caller.client.adapters() == []


@pytest.mark.parametrize(("order", "field"), [("restart", "restart"), ("logs", "read_log")])
async def test_an_order_to_a_supervisor_waits_for_it(mesh, client, order, field):
    ordering = await held(ORDERS[order](client))
    async with channel(str(mesh.scheduler), mesh.credentials) as connection:
        supervisor = OperationsStub(connection).Supervise()
        await supervisor.write(
            SupervisorMessage(report={"supervisor_id": 1, "replicas": [crashed("r0", "")]})
        )
        heard = await supervisor.read()
        await supervisor.write(SupervisorMessage(answer={"id": heard.id}))
        await ordering
    assert getattr(heard, field).replica_id == "r0"


@pytest.mark.parametrize("order", ORDERS)
async def test_what_is_still_missing_once_it_has_settled_is_refused(mesh, monkeypatch, order):
    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SETTLING_S", 0.2)
    caller = await mesh.start(replicas=0)
    with pytest.raises(MeshError, match=r"no replica|no adapter"):
        await ORDERS[order](caller.client)
