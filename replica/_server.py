"""Runs one replica: it listens, joins the scheduler, loads the model, serves and drains."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace

from opentelemetry import trace

from dpmesh._config.model import declared_names
from dpmesh._errors import MeshError, StartError, UsageError
from dpmesh._lifecycle import LOADING
from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._net import transport
from dpmesh._net.address import (
    Address,
    Schedulers,
    is_exposed,
    is_loopback,
    local_host_towards,
    own_host,
    own_ip,
)
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.credentials import Credentials
from dpmesh._net.directory import Directory
from dpmesh._net.gate import Gate
from dpmesh._requests import new_id
from dpmesh._tasks import background, first_of, vital
from dpmesh.replica._control import health
from dpmesh.replica._control.adapters import AdapterReconciler
from dpmesh.replica._control.dozing import Dozing
from dpmesh.replica._control.group import Group, rank_of
from dpmesh.replica._control.heartbeat import Heartbeat
from dpmesh.replica._control.turn import GpuTurn
from dpmesh.replica._control.weights import WeightsReconciler
from dpmesh.replica._engines.engine import Engine, EngineSpec, Pausable, engine_module, new_replica_id
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.replica._serving.admission import Admission
from dpmesh.replica._serving.moves import Moves
from dpmesh.replica._serving.peers import KvPeers
from dpmesh.replica._serving.service import ReplicaService
from dpmesh.v1 import operations_pb2
from dpmesh.v1.fleet_pb2 import ROLE_UNSPECIFIED, ReplicaInfo, Role
from dpmesh.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from dpmesh.v1.lease_pb2 import MOVE_REASON_SHUTDOWN
from dpmesh.v1.replica_pb2_grpc import add_ReplicaServicer_to_server

_log = logging.getLogger(__name__)
OpenEngine = Callable[[EngineSpec, Callable[[], None]], AbstractAsyncContextManager[Engine]]
_MOVING_S = 10.0  # the end of a drain, or its second half if that is shorter, in which requests move away


@dataclass(frozen=True)
class ReplicaSettings:
    """What `dpctl replica` was told: the model, the addresses and the credentials."""

    spec: EngineSpec
    scheduler: Schedulers
    listen: Address
    advertise: Address | None = None
    replica_id: str = field(default_factory=new_replica_id)
    credentials: Credentials = field(default_factory=Credentials)
    stall_timeout_s: float = STALL_TIMEOUT_S
    sleep_after_s: float | None = None
    gpu_locks: str = ""  # as in LOCKS_VARIABLE
    role: Role.ValueType = ROLE_UNSPECIFIED


@dataclass(frozen=True)
class RunningReplica:
    """A replica that has loaded its model and serves."""

    admission: Admission
    engine: Engine
    _moves: Moves
    _peers: KvPeers
    _watching: asyncio.Task[str]

    async def wait_dead(self) -> str:
        """Returns the cause when the engine is beyond use."""
        return await asyncio.shield(self._watching)

    async def drain(self, limit_s: float) -> None:
        self.admission.lifecycle.drain(True, for_good=True)

        async def emptied() -> None:
            await self.admission.empty.wait()
            await self.admission.lifecycle.peers_empty.wait()
            await self._peers.linger()

        async def run_out() -> None:
            moving_s = min(_MOVING_S, limit_s / 2)
            await asyncio.sleep(limit_s - moving_s)
            self._moves.empty(MOVE_REASON_SHUTDOWN)
            await asyncio.sleep(moving_s)

        await first_of(emptied(), self.wait_dead(), run_out())


@asynccontextmanager
async def serve_replica(
    settings: ReplicaSettings, tracer: trace.Tracer, open_engine: OpenEngine | None = None
) -> AsyncIterator[RunningReplica]:
    """Enters once the model is loaded and has answered. Leaving fails the requests that are still open."""
    spec = settings.spec
    open_engine = open_engine or engine_module(spec.engine).open_engine
    info = ReplicaInfo(
        id=settings.replica_id,
        incarnation=new_id(),
        host=socket.gethostname(),
        pid=os.getpid(),
        models=declared_names(spec),
        engine=spec.engine,
        role=settings.role,
        source=os.path.abspath(spec.model) if os.path.isdir(spec.model) else spec.model,  # noqa: ASYNC240
    )
    if (ranks := read_ranks(spec.flags)) and ranks.is_one:
        info.rank.CopyFrom(rank_of(ranks, info.models[0]))
    admission, gate = Admission(info), Gate(settings.credentials)
    service, turn = ReplicaService(admission, gate, tracer), GpuTurn(settings.gpu_locks)
    services: dict[str, transport.Service] = {
        "dpmesh.v1.Inference": (add_InferenceServicer_to_server, service),
        "dpmesh.v1.Replica": (add_ReplicaServicer_to_server, service),
    }

    async def load(spec: EngineSpec) -> Engine:
        engine_stack.callback(turn.give_up)
        await turn.take()
        engine = await engine_stack.enter_async_context(open_engine(spec, admission.stepped))
        await _warm_up(engine, spec)
        return engine

    async def watch(engine: Engine, weights: WeightsReconciler | None) -> str:
        async def obey() -> str:
            cause = await weights.run() if weights else await asyncio.Future[str]()
            admission.died(blameless=True)
            return cause

        cause = await first_of(health.watch(engine, admission, settings.stall_timeout_s), obey())
        admission.died()
        return cause

    # The engine opens last, and still closes last: callers should move on before its slow shutdown.
    async with (
        AsyncExitStack() as engine_stack,
        transport.serve(settings.listen, services, gate, grace_s=1) as server,
    ):
        info.address = str(_advertised(server.address, settings))
        if spec.kv_share_gib:
            spec = replace(spec, kv_host=_kv_host(server.address, settings))
        group = Group(admission, ranks) if ranks and ranks.is_one else None
        async with (
            _in_the_mesh(admission, service.moves, gate, settings, server) as (scheduler, heartbeat),
            group.joined(scheduler) if group else nullcontext(),
        ):
            heartbeat.on_new_info = service.peers.issue_ticket
            engine = await (group.load(load, spec) if group else load(spec))
            admission.loaded(engine)
            _warn_of_kv_port(info, settings.credentials)
            adapters, weights = AdapterReconciler(admission, engine), None
            if settings.sleep_after_s and not (
                isinstance(engine, Pausable) and engine.can_sleep and not group
            ):
                raise UsageError("--sleep-after needs --enable-sleep-mode, and no expert-parallel group")
            if isinstance(engine, Pausable):
                admission.lifecycle.hold("weights", LOADING)
                dozing = Dozing(admission, settings.sleep_after_s, turn)
                weights = WeightsReconciler(admission, engine, adapters, service.moves, dozing)
                heartbeat.on_wake = weights.wake
            async with (
                vital(adapters.run(scheduler)),
                vital(service.moves.run()),
                background(
                    group.watch(watch(engine, weights)) if group else watch(engine, weights)
                ) as watching,
            ):
                try:
                    yield RunningReplica(admission, engine, service.moves, service.peers, watching)
                finally:
                    died = watching.done() and not watching.cancelled()
                    why = f"lost its engine: {watching.result()}" if died else "is shutting down"
                    await service.stop(why)


@asynccontextmanager
async def _in_the_mesh(
    admission: Admission, moves: Moves, gate: Gate, settings: ReplicaSettings, server: transport.Server
) -> AsyncIterator[tuple[SchedulerConnection, Heartbeat]]:
    def follow(directory: operations_pb2.Directory) -> None:
        gate.learn(directory.keys)
        admission.lifecycle.reached(directory.reachable)

    scheduler = SchedulerConnection(str(settings.scheduler), settings.credentials)
    directory = Directory(scheduler, follow, admission.info.address)
    async with aclosing(scheduler), vital(directory.run()):
        await directory.tried.wait()
        if directory.error and not directory.error.retryable:
            raise UsageError(f"the scheduler at {scheduler.address} refuses this replica: {directory.error}")
        heartbeat = Heartbeat(admission, moves, scheduler, server.set_serving)
        async with vital(heartbeat.run()):
            try:
                yield scheduler, heartbeat
            finally:
                await heartbeat.leave()


async def _warm_up(engine: Engine, spec: EngineSpec) -> None:
    """The first request compiles kernels, for which neither a caller nor the stall timer should wait."""
    try:
        await health.probe(engine)
    except MeshError as error:
        raise StartError(f"model {spec.model!r} loaded, but failed its first request: {error}") from error


def _warn_of_kv_port(info: ReplicaInfo, credentials: Credentials) -> None:
    if (credentials.token or credentials.tls) and is_exposed(address := info.capacity.kv_address):
        _log.warning(
            "the token and TLS do not cover KV transfers: whoever reaches %s, or the engine's other ports on "
            "that address, can read this replica's KV; let only the other replicas reach them",
            address,
        )


def _advertised(bound: Address, settings: ReplicaSettings) -> Address:
    if settings.advertise:
        return settings.advertise._replace(port=settings.advertise.port or bound.port)
    return _on_one_interface(bound, settings)


def _kv_host(bound: Address, settings: ReplicaSettings) -> str:
    """An advertised address may be no interface of this host, as behind NAT."""
    advertised = bound.is_wildcard and settings.advertise and own_ip(settings.advertise)
    return advertised or own_ip(_on_one_interface(bound, settings)) or settings.spec.kv_host


def _on_one_interface(bound: Address, settings: ReplicaSettings) -> Address:
    if not bound.is_wildcard:
        return bound
    # A scheduler on loopback says nothing about the interface that other hosts will use.
    towards = bound._replace(host=local_host_towards(settings.scheduler))
    return bound._replace(host=own_host(bound)) if is_loopback(towards) else towards
