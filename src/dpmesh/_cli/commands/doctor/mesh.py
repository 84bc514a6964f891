"""Checks that this host can use the running mesh: the token, the scheduler and each replica."""

import asyncio
import os
import shlex
import stat
from collections.abc import Iterator, Sequence

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from dpmesh._cli.commands.doctor.finding import Finding
from dpmesh._errors import MeshError, no_scheduler
from dpmesh._lifecycle import DOZING, FAULTY, READY, RESTARTING, UNREACHABLE, UNRESPONSIVE
from dpmesh._net import transport
from dpmesh._net.credentials import Credentials
from dpmesh.client._health import Sight, judge, state_name
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.monitor_pb2 import Overview

_DIAL_LIMIT_S = 5.0
_DIALS_AT_ONCE = 128
_SHORT_TOKEN_CHARS = 16
_ROUTE_FIX = (
    "open that port to this host, or give the replica's `dpctl up` an --advertise HOST that others reach"
)
_READ_LOG = "read `dpctl replicas logs {id}`, and remove the cause"
_FIXES = {
    UNRESPONSIVE: "check its host, or run `dpctl replicas restart {id}`",
    UNREACHABLE: _ROUTE_FIX.replace("this host", "the scheduler"),
}
_LACKS = {
    fleet.CONTINUATION_NONE: "cannot continue a stream that another replica began",
    fleet.CONTINUATION_PLAIN: "cannot continue an answer that has a grammar, a penalty or a thinking budget",
}


def is_refusal(error: MeshError | None) -> bool:
    return error is not None and error.reason in (reasons.UNAUTHENTICATED, reasons.FORBIDDEN)


def token(credentials: Credentials, file: str | None, error: MeshError | None) -> Finding:
    """`error` is what the scheduler said to a call with these credentials."""
    if is_refusal(error):
        fix = "set DPCTL_TOKEN or --token-file to the token that the scheduler was started with"
        return Finding("token", "fail", f"the scheduler refuses: {error}", fix)
    if not credentials.token:
        return Finding("token", "ok", "none; only a mesh beyond loopback needs one")
    if file and (mode := os.stat(file).st_mode) & stat.S_IROTH and stat.S_ISREG(mode):
        return Finding("token", "warn", f"every user can read {file}", f"run `chmod 600 {shlex.quote(file)}`")
    if len(credentials.token) < _SHORT_TOKEN_CHARS:
        fix = "make one with `openssl rand -hex 32`, and restart the mesh with it"
        return Finding("token", "warn", "it is short enough to guess", fix)
    return Finding("token", "ok", "set" if error else "the scheduler accepts it")


def scheduler(address: str, error: MeshError | None, *, expected: bool) -> Finding:
    if error is None or is_refusal(error):
        return Finding("scheduler", "ok", f"it answers at {address}")
    if not expected and str(error) == str(no_scheduler(address)):  # or else something is there
        return Finding("scheduler", "skip", f"no mesh runs at {address}")
    fix = "check that it runs, that its --listen is not loopback if it is on another host, and the firewall"
    return Finding("scheduler", "fail", str(error), fix)


async def replicas(found: Sequence[fleet.ReplicaStatus], credentials: Credentials) -> list[Finding]:
    if not found:
        fix = "start some with `dpctl up MODEL --join HOST:PORT`, or with `dpctl scale`"
        return [Finding("replicas", "warn", "the mesh has none", fix)]
    turn = asyncio.Semaphore(_DIALS_AT_ONCE)

    async def check(replica: fleet.ReplicaStatus) -> Finding | None:
        async with turn:
            return _bad_state(replica) or await _dial(replica.info, credentials)

    faults = list(filter(None, await asyncio.gather(*map(check, found))))
    ready = sum(replica.state in (READY, DOZING) for replica in found)
    dialled = sum(bool(replica.info.address) for replica in found)
    well = Finding("replicas", "ok", f"{ready} of {len(found)} ready; this host reaches {dialled}")
    return [*(faults or [well]), *_continuation(found)]


def _continuation(found: Sequence[fleet.ReplicaStatus]) -> Iterator[Finding]:
    for ability, lack in _LACKS.items():
        if ids := [each.info.id for each in found if each.info.capacity.continuation == ability]:
            others = f" and {len(ids) - 1} more" * (len(ids) > 1)
            fix = (
                "use a supported vLLM, and derive any --scheduler-cls from vLLM's; the replica's log has more"
            )
            yield Finding("continuation", "warn", f"{ids[0]}{others} {lack}", fix)


def fleet_health(overview: Overview) -> Iterator[Finding]:
    """The problems that no one replica's state shows."""
    for problem in judge(Sight(overview)).problems:
        if problem.reason == "mixed_weights":
            fix = "give the other weights a --name of their own, or change them all with `dpctl rollout`"
            yield Finding("weights", "warn", problem.detail, fix)
        elif problem.reason == "slo_unattainable":
            fix = "relax it with `dpctl slo`, or use faster GPUs; more replicas will not help"
            yield Finding("slo", "warn", problem.detail, fix)
        elif problem.reason == "slo_missed":
            yield Finding("slo", "warn", problem.text, "add replicas with `dpctl scale`, or see `dpctl slo`")
        elif problem.reason == "replica_lost":
            yield Finding("replicas", "warn", problem.text, "check the host, and start its replicas again")


def _bad_state(replica: fleet.ReplicaStatus) -> Finding | None:
    if replica.waiting_for:
        detail = f"{replica.info.id} is waiting for {replica.waiting_for}"
        return Finding("replicas", "warn", detail, "provide that, or ask for fewer with `dpctl scale`")
    if replica.state not in FAULTY or replica.state == RESTARTING:
        return None
    info, cause = replica.info, replica.last_error.partition("\n")[0]
    detail = f"{info.id} is {state_name(replica.state)}"
    if replica.state == UNREACHABLE:
        detail += f" at {info.address}"
    elif cause:
        detail += f": {cause}"
    fix = _FIXES.get(replica.state, _READ_LOG).format(id=shlex.quote(info.id))
    if info.engine == "attached" and not info.address:
        detail, fix = f"{info.id} is away: {cause}", "start that `vllm serve` again"
    return Finding("replicas", "fail", detail, fix)


async def _dial(info: fleet.ReplicaInfo, credentials: Credentials) -> Finding | None:
    """Clients send requests straight to replicas, so it is not enough that the scheduler reaches them."""
    if not info.address:
        return None
    async with transport.channel(info.address, credentials) as channel:
        try:
            await HealthStub(channel).Check(HealthCheckRequest(), timeout=_DIAL_LIMIT_S)  # type: ignore[attr-defined]
        except grpc.aio.AioRpcError:
            fix = f"if its process and its host are well, {_ROUTE_FIX}"
            fix += "; check --tls-name too" if credentials.tls else ""
            return Finding("replicas", "fail", f"this host cannot reach {info.id} at {info.address}", fix)
    return None
