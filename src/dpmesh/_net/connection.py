"""Dials the scheduler and reconnects to it, or to a standby, for every client, replica and supervisor."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._net import transport
from dpmesh._net.certificates import Pem, current_pem
from dpmesh._net.credentials import Credentials
from dpmesh._net.preference import Preference
from dpmesh._tasks import cancel_and_wait, first_of
from dpmesh.v1.error_pb2 import NO_SCHEDULER
from dpmesh.v1.scheduler_pb2 import StatusRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

_RECONNECT_PAUSE_S = 0.25
_LOOK_INTERVAL_S = 0.2  # at the state of each channel, which sends nothing
_FIRST_CHOICE_LIMIT_S = 1.0
_ASK_LIMIT_S = 2.0  # for a scheduler to say whether it has the fleet
_STRAGGLER_LIMIT_S = 0.2  # for an earlier one to say so too
_FOLLOW_INTERVAL_S = 1.0
_SERVING, _LOADING, _EMPTY, _REFUSING, _ABSENT = range(5)  # how a scheduler stands, the best first
Call = TypeVar("Call", bound=grpc.aio.RpcContext)


class SchedulerConnection:
    """One channel to each address, which all its owner's calls share, since each costs memory and pings.

    The fleet's streams go to the earliest address that answers. An operator's calls go where the fleet is.
    """

    def __init__(self, address: str, credentials: Credentials, has_standby: bool = False) -> None:
        """`address` may list several, with commas. `has_standby` is for an owner that dials each apart."""
        self.address, self.credentials = address, credentials
        self._addresses = address.split(",")
        self.has_standby = has_standby or len(self._addresses) > 1
        self._preference = Preference(len(self._addresses))
        self._has_answered = False
        self._open: dict[asyncio.AbstractEventLoop, list[grpc.aio.Channel]] = {}  # for at most one loop
        self._pem: Pem | None = None  # what they were made with
        self._retired: list[grpc.aio.Channel] = []

    @property
    def in_use(self) -> str:
        return self._addresses[self._preference.chosen]

    @property
    def channel(self) -> grpc.aio.Channel:
        return self._channels[self._preference.chosen]

    @property
    def _channels(self) -> list[grpc.aio.Channel]:
        """A channel dies with its event loop, so a second `asyncio.run` gets a new one."""
        if (loop := asyncio.get_running_loop()) not in self._open:
            quick, self._pem = self.has_standby, current_pem(self.credentials.tls)
            self._open = {
                loop: [transport.channel(a, self.credentials, quick=quick) for a in self._addresses]
            }
        return self._open[loop]

    def _failed(self, error: grpc.aio.AioRpcError) -> MeshError:
        """A channel redials with its first certificates, so renewed ones call for a new channel."""
        if self._open and self._pem is not current_pem(self.credentials.tls):
            self._retired = self._open.popitem()[1]
        was_cut = any(sign in (error.details() or "").lower() for sign in ("socket closed", "reset by"))
        if was_cut and self._has_answered:  # which otherwise hints that only one side uses TLS
            return _errors.from_rpc(error) or self.gone()
        return _errors.from_scheduler_rpc(error, self.address)

    def gone(self) -> MeshError:
        return MeshError(NO_SCHEDULER, f"no scheduler answers at {self.address} any more")

    async def aclose(self) -> None:
        for channel in (*self._open.pop(asyncio.get_running_loop(), ()), *self._retired):
            await channel.close()

    @contextmanager
    def calling(self) -> Iterator[grpc.aio.Channel]:
        """Gives the channel, and turns the failure of a call on it into a MeshError."""
        try:
            yield self.channel
        except grpc.aio.AioRpcError as error:
            raise self._failed(error) from None
        self._has_answered = True

    async def keep_calling(
        self,
        open_call: Callable[[grpc.aio.Channel], Call],
        use: Callable[[Call], Awaitable[None]],
        lost: Callable[[MeshError], None],
    ) -> NoReturn:
        """Keeps one stream open for ever. `lost` is told why each call ended, and then another begins."""

        async def using(call: Call) -> None:
            await use(call)

        alone = len(self._addresses) == 1
        while True:
            give_up_at = time.monotonic() + _FIRST_CHOICE_LIMIT_S
            while not alone and not self._look() and time.monotonic() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_INTERVAL_S / 4)
            call = open_call(channel := self.channel)
            try:
                await (use(call) if alone else first_of(using(call), self._until_moved(channel)))
                lost(_errors.no_scheduler(self.address))
            except grpc.aio.AioRpcError as error:
                lost(self._failed(error))
            except asyncio.InvalidStateError:  # a write after the call's end
                lost(_errors.no_scheduler(self.address))
            finally:
                call.cancel()
            if alone or self._look():  # or else the wait for one that answers is pause enough
                await asyncio.sleep(_RECONNECT_PAUSE_S if channel is self.channel else 0)

    def _look(self) -> bool:
        """Chooses again, and returns whether the choice answers."""
        states = [channel.get_state(try_to_connect=True) for channel in self._channels]
        answering = [state == grpc.ChannelConnectivity.READY for state in states]
        return answering[self._preference.choose(answering, time.monotonic())]

    async def _until_moved(self, channel: grpc.aio.Channel) -> None:
        while channel is self.channel:
            await asyncio.sleep(_LOOK_INTERVAL_S)
            self._look()

    async def find_fleet(self) -> None:
        """Turns to the earliest scheduler that has ready replicas, or else any model, or else an answer."""
        if len(self._addresses) == 1:
            return
        tasks = [asyncio.create_task(_standing(channel)) for channel in self._channels]
        try:
            pending = set(tasks)
            while pending and _SERVING not in (task.result() for task in tasks if task.done()):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if first := _best(tasks):
                await asyncio.wait(tasks[:first], timeout=_STRAGGLER_LIMIT_S)
            self._preference.chosen = _best(tasks)
        finally:
            await cancel_and_wait(*tasks)

    async def until_fleet_leaves(self, channel: grpc.aio.Channel) -> None:
        while channel is self.channel:
            await asyncio.sleep(_FOLLOW_INTERVAL_S)
            await self.find_fleet()


async def _standing(channel: grpc.aio.Channel) -> int:
    try:
        models = (await SchedulerStub(channel).GetStatus(StatusRequest(), timeout=_ASK_LIMIT_S)).models
    except grpc.aio.AioRpcError as error:
        return _REFUSING if _errors.from_rpc(error) else _ABSENT
    return _SERVING if any(model.ready_replicas for model in models) else _LOADING if models else _EMPTY


def _best(tasks: list[asyncio.Task[int]]) -> int:
    standings = [task.result() if task.done() else math.inf for task in tasks]
    return standings.index(min(standings))
