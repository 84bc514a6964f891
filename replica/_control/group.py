"""Makes a replica one rank of a group, which starts, serves, drains and fails as a whole."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import NoReturn

from dpmesh._errors import StartError, UsageError, one_line
from dpmesh._net.address import Address
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.relay import LOOK_INTERVAL_S, relay
from dpmesh._tasks import first_of, vital, wait_up_to
from dpmesh.replica._control.formation import RETURN_LIMIT_S, Formation, name
from dpmesh.replica._engines.engine import Engine, EngineSpec
from dpmesh.replica._engines.ranks import Ranks
from dpmesh.replica._serving.admission import Admission
from dpmesh.v1.fleet_pb2 import Rank
from dpmesh.v1.groups_pb2 import GroupView, RankState
from dpmesh.v1.groups_pb2_grpc import GroupsStub

_log = logging.getLogger(__name__)
_LAST_WORD_LIMIT_S = 2.0


def rank_of(ranks: Ranks, model: str) -> Rank:
    rendezvous = ranks.host and (str(Address(ranks.host, ranks.port)) if ranks.port else ranks.host)
    return Rank(group=ranks.group or rendezvous or model, index=ranks.local[0], size=ranks.size)


class Group:
    """This rank's membership of its expert-parallel group, kept through the scheduler."""

    def __init__(self, admission: Admission, ranks: Ranks) -> None:
        info = admission.info
        self._admission, self._ranks = admission, ranks
        self._own = RankState(
            rank=info.rank, replica_id=info.id, incarnation=info.incarnation, model=info.models[0]
        )
        self._formation = Formation(self._own)
        self._failure_is_known = asyncio.Event()

    @asynccontextmanager
    async def joined(self, scheduler: SchedulerConnection) -> AsyncIterator[None]:
        if scheduler.has_standby:  # ranks do not all change schedulers at the same moment
            self._formation.vanished_limit_s = RETURN_LIMIT_S
        async with AsyncExitStack() as stack:
            if self._own.rank.index == 0:
                host = self._ranks.host or Address.parse(self._admission.info.address).host
                port = self._ranks.port or stack.enter_context(_reserved_port(host))
                self._own.rendezvous = str(Address(host, port))
            meeting = relay(scheduler, lambda channel: GroupsStub(channel).Meet(), self._state, self._hear)
            await stack.enter_async_context(vital(meeting))
            try:
                yield
            except StartError as error:
                self._fail(str(error), hopeless=isinstance(error, UsageError))
                raise
            finally:
                if self._own.failure:
                    await wait_up_to(self._failure_is_known, _LAST_WORD_LIMIT_S)

    async def load(self, load: Callable[[EngineSpec], Awaitable[Engine]], spec: EngineSpec) -> Engine:
        """Raises StartError if another rank fails meanwhile."""

        async def load_with_the_others() -> Engine:
            return await load(replace(spec, flags=await self._engine_flags()))

        async def give_up() -> NoReturn:
            cause = await self._wait_broken()
            raise (UsageError if self._own.hopeless else StartError)(cause)

        return await first_of(load_with_the_others(), give_up())

    async def watch(self, own_death: Coroutine[None, None, str]) -> str:
        """Returns the cause when this rank or another is beyond use."""
        cause = await first_of(own_death, self._wait_broken())
        self._fail(cause)
        return cause

    async def _engine_flags(self) -> Sequence[str]:
        """Waits until every rank is there, since vLLM gives up on one that comes minutes late."""
        formation, said = self._formation, ""
        while not formation.peers:
            await asyncio.sleep(LOOK_INTERVAL_S)
            if not formation.peers and said != formation.waiting_for:
                said = formation.waiting_for
                _log.info("group %r waits for %s", self._own.rank.group, one_line(said))
        _log.info("group %r is whole, and meets at %r", self._own.rank.group, formation.rendezvous)
        return self._ranks.engine_flags(Address.parse(formation.rendezvous))

    async def _wait_broken(self) -> str:
        # Time is counted in turns of this loop, so that a pause of this process is not held against a peer.
        while not self._own.failure:
            await asyncio.sleep(LOOK_INTERVAL_S)
            self._formation.tick(LOOK_INTERVAL_S)
        self._admission.died(blameless=True)
        return f"in its group, {self._own.failure}"

    def _fail(self, cause: str, *, hopeless: bool = False) -> None:
        if not self._own.failure:
            self._own.failure, self._own.hopeless = one_line(f"{name(self._own)} failed: {cause}"), hopeless

    def _state(self) -> RankState:
        own, admission, lifecycle = self._own, self._admission, self._admission.lifecycle
        own.ready, own.weights = lifecycle.is_fit, admission.info.weights
        own.drains, own.stopping = lifecycle.drains, lifecycle.stopping
        own.empty = "drain" in lifecycle.held and admission.empty.is_set()
        return own

    def _hear(self, view: GroupView | None) -> None:
        formation, own = self._formation, self._state()
        formation.hear(view.ranks if view else None)
        self._admission.lifecycle.follow_group(
            own.drains, stopping=own.stopping, ready=formation.peers_ready, empty=formation.peers_empty
        )
        if view is None or any(r.failure and r.incarnation == own.incarnation for r in view.ranks):
            self._failure_is_known.set()
        else:
            self._failure_is_known.clear()


@contextmanager
def _reserved_port(host: str) -> Iterator[int]:
    """Holds a new port at each start, so that no process of an earlier one can join. vLLM binds it too."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, 0))
        except OSError as error:
            raise UsageError(
                f"--data-parallel-address {host} must be an address of rank 0's host: {error.strerror}"
            ) from None
        yield holder.getsockname()[1]
