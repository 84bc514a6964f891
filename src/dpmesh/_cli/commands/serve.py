"""The commands that serve: `dpctl up` runs a whole mesh, and `scheduler`, `shim` and `replica` one part."""

import asyncio
import gc
import logging
import os
import resource
import sys
from argparse import Namespace
from contextlib import suppress

from dpmesh import _logs, _telemetry
from dpmesh._cli import access
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ROLES, ModelConfig
from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._config.setting import read_settings
from dpmesh._config.shim import ShimSettings
from dpmesh._config.slo import SloSettings
from dpmesh._errors import StartError, UsageError
from dpmesh._limits import STALL_TIMEOUT_S
from dpmesh._net.address import Address, check_exposure, local_host_towards
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate
from dpmesh._net.keys import key_lines, reloading_keys
from dpmesh._process.child import Command
from dpmesh._process.liveness import Liveness
from dpmesh._process.memory import free_memory
from dpmesh._tasks import background
from dpmesh.v1.fleet_pb2 import ROLE_UNSPECIFIED

_log = logging.getLogger("dpmesh")
_SCHEDULER_GC_THRESHOLD = 50_000  # not for the shim, whose garbage can hold whole bodies


async def up(args: Namespace) -> None:
    from dpmesh._supervisor.progress import Progress
    from dpmesh._supervisor.supervise import supervise

    await supervise(mesh_config(args), Progress())


def mesh_config(args: Namespace) -> MeshConfig:
    credentials = access.credentials(args)
    reloading_keys(args.api_key, None, credentials.token)  # here, an error can say where the key was given
    return MeshConfig.read(
        vars(args),
        shim=read_settings(ShimSettings, vars(args)),
        credentials=credentials,
        api_keys=list(key_lines(args.api_key).values()),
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
    keys = access.keys(args, credentials)
    gate = Gate(credentials, keys.value.keys)
    if gate.keys and not credentials.token:
        raise UsageError("with API keys, the scheduler needs a mesh token too: --token-file or DPCTL_TOKEN")
    settings = read_settings(SchedulerSettings, vars(args), slo=read_settings(SloSettings, vars(args)))
    with _telemetry.tracing("dpmesh-scheduler") as tracer:
        async with (
            serve_scheduler(args.listen, settings, tracer, gate, liveness.warn) as address,
            background(keys.follow(_log.warning, lambda file: gate.replace_keys(file.keys))),
        ):
            gc.freeze()
            gc.set_threshold(_SCHEDULER_GC_THRESHOLD)
            _log.info("scheduler listening on %s", address)
            liveness.announce(str(address))
            await liveness.pulse()


async def shim(args: Namespace) -> None:
    from dpmesh.client._shim import workers

    if as_worker := workers.WorkerConfig.own():
        args.token_file = None  # the parent has read it, and it may be a pipe
    else:
        for name in (workers.METRICS_VARIABLE, workers.METRICS_VARIABLE.lower()):
            os.environ.pop(name, None)  # one that was set for vLLM would mix in other processes' counts
    from dpmesh.client._shim.process import ShimProcess  # which reads that variable

    settings = read_settings(ShimSettings, vars(args))
    liveness, credentials = _become_server(args, Address(settings.host.strip("[]"), settings.port))
    process = ShimProcess(
        settings,
        args.scheduler,
        credentials,
        access.keys(args, credentials),
        args.drain_timeout,
        args.insecure,
    )
    worker = Command(
        "dpmesh._cli", sys.argv[1:], credentials.environment(), args.drain_timeout + STALL_TIMEOUT_S
    )
    try:
        async with background(liveness.pulse()):
            if as_worker:
                await process.run_worker(as_worker, liveness.announce)
            else:
                await process.run(args.workers, worker, liveness, take_over=args.take_over)
    except workers.WorkerFailedError as error:
        sys.exit(max(1, *error.args))


async def replica(args: Namespace) -> None:
    from dpmesh.replica._control.turn import LOCKS_VARIABLE
    from dpmesh.replica._engines.engine import new_replica_id
    from dpmesh.replica._server import ReplicaSettings, serve_replica

    if args.advertise and args.advertise.is_wildcard:
        raise UsageError(f"--advertise {args.advertise} is not an address that clients can reach")
    listen = args.listen or Address(local_host_towards(args.scheduler), 0)
    liveness, credentials = _become_server(args, listen)
    model = ModelConfig.read(vars(args))
    if gib := model.spec.allocated_gib:
        free_memory().require(gib, "this replica")
    if model.role_notice:
        _log.info("%s", model.role_notice)
    settings = ReplicaSettings(
        model.spec,
        args.scheduler,
        listen,
        args.advertise,
        args.replica_id or new_replica_id(),
        credentials,
        args.stall_timeout,
        args.sleep_after,
        os.environ.get(LOCKS_VARIABLE, ""),
        ROLES.get(args.role, ROLE_UNSPECIFIED),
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
