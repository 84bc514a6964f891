"""Replicas that exist only as heartbeats and a supervisor's report, so that a test can have hundreds."""

import math
from contextlib import asynccontextmanager
from unittest.mock import patch

from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh._net.transport import channel
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import ApiKey, SupervisorMessage
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub
from tests.support.waiting import until

TOKEN, KEY = "the-mesh-token", "a-callers-key"
MARKUP = "<img src=x onerror=alert(1)>[red]:smile:"
HOSTILE = f"{MARKUP}\x1b]0;owned\x07\x9b2J\u202e"
HOSTILE_AS_TEXT = MARKUP + r"\x1b]0;owned\x07\x9b2J\u202e"
CAPACITY = fleet.Capacity(max_num_seqs=100, max_num_batched_tokens=8192, total_blocks=1000, kv_tokens=16_000)


def closed():
    return Gate(Credentials(TOKEN), [ApiKey(digest=digest(KEY), max_requests=100)])


def ready(name, *, model="m", host="h", running=0, **load):
    info = fleet.ReplicaInfo(
        id=name, incarnation=1, host=host, models=[model], engine="sim", capacity=CAPACITY
    )
    load = fleet.Load(**{"running": running, "seq_headroom": 100 - running, "free_blocks": 1000, **load})
    return fleet.ReplicaStatus(info=info, state=fleet.REPLICA_STATE_READY, load=load)


def crashed(name, error, *, model="m", host="h"):
    info = fleet.ReplicaInfo(id=name, host=host, models=[model], engine="sim")
    return fleet.ReplicaStatus(info=info, state=fleet.REPLICA_STATE_CRASH_LOOP, restarts=5, last_error=error)


def large():
    """200 replicas on 25 hosts, of which one is broken and one is by far the busiest."""
    names = [(f"gpu-node-{n // 8:03}-9f3c-{n % 8}", f"gpu-node-{n // 8:03}") for n in range(200)]
    replicas = [
        ready(name, host=host, running=n % 50, queued_tokens=1234) for n, (name, host) in enumerate(names)
    ]
    replicas[150] = crashed(names[150][0], "CUDA out of memory\n  the log's end", host=names[150][1])
    replicas[170].load.seq_headroom = 0
    return replicas


@asynccontextmanager
async def posing(mesh, replicas):
    """Each is heard of once, and never expires."""

    async def listed():
        return {r.info.id for r in await mesh.caller.client.replicas()} >= {r.info.id for r in replicas}

    live = [replica for replica in replicas if replica.info.incarnation]
    report = {"supervisor_id": 1, "replicas": [replica for replica in replicas if replica not in live]}
    with patch.multiple(
        "dpmesh.scheduler._fleet.datastore", SILENCE_LIMIT_S=math.inf, REPORT_LIFETIME_S=math.inf
    ):
        async with channel(str(mesh.scheduler), mesh.credentials) as connection:
            supervisor, calls = OperationsStub(connection).Supervise(), []
            await supervisor.write(SupervisorMessage(report=report))
            for r in live:
                calls.append(SchedulerStub(connection).Heartbeat())
                await calls[-1].write(HeartbeatRequest(sequence=1, info=r.info, state=r.state, load=r.load))
            await until(listed)
            yield
