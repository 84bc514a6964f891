"""A real router and real calls run here against a scripted scheduler and replicas, with a virtual clock."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from dpmesh import MeshError
from dpmesh._net.credentials import Credentials
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.router import Router
from dpmesh.client._calls.starts import generate_start
from dpmesh.client._streams.link import Attempt
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2 import Directory, Route
from dpmesh.v1.replica_pb2 import Event, Journal

INCARNATIONS = {"a": 1, "b": 2, "c": 3}
WEIGHTS = 7
_MAX_ATTEMPTS = 1000


@dataclass(frozen=True)
class Outcome:
    """What one attempt comes to: some tokens perhaps, and then an error, silence or the answer's end."""

    reason: int = 0
    suspects: int = 0
    tokens: int = 0
    can_continue: bool = True
    connected: bool = True
    breaks: bool = False  # the connection
    hangs: bool = False
    full: bool = False


REFUSED = Outcome(reasons.REPLICA_REFUSED)
UNREACHABLE = Outcome(reasons.REPLICA_LOST, connected=False, breaks=True)
LOST = Outcome(reasons.REPLICA_LOST, breaks=True)
FAULT = Outcome(reasons.INTERNAL)
DEATH_ALONE = Outcome(reasons.REPLICA_LOST, suspects=1)
DEATH_AMONG_OTHERS = Outcome(reasons.REPLICA_LOST, suspects=5)


class Stage:
    """The scheduler leases the first replica that it is not told to avoid, unless it has a `refusal`."""

    def __init__(self):
        self.now, self.refusal = 0.0, None
        self.asks, self.starts, self.released, self.pauses_s, self.reports = [], [], [], [], []
        self.outcomes, self.address, self.credentials = iter(()), "scheduler", Credentials()

    async def call(self, *outcomes, model="m", prompt="Once", **options):
        """Returns "ok", or the error's reason. Any attempt after the last of `outcomes` succeeds."""
        self.outcomes = iter(outcomes)
        self.asks, self.starts = [], []
        start = generate_start(GenerateRequest(text=prompt), {})
        try:
            async with calling(self.router, model, start, **options) as call:
                async for _ in call:
                    pass
        except MeshError as error:
            return error.reason
        return "ok"

    @property
    def tried(self):
        """The replicas that the last call was sent to, in order."""
        return "".join(start.lease.replica_id for start in self.starts)

    async def publish(self, replicas="abc", **fields):
        async def once():
            yield Directory(routes=routes, **fields)

        routes = [
            Route(replica_id=name, incarnation=INCARNATIONS[name], address=name, models=["m"])
            for name in replicas
        ]
        await self._follow(once())

    def lose_scheduler(self):
        self._lose(MeshError(reasons.NO_SCHEDULER, "the scheduler is away"))

    async def sleep(self, seconds):
        self.pauses_s.append(seconds)
        assert len(self.pauses_s) < _MAX_ATTEMPTS, "it never gives up"
        self.now += seconds
        await asyncio.sleep(0)

    # The rest stands in for the scheduler's connection and its stream of leases.

    async def keep_calling(self, _open, follow, lose):
        self._follow, self._lose = follow, lose
        await self.publish()

    async def take(self, request, also_avoid):
        self.asks.append(ask := deepcopy(request))
        ask.avoid.extend(also_avoid)
        if self.refusal:
            raise MeshError(self.refusal, "the scheduler refuses")
        name = next((name for name, each in INCARNATIONS.items() if each not in ask.avoid), "a")
        return Lease(id=len(self.asks), replica_id=name, incarnation=INCARNATIONS[name], address=name)

    def release(self, lease_id):
        self.released.append(lease_id)

    def calling(self):
        if error := self.router.directory.error:
            raise error
        return nullcontext()

    async def Quarantine(self, request, **_options):
        await self.publish(quarantined=[request.fingerprint])

    async def aclose(self):
        pass


class _Link:
    def __init__(self, stage, address, _credentials):
        self._stage, self.address, self.was_connected = stage, address, True
        self.task = asyncio.get_running_loop().create_future()
        self.open_calls = 0

    def start(self, start, _size_bytes):
        self._stage.starts.append(deepcopy(start))
        outcome, attempt = next(self._stage.outcomes, Outcome()), Attempt(self, start)
        self.was_connected = outcome.connected
        if outcome.tokens:
            journal = Journal(
                token_ids=range(outcome.tokens),
                delivered=start.journal.delivered + 1,
                can_continue=outcome.can_continue,
                weights=WEIGHTS,
            )
            attempt.receive(Event(body=b"some", journal=journal))
        if outcome.breaks:
            self.task.cancel()
        if outcome.hangs:
            lost = MeshError(reasons.REPLICA_LOST, "the connection closed")
            self.task.add_done_callback(lambda _: attempt.abort(lost))
        elif outcome.reason:
            error = {"reason": outcome.reason, "suspects": outcome.suspects, "full": outcome.full}
            attempt.receive(Event(error=error))
        else:
            attempt.receive(Event(body=b"the rest", end=True))
        return attempt

    def cancel(self, _call_id):
        return True


@asynccontextmanager
async def staged():
    stage = Stage()
    stage.task = asyncio.get_running_loop().create_future()
    clock = SimpleNamespace(monotonic=lambda: stage.now)
    pausing = SimpleNamespace(**{**vars(asyncio), "sleep": stage.sleep})
    scheduler = dict.fromkeys(("SchedulerConnection", "LeaseStream", "OperationsStub"), lambda *_: stage)
    with (
        patch.multiple("dpmesh.client._calls.call", time=clock, asyncio=pausing),
        patch.multiple("dpmesh._net.directory", time=clock),
        patch.multiple("dpmesh.client._calls.router", time=clock, Link=partial(_Link, stage), **scheduler),
    ):
        stage.router = Router("scheduler", stage.credentials)
        stage.router.on_failed_attempt = lambda _ask, name, error: stage.reports.append((name, error.reason))
        await stage.router.open()
        try:
            yield stage
        finally:
            await stage.router.close()
