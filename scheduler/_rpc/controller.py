"""Keeps each model's desired state: it takes operators' changes, and sends supervisors their plans."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from difflib import get_close_matches

from dpmesh._config.slo import as_flags
from dpmesh._errors import MeshError
from dpmesh._slo import Verdict
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._fleet.datastore import REPORT_LIFETIME_S
from dpmesh.scheduler._monitoring.attainment import Attainment
from dpmesh.scheduler._rpc.hearing import Hearing
from dpmesh.scheduler._scaling.changes import check_changeable, restated, rolled, scaled
from dpmesh.scheduler._scaling.desired import DesiredModel
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.spec_pb2 import ModelSpec, SloSpec

_log = logging.getLogger(__name__)
_REVIEW_INTERVAL_S = 0.2
_LARGE_POOL = 32  # past this many replicas, reviews are spaced out to keep their cost level
_REST_PER_REPLICA_S = 0.002
_LONGEST_REST_S = 2.0  # a new supervisor waits 3 s for its first plan
_POLL_INTERVAL_S = 0.02
_HANDOVER_LIMIT_S = 5.0
Send = Callable[[pb.ModelPlan], None]


@dataclass
class _LastReport:
    """What one supervisor last said of its models, and how to send it a plan."""

    send: Send
    models: dict[str, pb.ModelReport]
    silent_s: float = 0.0  # counted in turns of the loop, so that a pause of the scheduler loses nobody


class Controller:
    """Reviews each model a few times a second, and at once when a supervisor or an operator speaks."""

    def __init__(
        self, core: Core, store: SpecStore, start_drain: Callable[[str], None], hearing: Hearing
    ) -> None:
        self._core, self._store = core, store
        self._start_drain = start_drain
        self._models: dict[str, DesiredModel] = {}
        self._attainments = defaultdict[str, Attainment](Attainment)
        self._stated_slos: dict[str, dict[str, float]] = {}
        self._links: dict[int, _LastReport] = {}
        self._hearing = hearing

    async def keep_reviewing(self) -> None:
        while True:
            for supervisor_id, link in list(self._links.items()):
                link.silent_s += _REVIEW_INTERVAL_S
                if link.silent_s > REPORT_LIFETIME_S:
                    for name in self._links.pop(supervisor_id).models:
                        self._models[name].forget(supervisor_id)
            self._review_all()
            await asyncio.sleep(_REVIEW_INTERVAL_S)

    def hear(self, report: pb.SupervisorReport, send: Send) -> None:
        """Takes in a supervisor's report. `send` is the same for each report of one stream."""
        key, models = report.supervisor_id, {model.plan.spec.name: model for model in report.models}
        old = self._links.get(key, _LastReport(send, {}))
        self._links[key] = _LastReport(send, models)
        reconnected = old.send != send
        news = [n for n in old.models | models if reconnected or old.models.get(n) != models.get(n)]
        for name in news:
            if name in models:
                self._model(name).hear(key, models[name], reconnected=reconnected)
            else:
                self._models[name].forget(key)
        self._review(news)

    async def progress(self, name: str) -> pb.ModelProgress:
        return (await self._find(name)).progress

    async def scale(self, request: pb.ScaleRequest) -> pb.ModelProgress:
        model, spec = await self._to_change(request.model)
        return await self._change(model, scaled(spec, model.progress, request))

    async def rollout(self, request: pb.RolloutRequest) -> pb.ModelProgress:
        model, spec = await self._to_change(request.model)
        return await self._change(model, rolled(spec, request))

    async def set_slo(self, request: pb.SetSloRequest) -> tuple[SloSpec, pb.ModelProgress]:
        model = await self._find(request.model)
        spec = restated(self._store.draft(SloSpec, request.model, time.time_ns()), request)
        self._store.offer(spec)
        self._review([request.model])
        return spec, copy(model.progress)

    async def _find(self, name: str) -> DesiredModel:
        """Finds a model once the supervisors have had time to reconnect, since one may hold a later spec."""
        await self._hearing.until_settled()
        self._review_all()
        if name not in (known := self._core.datastore.desired):
            owners = [model for model, status in known.items() if name in status.aliases]
            close = ", ".join(map(repr, owners or get_close_matches(name[:100], known, 5, cutoff=0)))
            advice = f"it is another name of {close}" if owners else f"the mesh has {close or 'none'}"
            raise MeshError(reasons.MODEL_NOT_FOUND, f"no model has the name {name[:100]!r}; {advice}")
        return self._models[name]

    async def _to_change(self, name: str) -> tuple[DesiredModel, ModelSpec]:
        model = await self._find(name)
        check_changeable(model.progress, self._core.datastore.endpoints)
        return model, self._store.draft(ModelSpec, name, time.time_ns())

    async def _change(self, model: DesiredModel, spec: ModelSpec) -> pb.ModelProgress:
        self._store.offer(spec)
        self._review([spec.name])
        give_up_at = time.monotonic() + _HANDOVER_LIMIT_S
        while not model.is_held and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL_S)
        model.progress.unsaved = not model.is_saved  # a large pool may not have been reviewed since
        return model.progress

    def _model(self, name: str) -> DesiredModel:
        if name not in self._models:
            self._models[name] = DesiredModel(name, self._store, self._core.datastore, self._core.queues)
        return self._models[name]

    def _restate(self, name: str) -> bool:
        """Gives the core the model's stated SLO, and returns whether that has changed."""
        stated = self._models[name].restate_slo(self._core.settings.slo.stated)
        if (before := self._stated_slos.get(name)) == stated:
            return False
        self._stated_slos[name] = stated
        self._core.datastore.set_slos(self._stated_slos)
        if before or stated:
            _log.info("the SLO of %r is %s", name, as_flags(stated) or "the default")
        return True

    def _review_all(self) -> None:
        datastore = self._core.datastore
        live = set(datastore.pools)
        live.update(name for link in self._links.values() for name in link.models)
        for name in self._models.keys() - live:  # the store keeps its spec, for a host that is rebooting
            datastore.desired.pop(name, None)
            del self._models[name]
            self._attainments.pop(name, None)
            self._stated_slos.pop(name, None)
        self._review(live)
        for key in [key for key in self._core.outcomes.verdicts if key[0] not in live]:
            del self._core.outcomes.verdicts[key]

    def _review(self, names: Iterable[str]) -> None:
        datastore, now = self._core.datastore, time.monotonic()
        for name in names:
            model = self._model(name)
            is_restated = self._restate(name)
            before, size = model.progress, len(datastore.endpoints_of(name))
            recent = now - model.reviewed_at < min(_LONGEST_REST_S, size * _REST_PER_REPLICA_S)
            if (
                size > _LARGE_POOL
                and recent
                and before.spec.version == model.spec.version
                and not is_restated
            ):
                continue
            verdicts = +Counter({each: self._core.outcomes.verdicts.pop((name, each), 0) for each in Verdict})
            for supervisor_id, plan in model.review(now, verdicts, settling=self._hearing.settling).items():
                self._links[supervisor_id].send(plan)
            self._attainments[name].note(verdicts, self._stated_slos[name], now)
            self._attainments[name].fill(model.status.slo)
            model.progress.slo.CopyFrom(model.status.slo)
            for replica_id in model.to_drain:
                self._start_drain(replica_id)
            datastore.desired[name] = model.status
            if not model.progress.supervisors and not datastore.endpoints_of(name):
                del datastore.desired[name]
            _log_changes(before, model.progress)
        holding = (status for name, status in datastore.desired.items() if self._models[name].holds_requests)
        datastore.awaited = {name for status in holding for name in (status.model, *status.aliases)}


def _log_changes(before: pb.ModelProgress, after: pb.ModelProgress) -> None:
    name, error = after.spec.name, after.spec.rollout_error
    if after.supervisors and before.wanted_replicas != after.wanted_replicas:
        _log.info("model %r wants %d replica(s)", name, after.wanted_replicas)
    if before.spec.HasField("previous") != after.spec.HasField("previous"):
        outcome = f"is rolled back: {error!r}" if error else "is complete"
        _log.info("the rollout of %r %s", name, "begins" if after.spec.HasField("previous") else outcome)
