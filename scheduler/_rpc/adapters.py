"""Sends operators' changes of LoRA adapters out to the replicas, and gathers the outcomes."""

import time
from collections.abc import AsyncIterator

from dpmesh._errors import MeshError, invalid
from dpmesh._net.relay import answer_relay
from dpmesh._net.transport import Context
from dpmesh._requests import new_id
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._monitoring.status import replica_statuses
from dpmesh.scheduler._rpc.followers import LOAD_LIMIT_S, SAVE_LIMIT_S, Follower, Followers
from dpmesh.scheduler._rpc.hearing import once_rejoined
from dpmesh.scheduler._rpc.weights import take_weights
from dpmesh.scheduler._scaling.catalog import Catalog
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import adapters_pb2 as pb
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.spec_pb2 import SloSpec
from dpmesh.v1.weights_pb2 import WeightsSpec

MAX_ADAPTERS = 1024  # of one model
MAX_NAME_CHARS, MAX_SOURCE_CHARS = 256, 1024


class AdaptersService:
    """The `dpmesh.v1.Adapters` service. One replica tries a new adapter before the others are told.

    Its streams reach every replica and supervisor of a model, so they carry its SLO and its weights too.
    """

    def __init__(self, datastore: Datastore, store: SpecStore, followers: Followers) -> None:
        self._datastore, self._store = datastore, store
        self._catalog = Catalog(datastore, store)
        self._followers = followers

    async def ListAdapters(self, request: object, context: Context) -> pb.ListAdaptersResponse:
        return pb.ListAdaptersResponse(adapters=self._catalog.statuses())

    async def AddAdapter(self, request: pb.AddAdapterRequest, context: Context) -> pb.AdapterStatus:
        model = await self._followers.model_named(request.model)
        self._check(model, request)
        adapter = await self._try(model, pb.Adapter(name=request.name, source=request.source))
        self._check(model, request)  # again, since a trial takes time
        self._change(model, adapter.name, adapter)

        def status() -> pb.AdapterStatus:
            return self._catalog.find(adapter.name) or pb.AdapterStatus(adapter=adapter, model=model)

        await self._followers.until(lambda: not any(map(self._is_loaded, status().loading)))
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
        await self._followers.until(
            lambda: name in self._datastore.bases or not self._datastore.served(name).endpoints
        )
        return await self._once_saved(pb.AdapterStatus(adapter=status.adapter, model=status.model))

    async def _once_saved(self, status: pb.AdapterStatus) -> pb.AdapterStatus:
        """Waits for the supervisors that keep a state folder, and notes if none has the change."""
        serial = self._catalog.desired(status.model).serial

        def saved() -> list[bool]:
            reports = (each.report for each in self._followers.of(status.model))
            return [report.held.serial >= serial for report in reports if report.saved]

        await self._followers.until(lambda: all(saved()), SAVE_LIMIT_S)
        status.unsaved = not any(saved())
        return status

    async def spread_slo(self, spec: SloSpec) -> bool:
        """Waits until the model's followers hold this change, and returns whether any has saved it."""

        def reports() -> list[pb.AdapterReport]:
            return [each.report for each in self._followers.all if each.report.slo.model == spec.model]

        self._followers.wake(spec.model)
        await self._followers.until(
            lambda: all(each.slo.version >= spec.version for each in reports()), SAVE_LIMIT_S
        )
        return any(each.saved and each.slo.version >= spec.version for each in reports())

    async def FollowAdapters(self, reports: AsyncIterator[pb.AdapterReport], context: Context) -> None:
        reports = aiter(reports)
        follower = Follower(await anext(reports, pb.AdapterReport()))
        if not (model := follower.report.held.model):
            raise invalid("a report must name its model")

        def hear(report: pb.AdapterReport) -> None:
            follower.report = report
            self._datastore.weights_errors[report.replica_id] = report.progress.error
            has_newer_slo = report.slo.model == model and self._store.offer(report.slo)
            has_weights = report.weights.model == model
            has_newer_weights = has_weights and take_weights(self._datastore, self._store, report.weights)
            if self._catalog.hear(report) or has_newer_slo or has_newer_weights:
                self._followers.wake(report.held.model)
            self._followers.heard()

        def order() -> pb.AdapterOrder:
            return pb.AdapterOrder(
                wanted=self._catalog.desired(model),
                trial=follower.trial,
                slo=self._store.get(SloSpec, model),
                weights=self._store.get(WeightsSpec, model),
                weights_trial=follower.weights_trial,
            )

        self._followers.all[follower] = None
        follower.wake.set()
        try:
            hear(follower.report)
            await answer_relay(context, reports, hear, order, follower.wake)
        finally:
            del self._followers.all[follower]
            self._datastore.weights_errors.pop(follower.report.replica_id, None)
            self._catalog.left(follower.report)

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

        def unfitness(follower: Follower) -> tuple[bool, bool, bool]:
            report = follower.report
            return not able[report.replica_id].ready, not report.settled, follower.busy.locked()

        if not (followers := [each for each in self._followers.all if each.report.replica_id in able]):
            problem = f"model {model!r} has no loaded replica to try the adapter on"
            raise MeshError(reasons.NO_REPLICA, f"{problem}; see `dpctl replicas list`")
        follower = min(followers, key=unfitness)
        async with follower.busy:
            trial = follower.trial = pb.AdapterTrial(id=new_id(), adapter=adapter)
            follower.wake.set()
            try:
                await self._followers.until(
                    lambda: follower.report.trial.id == trial.id or follower not in self._followers.all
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
        self._followers.wake(model)


def _from_a_flag(name: str) -> MeshError:
    return invalid(f"adapter {name!r} comes from --lora-modules, so only new flags can change it")
