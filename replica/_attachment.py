"""Keeps one `vllm serve` in the mesh: a replica while it answers, and a report of its absence while not."""

import asyncio
import logging
import re
import secrets
import socket
import time
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from opentelemetry import trace

from dpmesh._config.engine import EngineSpec, ServerLimits
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._lifecycle import RESTARTING, UNREACHABLE
from dpmesh._net.connection import SchedulerConnection
from dpmesh._requests import new_id
from dpmesh._tasks import background, first_of
from dpmesh.replica._engines.attached.engine import AttachedEngine
from dpmesh.replica._engines.attached.server import ServerUnfitError, Upstream
from dpmesh.replica._server import ReplicaSettings, RunningReplica, serve_replica
from dpmesh.v1.fleet_pb2 import ReplicaInfo, ReplicaStatus
from dpmesh.v1.operations_pb2 import SupervisorMessage, SupervisorReport
from dpmesh.v1.operations_pb2_grpc import OperationsStub

_log = logging.getLogger(__name__)
RETRY_INTERVAL_S = 1.0
AWAITED_FOR_S = 300.0  # requests may queue for a server that has been away for less than this
_REPORT_INTERVAL_S = 1.0


class Attachment:
    """One server's place in the mesh, which outlasts the server's restarts."""

    def __init__(self, url: str, key: str | None, limits: ServerLimits, settings: ReplicaSettings) -> None:
        self.url, self.replica_id = url, settings.replica_id
        self.joined = asyncio.Event()  # set at each start of its replica
        self._key, self._limits, self._settings = key, limits, settings
        self._scheduler = SchedulerConnection(str(settings.scheduler), settings.credentials)
        self._running: RunningReplica | None = None
        self._stopping = False
        self._report_id = new_id()
        self._absence: ReplicaStatus | None = None
        self._lost_at = 0.0
        self._model = self._problem = ""

    async def run(self, tracer: trace.Tracer) -> None:
        """It ends only with an error, and only with one that comes before the server has first served."""
        async with (
            aclosing(Upstream(self.url, self._key)) as server,
            aclosing(self._scheduler),
            background(self._keep_reporting()),
        ):
            while not self._stopping:
                try:
                    # In a task, since a gRPC server that has just stopped swallows a cancel.
                    await first_of(self._serve(server, tracer))
                except StartError as error:
                    if isinstance(error, ServerUnfitError | UsageError) and not self._model:
                        raise
                    self._note(str(error))
                await asyncio.sleep(RETRY_INTERVAL_S)
            await asyncio.Future()

    async def drain(self, limit_s: float) -> None:
        """Lets the open requests finish. The server goes on running."""
        self._stopping = True
        if self._running:
            await self._running.drain(limit_s)

    async def _serve(self, server: Upstream, tracer: trace.Tracer) -> None:
        served = await server.check()
        engine = AttachedEngine(server, served, await server.reading(), self._limits)
        settings = replace(self._settings, spec=EngineSpec("attached", served.source, served.names[0]))
        async with AsyncExitStack() as stack:
            serving = serve_replica(settings, tracer, lambda _, on_step: engine.serving(on_step))
            running = self._running = await stack.enter_async_context(serving)
            stack.callback(setattr, self, "_running", None)
            self._model, self._problem, self._absence = served.names[0], "", None
            _log.info(
                "replica %s serves %r from %s, assuming --max-num-seqs %d and --max-num-batched-tokens %d",
                *(settings.replica_id, self._model, self.url),
                *(self._limits.max_num_seqs, self._limits.max_num_batched_tokens),
            )
            await self._report()
            self.joined.set()
            cause = await running.wait_dead()
            self._lost_at = time.monotonic()
            self._note(cause if self.url in cause else f"{self.url} is out of use, since {cause}")
            await self._report()  # before the replica leaves, or the requests that wait for it would fail

    def _note(self, problem: str) -> None:
        if problem != self._problem:
            _log.warning("%s; it will be attached as soon as it is well", problem)
        self._problem = problem
        if self._model:
            info = ReplicaInfo(id=self._settings.replica_id, host=socket.gethostname(), engine="attached")
            info.models.append(self._model)
            self._absence = ReplicaStatus(info=info, last_error=problem)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_S)
            if self._absence:
                await self._report()

    async def _report(self) -> None:
        """It speaks as a supervisor does, on a call of its own each time, since it takes no orders."""
        if not self._lost_at:
            return
        report = SupervisorReport(supervisor_id=self._report_id)
        if self._absence:
            self._absence.state = (
                RESTARTING if time.monotonic() - self._lost_at < AWAITED_FOR_S else UNREACHABLE
            )
            report.replicas.append(self._absence)
        await first_of(
            self._send(report)
        )  # in a task, since a gRPC call that has just ended swallows a cancel

    async def _send(self, report: SupervisorReport) -> None:
        await self._scheduler.find_fleet()
        with suppress(MeshError), self._scheduler.calling() as channel:
            messages = iter([SupervisorMessage(report=report)])
            async for _ in OperationsStub(channel).Supervise(messages, timeout=_REPORT_INTERVAL_S):
                pass


def replica_id_for(url: str) -> str:
    parts = urlsplit(url)
    host = re.sub(r"[^A-Za-z0-9]+", "-", parts.hostname or "").strip("-")[:24]
    return "-".join(filter(None, (host, str(parts.port or ""), secrets.token_hex(2))))
