"""The commands that serve: `dpctl up` runs a whole mesh, and `scheduler`, `shim` and `replica` one part."""

import asyncio
import gc
import logging
import os
import resource
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from dpmesh import _logs, _telemetry
from dpmesh._cli import access
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.setting import read_settings
from dpmesh._config.shim import ShimSettings
from dpmesh._errors import StartError, UsageError
from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._net.address import Address, check_exposure, local_host_towards
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._process.child import Command
from dpmesh._process.liveness import Liveness
from dpmesh._tasks import background
from dpmesh.client._shim.counters import Counters

_log = logging.getLogger("dpmesh")
_SCHEDULER_GC_THRESHOLD = 50_000  # not for the shim, whose garbage can hold whole bodies


async def up(args: Namespace) -> None:
    from dpmesh._supervisor.progress import Progress
    from dpmesh._supervisor.supervise import supervise

    await supervise(mesh_config(args), Progress())


def mesh_config(args: Namespace) -> MeshConfig:
    credentials = access.credentials(args)
    access.gate(args, credentials)  # so that a wrong key starts nothing
    return MeshConfig.read(
        vars(args),
        shim=read_settings(ShimSettings, vars(args)),
        credentials=credentials,
        api_keys=list(access.key_lines(args.api_key, None).values()),
        api_key_file=args.api_key_file,
    )


def _become_server(args: Namespace, listen: Address) -> tuple[Liveness, Credentials]:
    credentials = access.credentials(args)
    check_exposure(listen, has_token=bool(credentials.token), insecure=args.insecure)
    _logs.configure()
    with suppress(ValueError):  # each open HTTP request needs a descriptor, and the usual limit is 1,024
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return Liveness(), credentials


async def scheduler(args: Namespace) -> None:
    from dpmesh.scheduler._rpc.server import serve_scheduler

    liveness, credentials = _become_server(args, args.listen)
    gate = access.gate(args, credentials)
    if gate.keys and not credentials.token:
        raise UsageError("with API keys, the scheduler needs a mesh token too: --token-file or DPCTL_TOKEN")
    settings = read_settings(SchedulerSettings, vars(args))
    with _telemetry.tracing("dpmesh-scheduler") as tracer:
        async with serve_scheduler(args.listen, settings, tracer, gate) as address:
            gc.freeze()
            gc.set_threshold(_SCHEDULER_GC_THRESHOLD)
            _log.info("scheduler listening on %s", address)
            liveness.announce(str(address))
            await liveness.pulse()


async def shim(args: Namespace) -> None:
    from dpmesh.client._shim import workers

    host = args.host.strip("[]")
    listen = [Address(host, args.port), Address(host, args.grpc_port)]
    if config := workers.WorkerConfig.own():
        args.token_file = None  # the parent has read it, and it may be a pipe
        liveness, credentials = _become_server(args, listen[0])
        gate, listen = Gate(credentials, config.keys()), [Address(config.host, port) for port in config.ports]
        async with (
            background(config.die_with_parent()),
            background(liveness.pulse()),
            _one_shim(args, gate, listen, config.counters()),
        ):
            liveness.announce("up")
            await workers.told_to_stop()
        return
    liveness, credentials = _become_server(args, listen[0])
    gate = access.gate(args, credentials)
    for name in (workers.METRICS_VARIABLE, workers.METRICS_VARIABLE.lower()):
        os.environ.pop(name, None)  # one that was set for vLLM would mix in other processes' counts
    worker = Command(
        "dpmesh._cli", sys.argv[1:], credentials.environment(), args.drain_timeout + STALL_TIMEOUT_S
    )
    alone = args.workers == 1
    serving = _one_shim(args, gate, listen) if alone else workers.running(args.workers, listen, worker, gate)
    try:
        async with background(liveness.pulse()), serving as (http, grpc):
            scheme = "https" if credentials.tls else "http"
            _log.info("shim listening on %s://%s, and for gRPC on %s", scheme, http, grpc)
            liveness.announce(f"{http} {grpc}")
            await asyncio.Future()
    except workers.WorkerFailedError as error:
        sys.exit(max(1, *error.args))


@asynccontextmanager
async def _one_shim(
    args: Namespace, gate: Gate, listen: list[Address], counters: Counters | None = None
) -> AsyncIterator[list[Address]]:
    from dpmesh.client._shim.server import Addresses, serve_shim

    with _telemetry.tracing("dpmesh-shim") as tracer, _telemetry.metering("dpmesh-shim") as meter:
        async with serve_shim(
            Addresses(*listen),
            args.scheduler,
            gate,
            tracer,
            meter,
            drain_limit_s=args.drain_timeout,
            max_request_bytes=args.max_request_mib << 20,
            counters=counters,
            settings=read_settings(ShimSettings, vars(args)),
        ) as bound:
            gc.freeze()
            yield [bound.http, bound.grpc]


async def replica(args: Namespace) -> None:
    from dpmesh.replica._engines.engine import EngineSpec, new_replica_id
    from dpmesh.replica._server import ReplicaSettings, serve_replica

    if args.advertise and args.advertise.is_wildcard:
        raise UsageError(f"--advertise {args.advertise} is not an address that clients can reach")
    listen = args.listen or Address(local_host_towards(args.scheduler), 0)
    liveness, credentials = _become_server(args, listen)
    settings = ReplicaSettings(
        EngineSpec(args.engine, args.model, args.name, args.engine_flags),
        args.scheduler,
        listen,
        args.advertise,
        args.replica_id or new_replica_id(),
        credentials,
        args.stall_timeout,
    )
    with _telemetry.tracing("dpmesh-replica") as tracer:
        async with serve_replica(settings, tracer) as running, background(liveness.pulse()):
            info = running.admission.info
            _log.info(
                "replica %s serves %r with the %s engine on %s",
                info.id,
                info.models[0],
                info.engine,
                info.address,
            )
            liveness.announce(info.address)
            try:
                cause = await running.wait_dead()
            except asyncio.CancelledError:
                _log.info("draining for up to %g s; a second signal stops at once", args.drain_timeout)
                await running.drain(args.drain_timeout)
                raise
            raise StartError(f"the engine died: {cause}")
