"""Looks at the fleet once a second, off the path of any assignment."""

import asyncio
import time

from dpmesh._net.transport import Context
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._monitoring.activity import Activity
from dpmesh.scheduler._monitoring.events import EventLog
from dpmesh.scheduler._monitoring.losses import Losses
from dpmesh.scheduler._monitoring.scrapes import ScrapeClaims
from dpmesh.scheduler._monitoring.status import model_statuses, replica_statuses
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import monitor_pb2 as pb
from dpmesh.v1.spec_pb2 import ModelSpec

LOOK_INTERVAL_S = 1.0
_REPLICAS_PER_LOOK = 250  # a look holds up assignments, so a larger fleet gets them less often


class MonitorService:
    """The `dpmesh.v1.Monitor` service, which `dpctl top` and the dashboard read."""

    def __init__(self, core: Core, store: SpecStore) -> None:
        self._core, self._store = core, store
        self._losses, self._scrapes = Losses(), ScrapeClaims()
        self._activity = Activity(time.monotonic())
        self._events = EventLog(time.time())

    async def keep_looking(self) -> None:
        core = self._core
        while True:
            await asyncio.sleep(LOOK_INTERVAL_S * max(1, len(core.datastore.endpoints) / _REPLICAS_PER_LOOK))
            replicas, time_s = replica_statuses(core.datastore), time.time()
            if not core.datastore.settling:  # the fleet's leaving and rejoining is this scheduler's own doing
                self._losses.look(replicas, core.datastore.endpoints, time.monotonic())
                self._events.look(replicas, core.queues, time_s, {info.id for info in self._losses.lost})
            sample = self._activity.look(replicas, list(core.outcomes.ttfts_s), time.monotonic())
            sample.time_s, sample.queued_requests = time_s, sum(map(len, core.queues.values()))
            core.outcomes.ttfts_s.clear()

    async def GetOverview(self, request: pb.OverviewRequest, context: Context) -> pb.Overview:
        datastore = self._core.datastore
        return pb.Overview(
            time_s=time.time(),
            models=model_statuses(datastore, self._core.queues),
            replicas=map(self._activity.of, replica_statuses(datastore)),
            samples=self._activity.samples,
            events=self._events.recent,
            lost=(info for info in self._losses.lost if info.id not in datastore.endpoints),
            rolling_out=(spec.name for spec in self._store.all(ModelSpec) if spec.HasField("previous")),
            settling=datastore.settling,
        )

    async def ClaimScrape(self, request: pb.ScrapeClaim, context: Context) -> pb.ScrapeGrant:
        return pb.ScrapeGrant(granted=self._scrapes.claim(request.scraper, request.target))
