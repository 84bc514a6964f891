"""Sends operators' changes of LoRA adapters out to the replicas, and gathers the outcomes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from dpmesh import _errors
from dpmesh._errors import MeshError, invalid
from dpmesh._net.relay import answer_relay
from dpmesh._net.transport import Context
from dpmesh._requests import new_id
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._monitoring.status import replica_statuses
from dpmesh.scheduler._queueing.refusal import refusal
from dpmesh.scheduler._rpc.hearing import once_rejoined
from dpmesh.scheduler._scaling.catalog import Catalog
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import adapters_pb2 as pb
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.spec_pb2 import SloSpec

MAX_ADAPTERS = 1024  # of one model
MAX_NAME_CHARS, MAX_SOURCE_CHARS = 256, 1024
LOAD_LIMIT_S = 600.0  # which may include a download
_SAVE_LIMIT_S = 5.0
_POLL_INTERVAL_S = 0.02


@dataclass(eq=False)
class _Follower:
    """One FollowAdapters call: the latest report of a replica or supervisor, and any trial load for it."""

    report: pb.AdapterReport
    trial: pb.AdapterTrial | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    busy: asyncio.Lock = field(default_factory=asyncio.Lock)  # with a trial


class AdaptersService:
    """The `dpmesh.v1.Adapters` service. One replica tries a new adapter before the others are told.

    Its streams reach every replica and supervisor of a model, so they carry the changes to its SLO too.
    """

    def __init__(self, datastore: Datastore, store: SpecStore) -> None:
        self._datastore, self._store = datastore, store
        self._catalog = Catalog(datastore, store)
        self._followers: dict[_Follower, None] = {}  # oldest first

    async def ListAdapters(self, request: object, context: Context) -> pb.ListAdaptersResponse:
        return pb.ListAdaptersResponse(adapters=self._catalog.statuses())

    async def AddAdapter(self, request: pb.AddAdapterRequest, context: Context) -> pb.AdapterStatus:
        def has_follower() -> bool:
            endpoints = self._datastore.served(request.model or self._datastore.only_model()).endpoints
            return any(each.report.replica_id in endpoints for each in self._followers)

        await once_rejoined(self._datastore, has_follower)
        model = self._base(request.model)
        self._check(model, request)
        adapter = await self._try(model, pb.Adapter(name=request.name, source=request.source))
        self._check(model, request)  # again, since a trial takes time
        self._change(model, adapter.name, adapter)

        def status() -> pb.AdapterStatus:
            return self._catalog.find(adapter.name) or pb.AdapterStatus(adapter=adapter, model=model)

        await self._until(lambda: not any(map(self._is_loaded, status().loading)))
        return await self._once_saved(status())

    async def RemoveAdapter(self, request: pb.RemoveAdapterRequest, context: Context) -> pb.AdapterStatus:
        name = request.name
        status = await once_rejoined(self._datastore, lambda: self._catalog.find(name))
        if status is None:
            message = f"there is no adapter {name[:100]!r}; see `dpctl lora list`"
            raise MeshError(reasons.MODEL_NOT_FOUND, message)
        if not status.adapter.source:
            raise _from_a_flag(name)
        self._change(status.model, name, None)
        await self._until(lambda: name in self._datastore.bases or not self._datastore.served(name).endpoints)
        return await self._once_saved(pb.AdapterStatus(adapter=status.adapter, model=status.model))

    async def _once_saved(self, status: pb.AdapterStatus) -> pb.AdapterStatus:
        """Waits for the supervisors that keep a state folder, and notes if none has the change."""
        serial = self._catalog.desired(status.model).serial

        def saved() -> list[bool]:
            reports = (each.report for each in self._followers if each.report.held.model == status.model)
            return [report.held.serial >= serial for report in reports if report.saved]

        await self._until(lambda: all(saved()), _SAVE_LIMIT_S)
        status.unsaved = not any(saved())
        return status

    async def spread_slo(self, spec: SloSpec) -> bool:
        """Waits until the model's followers hold this change, and returns whether any has saved it."""

        def reports() -> list[pb.AdapterReport]:
            return [each.report for each in self._followers if each.report.slo.model == spec.model]

        self._wake(spec.model)
        await self._until(lambda: all(each.slo.version >= spec.version for each in reports()), _SAVE_LIMIT_S)
        return any(each.saved and each.slo.version >= spec.version for each in reports())

    async def FollowAdapters(self, reports: AsyncIterator[pb.AdapterReport], context: Context) -> None:
        reports = aiter(reports)
        follower = _Follower(await anext(reports, pb.AdapterReport()))
        if not (model := follower.report.held.model):
            raise invalid("a report must name its model")

        def hear(report: pb.AdapterReport) -> None:
            follower.report = report
            has_newer_slo = report.slo.model == model and self._store.offer(report.slo)
            if self._catalog.hear(report) or has_newer_slo:
                self._wake(report.held.model)

        def order() -> pb.AdapterOrder:
            slo = self._store.get(SloSpec, model)
            return pb.AdapterOrder(wanted=self._catalog.desired(model), trial=follower.trial, slo=slo)

        self._followers[follower] = None
        follower.wake.set()
        try:
            hear(follower.report)
            await answer_relay(context, reports, hear, order, follower.wake)
        finally:
            del self._followers[follower]
            self._catalog.left(follower.report)

    def _base(self, name: str) -> str:
        name = name or self._datastore.only_model()
        if endpoint := next(iter(self._datastore.served(name).endpoints.values()), None):
            return endpoint.model
        if error := refusal(self._datastore, name):
            raise _errors.from_proto(error)
        return name

    def _check(self, model: str, request: pb.AddAdapterRequest) -> None:
        name = request.name
        for what, text, limit in ("name", name, MAX_NAME_CHARS), ("source", request.source, MAX_SOURCE_CHARS):
            if not (0 < len(text) <= limit and text.isprintable()):
                raise invalid(f"an adapter's {what} must be from 1 to {limit} printable characters")
        if known := self._catalog.find(name):
            if not known.adapter.source:
                raise _from_a_flag(name)
            if known.model != model:
                raise invalid(f"{name!r} is already an adapter of {known.model!r}; choose another name")
        elif name in self._datastore.desired or any(
            name in s.info.models for s in replica_statuses(self._datastore)
        ):
            raise invalid(f"{name!r} is the name of a model; choose another for the adapter")
        elif len(self._catalog.desired(model).adapters) >= MAX_ADAPTERS:
            raise invalid(f"{model!r} has {MAX_ADAPTERS} adapters, which is the limit")

    async def _try(self, model: str, adapter: pb.Adapter) -> pb.Adapter:
        """Has one replica load the adapter, and returns the adapter with its version."""
        loaded = [m for m in self._datastore.endpoints_of(model).values() if m.info.HasField("capacity")]
        able = {endpoint.id: endpoint for endpoint in loaded if endpoint.info.capacity.max_loras}
        if loaded and not able:
            raise invalid(f"the replicas of {model!r} take no adapters: start them with --enable-lora")

        def unfitness(follower: _Follower) -> tuple[bool, bool, bool]:
            report = follower.report
            return not able[report.replica_id].ready, not report.settled, follower.busy.locked()

        if not (followers := [each for each in self._followers if each.report.replica_id in able]):
            problem = f"model {model!r} has no loaded replica to try the adapter on"
            raise MeshError(reasons.NO_REPLICA, f"{problem}; see `dpctl replicas list`")
        follower = min(followers, key=unfitness)
        async with follower.busy:
            trial = follower.trial = pb.AdapterTrial(id=new_id(), adapter=adapter)
            follower.wake.set()
            try:
                await self._until(
                    lambda: follower.report.trial.id == trial.id or follower not in self._followers
                )
            finally:
                follower.trial = None
        outcome, where = follower.report.trial, f"replica {follower.report.replica_id}"
        if outcome.id != trial.id:
            message = f"{where} was lost, or took over {LOAD_LIMIT_S:g} s, while it loaded {adapter.name!r}"
            raise MeshError(reasons.REPLICA_LOST, message)
        if outcome.error:
            raise invalid(f"adapter {adapter.name!r} does not load on {where}: {outcome.error}")
        return outcome.adapter

    def _is_loaded(self, replica_id: str) -> bool:
        return self._datastore.endpoints[replica_id].info.HasField("capacity")

    def _change(self, model: str, name: str, adapter: pb.Adapter | None) -> None:
        self._catalog.change(model, name, adapter, time.time_ns())
        self._wake(model)

    def _wake(self, model: str) -> None:
        for follower in self._followers:
            if follower.report.held.model == model:
                follower.wake.set()

    async def _until(self, condition: Callable[[], bool], limit_s: float = 0) -> None:
        """Polls until the condition holds or time runs out. A condition may look at every replica."""
        deadline = time.monotonic() + (limit_s or LOAD_LIMIT_S)
        while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S * (1 + len(self._datastore.endpoints) / 50))


def _from_a_flag(name: str) -> MeshError:
    return invalid(f"adapter {name!r} comes from --lora-modules, so only new flags can change it")
