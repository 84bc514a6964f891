"""Pushes the replica's load to the scheduler, and carries out the commands that come back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

import grpc

from dpmesh._lifecycle import READY
from dpmesh._net.connection import SchedulerConnection
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.replica._serving.admission import Admission
from dpmesh.replica._serving.moves import Moves
from dpmesh.replica._serving.pace import IDLE_INTERVAL_S, LAG_S
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.lease_pb2 import MOVE_REASON_DRAIN
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

_log = logging.getLogger(__name__)
_FAREWELL_LIMIT_S = 1.0


class Heartbeat:
    """A replica's stream to the scheduler, which it opens again whenever it breaks."""

    def __init__(
        self,
        admission: Admission,
        moves: Moves,
        scheduler: SchedulerConnection,
        set_serving: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._admission = admission
        self._moves = moves
        self._scheduler = scheduler
        self._set_serving = set_serving
        self.on_wake: Callable[[], None] = lambda: None
        self.on_new_info: Callable[[], None] = lambda: None  # it may add to the info before that is sent
        self._sequence = count(1)
        self._interval_s = 0.01
        self._obeyed = 0
        self._connected: bool | None = None
        self._leaving = False
        self._left = asyncio.Event()

    async def run(self) -> None:
        async def use(call: "grpc.aio.StreamStreamCall[HeartbeatRequest, Any]") -> None:
            self._obeyed = 0
            self._admission.holdings.begin_stream()
            await first_of(self._send(call), self._obey(call))
            if self._leaving:
                self._left.set()
                await asyncio.Future()

        await self._scheduler.keep_calling(
            lambda channel: SchedulerStub(channel).Heartbeat(), use, lambda _: self._note_connected(False)
        )

    async def leave(self) -> None:
        """Has the scheduler read the last state, or it would take this replica for one that it has lost."""
        self._leaving = True
        self._admission.changed.set()
        if self._connected:
            await wait_up_to(self._left, _FAREWELL_LIMIT_S)

    async def _send(self, call: "grpc.aio.StreamStreamCall[HeartbeatRequest, Any]") -> None:
        admission, sent_info, sent_state = self._admission, ReplicaInfo(), None
        while True:
            admission.changed.clear()
            heartbeat, is_last = admission.heartbeat(), self._leaving
            heartbeat.sequence, heartbeat.obeyed = next(self._sequence), self._obeyed
            if sent_info != admission.info:
                self.on_new_info()
                sent_info.CopyFrom(admission.info)
                heartbeat.info.CopyFrom(admission.info)
            if sent_state != heartbeat.state:
                sent_state = heartbeat.state
                await self._set_serving(sent_state == READY)
            await call.write(heartbeat)
            if is_last:
                await call.done_writing()
                await asyncio.Future()
            await asyncio.sleep(self._interval_s)
            if not admission.changed.is_set():
                await wait_up_to(admission.changed, IDLE_INTERVAL_S - self._interval_s - LAG_S)
                await asyncio.sleep(LAG_S)

    async def _obey(self, call: "grpc.aio.StreamStreamCall[HeartbeatRequest, Any]") -> None:
        async for command in call:
            self._note_connected(True)
            if command.HasField("heartbeat_interval_s"):
                self._interval_s = command.heartbeat_interval_s
            if command.HasField("drain"):
                self._admission.lifecycle.drain(command.drain)
            if command.now:
                self._moves.empty(MOVE_REASON_DRAIN)
            if command.wake:
                self.on_wake()
            if command.moves:
                self._moves.advise(command.moves)
            self._obeyed = command.number or self._obeyed

    def _note_connected(self, connected: bool) -> None:
        if connected and not self._connected:
            _log.info("joined the scheduler at %s", self._scheduler.in_use)
        elif connected != self._connected:
            _log.warning("no scheduler answers at %s; trying again until one does", self._scheduler.address)
        self._connected = connected
