"""Looks at the fleet once a second, off the path of any assignment."""

import asyncio
import time

from dpmesh._net.transport import Context
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._monitoring.activity import Activity
from dpmesh.scheduler._monitoring.events import EventLog
from dpmesh.scheduler._monitoring.status import model_statuses, replica_statuses
from dpmesh.v1 import monitor_pb2 as pb

LOOK_INTERVAL_S = 1.0
_REPLICAS_PER_LOOK = 250  # a look holds up assignments, so a larger fleet gets them less often


class MonitorService:
    """The `dpmesh.v1.Monitor` service, which `dpctl top` and the dashboard read."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._activity = Activity(time.monotonic())
        self._events = EventLog(time.time())

    async def keep_looking(self) -> None:
        core = self._core
        while True:
            await asyncio.sleep(LOOK_INTERVAL_S * max(1, len(core.datastore.endpoints) / _REPLICAS_PER_LOOK))
            replicas, time_s = replica_statuses(core.datastore), time.time()
            self._events.look(replicas, core.queues, time_s)
            sample = self._activity.look(replicas, list(core.ttfts_s), time.monotonic())
            sample.time_s, sample.queued_requests = time_s, sum(map(len, core.queues.values()))
            core.ttfts_s.clear()

    async def GetOverview(self, request: pb.OverviewRequest, context: Context) -> pb.Overview:
        return pb.Overview(
            time_s=time.time(),
            models=model_statuses(self._core.datastore, self._core.queues),
            replicas=map(self._activity.of, replica_statuses(self._core.datastore)),
            samples=self._activity.samples,
            events=self._events.recent,
        )
