"""Tells the scheduler what heartbeats cannot: restarts, and replicas that have no live process."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress

import grpc

from dpmesh import _transport
from dpmesh._requests import new_id
from dpmesh._tasks import wait_up_to
from dpmesh.replica._supervisor.slot import Slot, State
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.scheduler_pb2 import SupervisorReport
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

_INTERVAL_S = 1.0
_STATES = {
    State.STARTING: fleet.REPLICA_STATE_STARTING,
    State.UP: fleet.REPLICA_STATE_STARTING,  # it shows only while the replica's own heartbeats are missing
    State.RESTARTING: fleet.REPLICA_STATE_RESTARTING,
    State.FAILED: fleet.REPLICA_STATE_FAILED,
}


class Reporter:
    def __init__(self, scheduler: str, model: str, engine: str) -> None:
        self._scheduler = scheduler
        self._id = new_id()
        self._info = fleet.ReplicaInfo(host=socket.gethostname(), models=[model], engine=engine)
        self.changed = asyncio.Event()

    async def run(self, slots: Sequence[Slot]) -> None:
        async with _transport.channel(self._scheduler) as channel:
            stub = SchedulerStub(channel)
            try:
                while True:
                    self.changed.clear()
                    await self._send(stub, slots)
                    await wait_up_to(self.changed, _INTERVAL_S)
            finally:
                # Failures stay, for whoever waits on them. The rest must stop holding requests in the queue.
                await self._send(stub, [slot for slot in slots if slot.state is State.FAILED])

    async def _send(self, stub: SchedulerStub, slots: Sequence[Slot]) -> None:
        report = SupervisorReport(supervisor_id=self._id)
        for slot in slots:
            status = report.replicas.add(info=self._info, state=_STATES[slot.state], restarts=slot.restarts)
            status.info.id = slot.name
            status.last_error = f"{slot.cause}\n{slot.last_lines}".strip()
        with suppress(grpc.aio.AioRpcError):
            await stub.ReportSupervisor(report, timeout=_INTERVAL_S)  # type: ignore[misc]
