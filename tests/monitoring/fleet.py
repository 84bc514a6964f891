"""Replicas that exist only as heartbeats and a supervisor's report, so that a test can have hundreds."""

import asyncio
from contextlib import asynccontextmanager
from itertools import count

from dpmesh._tasks import background
from dpmesh._transport import channel
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import SupervisorMessage
from dpmesh.v1.operations_pb2_grpc import OperationsStub
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)>[red]:smile:"
HOSTILE = f"{MARKUP}\x1b]0;owned\x07\x9b2J\u202e"
HOSTILE_AS_TEXT = MARKUP + r"\x1b]0;owned\x07\x9b2J\u202e"
CAPACITY = fleet.Capacity(max_num_seqs=100, max_num_batched_tokens=8192, total_blocks=1000, kv_tokens=16_000)


def ready(name, *, model="m", host="h", running=0, **load):
    info = fleet.ReplicaInfo(id=name, incarnation=1, host=host, models=[model], engine="sim", capacity=CAPACITY)
    load = fleet.Load(**{"running": running, "seq_headroom": 100 - running, "free_blocks": 1000, **load})
    return fleet.ReplicaStatus(info=info, state=fleet.REPLICA_STATE_READY, load=load)


def crashed(name, error, *, model="m", host="h"):
    info = fleet.ReplicaInfo(id=name, host=host, models=[model], engine="sim")
    return fleet.ReplicaStatus(info=info, state=fleet.REPLICA_STATE_CRASH_LOOP, restarts=5, last_error=error)


def large():
    """200 replicas on 25 hosts, of which one is broken and one is by far the busiest."""
    names = [(f"gpu-node-{n // 8:03}-9f3c-{n % 8}", f"gpu-node-{n // 8:03}") for n in range(200)]
    replicas = [ready(name, host=host, running=n % 50, queued_tokens=1234) for n, (name, host) in enumerate(names)]
    replicas[150] = crashed(names[150][0], "CUDA out of memory\n  the log's end", host=names[150][1])
    replicas[170].load.seq_headroom = 0
    return replicas


@asynccontextmanager
async def posing(mesh, replicas):
    """Changes to `replicas` reach the scheduler with the next heartbeat."""

    async def keep_reporting(connection):
        live = [(r, SchedulerStub(connection).Heartbeat()) for r in replicas if r.info.incarnation]
        supervisor = OperationsStub(connection).Supervise()
        report = {"supervisor_id": 1, "replicas": [r for r in replicas if not r.info.incarnation]}
        for sequence in count(1):
            await supervisor.write(SupervisorMessage(report=report))
            for r, call in live:
                info = r.info if sequence == 1 else None
                await call.write(HeartbeatRequest(sequence=sequence, info=info, state=r.state, load=r.load))
            await asyncio.sleep(0.5)

    async def listed():
        return {r.info.id for r in await mesh.caller.client.replicas()} >= {r.info.id for r in replicas}

    async with channel(str(mesh.scheduler), mesh.credentials) as connection:
        async with background(keep_reporting(connection)):
            await until(listed)
            yield
