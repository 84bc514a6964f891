"""Keeps the streams on which a model's replicas and supervisors follow its adapters, weights and SLO."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dpmesh import _errors
from dpmesh._tasks import wait_up_to
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._queueing.refusal import refusal
from dpmesh.scheduler._rpc.hearing import once_rejoined
from dpmesh.v1 import adapters_pb2 as pb
from dpmesh.v1.weights_pb2 import WeightsTrial

LOAD_LIMIT_S = 600.0  # which may include a download
SAVE_LIMIT_S = 5.0
_POLL_INTERVAL_S = 0.02
_REST_PER_REPLICA_S = 20e-6  # between two looks, each of which may cover every replica


@dataclass(eq=False)
class Follower:
    """One FollowAdapters call: the latest report of a replica or supervisor, and any trial for it."""

    report: pb.AdapterReport
    trial: pb.AdapterTrial | None = None
    weights_trial: WeightsTrial | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)  # with a trial


class Followers:
    """All such calls, oldest first."""

    def __init__(self, datastore: Datastore) -> None:
        self.all: dict[Follower, None] = {}
        self._datastore = datastore
        self._heard = asyncio.Event()

    def of(self, model: str) -> list[Follower]:
        return [each for each in self.all if each.report.held.model == model]

    def wake(self, model: str) -> None:
        for follower in self.of(model):
            follower.wake.set()

    def heard(self) -> None:
        self._heard.set()
        self._heard = asyncio.Event()

    async def model_named(self, name: str) -> str:
        """The own name of the model that answers to this one, once a new scheduler has heard its replicas."""
        datastore = self._datastore

        def has_follower() -> bool:
            endpoints = datastore.served(name or datastore.only_model()).endpoints
            return any(each.report.replica_id in endpoints for each in self.all)

        await once_rejoined(datastore, has_follower)
        name = name or datastore.only_model()
        if endpoint := next(iter(datastore.served(name).endpoints.values()), None):
            return endpoint.model
        if error := refusal(datastore, name):
            raise _errors.from_proto(error)
        return name

    async def until(self, condition: Callable[[], bool], limit_s: float = LOAD_LIMIT_S) -> None:
        """Returns when the condition holds or time runs out."""
        deadline = time.monotonic() + limit_s
        while not condition() and time.monotonic() < deadline:
            replicas = len(self._datastore.endpoints)
            await wait_up_to(self._heard, _POLL_INTERVAL_S * (1 + replicas / 50))
            await asyncio.sleep(_REST_PER_REPLICA_S * replicas)
