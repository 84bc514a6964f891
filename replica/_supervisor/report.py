"""The supervisor's stream to the scheduler: it reports what heartbeats cannot, and takes orders."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import grpc

from dpmesh import _transport
from dpmesh._credentials import Credentials
from dpmesh._directory import RECONNECT_PAUSE_S
from dpmesh._outbox import Outbox
from dpmesh._requests import new_id
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.replica._supervisor.slot import CRASH_LOOP_EXITS, Slot, State
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.operations_pb2_grpc import OperationsStub

_INTERVAL_S = 1.0
_STATES = {
    State.STARTING: fleet.REPLICA_STATE_STARTING,
    State.UP: fleet.REPLICA_STATE_STARTING,  # it shows only while the replica's own heartbeats are missing
    State.RESTARTING: fleet.REPLICA_STATE_RESTARTING,
    State.CRASH_LOOP: fleet.REPLICA_STATE_CRASH_LOOP,
    State.FAILED: fleet.REPLICA_STATE_FAILED,
}
_Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.SupervisorMessage, pb.SupervisorOrder]"


class Reporter:
    def __init__(self, scheduler: str, credentials: Credentials, engine: str) -> None:
        self._scheduler = scheduler
        self._credentials = credentials
        self._id = new_id()
        self._engine = engine
        self._slots: dict[str, tuple[Slot, str]] = {}
        self.changed = asyncio.Event()

    def add(self, slot: Slot, model: str) -> None:
        self._slots[slot.name] = slot, model
        self.changed.set()

    async def run(self) -> None:
        async with _transport.channel(self._scheduler, self._credentials) as channel:
            stub = OperationsStub(channel)
            try:
                while True:
                    call, outbox = stub.Supervise(), Outbox(pb.SupervisorMessage)
                    try:
                        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                            await first_of(
                                _send(call, outbox), self._report(outbox), self._obey(call, outbox)
                            )
                    finally:
                        call.cancel()
                    await asyncio.sleep(RECONNECT_PAUSE_S)
            finally:
                # Failures stay, for whoever waits on them. The rest must stop holding requests in the queue.
                last = pb.SupervisorMessage(report=self._snapshot([State.FAILED]))
                with suppress(grpc.aio.AioRpcError):
                    async for _ in stub.Supervise(iter([last]), timeout=_INTERVAL_S):
                        pass

    async def _report(self, outbox: Outbox[pb.SupervisorMessage]) -> None:
        while True:
            self.changed.clear()
            outbox.alone().report.CopyFrom(self._snapshot(list(State)))
            await wait_up_to(self.changed, _INTERVAL_S)

    async def _obey(self, call: _Call, outbox: Outbox[pb.SupervisorMessage]) -> None:
        async for order in call:
            answer = outbox.alone().answer
            answer.id = order.id
            if known := self._slots.get(order.restart.replica_id):
                known[0].restart()
            elif known := self._slots.get(order.read_log.replica_id):
                offset = order.read_log.offset if order.read_log.HasField("offset") else None
                answer.log.text, answer.log.next_offset = known[0].log.read(offset)

    def _snapshot(self, states: Sequence[State]) -> pb.SupervisorReport:
        report = pb.SupervisorReport(supervisor_id=self._id)
        for slot, model in self._slots.values():
            if slot.state in states:
                looping = slot.state is State.STARTING and slot.exits_in_a_row >= CRASH_LOOP_EXITS
                report.replicas.add(
                    info=fleet.ReplicaInfo(
                        id=slot.name, host=socket.gethostname(), models=[model], engine=self._engine
                    ),
                    state=_STATES[State.CRASH_LOOP if looping else slot.state],
                    restarts=slot.restarts,
                    last_error=f"{slot.cause}\n{slot.last_lines}".strip(),
                )
        return report


async def _send(call: _Call, outbox: Outbox[pb.SupervisorMessage]) -> None:
    async for message in outbox:
        await call.write(message)
