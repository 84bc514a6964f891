"""Sim engines and their users in one process, each engine on its own connection to a real scheduler."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager

from bench.scale.chats import MODEL, turns
from dpmesh._net import transport
from dpmesh._net.address import Address
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._net.outbox import Outbox, PacedOutbox
from dpmesh._simulator.fleet import Clock, ClockedEngine, SimRequest
from dpmesh._simulator.mesh import SimReplica
from dpmesh._tasks import cancel_and_wait
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.adapters_pb2 import AdapterReport
from dpmesh.v1.adapters_pb2_grpc import AdaptersStub
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.operations_pb2 import OwnRouteRequest
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.scheduler_pb2 import AssignFrame, AssignRequest, HeartbeatRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

_TURN_S = 0.002  # how often the engines catch up with the clock, and so how often requests are sent


class Crowd:
    """Each user asks again as soon as an answer ends."""

    def __init__(self, hardware: Hardware, replicas: int) -> None:
        self.clock = Clock()
        self.heartbeat_interval_s = 0.25  # until the scheduler says
        self.assigned = self.heartbeats = self.prompt_tokens = self.cached_tokens = 0
        self.asks = PacedOutbox(AssignFrame, leads=True)
        self.outboxes = {str(index): Outbox(HeartbeatRequest) for index in range(replicas)}
        self._replicas = {
            name: SimReplica(self, name, ClockedEngine(self.clock, hardware, False)) for name in self.outboxes
        }
        self._users: dict[int, tuple[SimRequest, Iterator[tuple[SimRequest, AssignRequest]], Demand]] = {}

    def add_user(self, output_tokens: int, chat_turns: int) -> None:
        self._ask(turns(len(self._users), output_tokens, chat_turns))

    def engine(self, replica_id: str) -> ClockedEngine:
        return self._replicas[replica_id].engine

    def hear(self, replica_id: str, heartbeat: HeartbeatRequest) -> None:
        """As on a replica, news joins a heartbeat that has yet to be written."""
        unsent = self.outboxes[replica_id].frame(0)
        self.heartbeats += not unsent.sequence
        unsent.ClearField("load")
        unsent.MergeFrom(heartbeat)
        for job_id in heartbeat.ended:
            job, user, _ = self._users.pop(job_id)
            self.prompt_tokens += job.prompt_tokens
            self.cached_tokens += job.cached_tokens or 0
            self._ask(user)

    def _ask(self, user: Iterator[tuple[SimRequest, AssignRequest]]) -> None:
        job, request = next(user)
        self._users[job.id] = job, user, request.demand
        self.asks.frame(512).requests.append(request)

    async def take_assignments(self, frames: AsyncIterator) -> None:
        async for frame in frames:
            self.asks.heard(frame.frames_read)
            self.assigned += len(frame.assignments)
            for assignment in frame.assignments:
                assert assignment.HasField("lease"), assignment.error
                job, _, demand = self._users[assignment.id]
                job.lease = assignment.lease
                self._replicas[assignment.lease.replica_id].admit(job, demand)

    async def take_commands(self, commands: AsyncIterator) -> None:
        async for command in commands:
            self.heartbeat_interval_s = command.heartbeat_interval_s or self.heartbeat_interval_s

    async def keep_time(self) -> None:
        """If this process falls behind, its engines slow down, and no backlog of steps builds up."""
        before, second = time.monotonic(), 0
        while True:
            await asyncio.sleep(_TURN_S)
            now = time.monotonic()
            self.clock.run_until(self.clock.now + min(now - before, 0.05))
            before = now
            if second < int(self.clock.now):
                second += 1
                for replica in self._replicas.values():
                    replica.keep_alive()


@asynccontextmanager
async def joined(crowd: Crowd, scheduler: str, credentials: Credentials) -> AsyncIterator[SchedulerStub]:
    """Each engine has the calls that a replica has, and a port for the scheduler to dial."""
    async with AsyncExitStack() as stack:
        listening = transport.serve(Address("127.0.0.1", 0), {}, Gate(credentials), grace_s=0)
        route = OwnRouteRequest(address=str((await stack.enter_async_context(listening)).address))
        jobs = []
        for name, heartbeats in crowd.outboxes.items():
            channel = await stack.enter_async_context(transport.channel(scheduler, credentials))
            reports = Outbox(AdapterReport)
            reports.alone().CopyFrom(AdapterReport(held={"model": MODEL}, replica_id=name, settled=True))
            jobs.append(
                crowd.take_commands(SchedulerStub(channel).Heartbeat(heartbeats, wait_for_ready=True))
            )
            jobs.append(_ignore(OperationsStub(channel).WatchOwnRoute(route, wait_for_ready=True)))
            jobs.append(_ignore(AdaptersStub(channel).FollowAdapters(reports, wait_for_ready=True)))
        own = SchedulerStub(await stack.enter_async_context(transport.channel(scheduler, credentials)))
        jobs += [crowd.take_assignments(own.AssignStream(crowd.asks)), crowd.keep_time()]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            yield own
            await cancel_and_wait(*tasks)


async def _ignore(messages: AsyncIterator) -> None:
    async for _ in messages:
        pass
