"""Plans how one model reaches its desired state: reports go in, and a plan for each supervisor comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dpmesh._config import slo
from dpmesh._lifecycle import (
    COMING,
    HOLDS_WEIGHTS,
    IN_DRAIN,
    LOADING,
    PAUSED,
    PENDING,
    READY,
    RESTING,
    STOPPABLE,
)
from dpmesh._limits import MAX_REPLICAS
from dpmesh._slo import Verdict
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.scheduler._scaling.autoscale import Autoscaler
from dpmesh.scheduler._scaling.objective import Objective
from dpmesh.scheduler._scaling.reading import LoadReader, unit_of
from dpmesh.scheduler._scaling.rollout import Part, Rollout, is_rolling
from dpmesh.scheduler._scaling.split import Host, split
from dpmesh.scheduler._scaling.store import SpecStore
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import ModelPlan, ModelProgress, ModelReport, Unit
from dpmesh.v1.spec_pb2 import ModelSpec, Scaling, SloSpec

# For replicas with no supervisor. Whatever acts on their wanted count adds a delay of its own.
_ADVICE = Scaling(min_replicas=1, max_replicas=MAX_REPLICAS, scale_down_after_s=60)


@dataclass
class _SupervisorState:
    """One supervisor's latest report on the model, and the last plan that it was sent."""

    report: ModelReport
    sent: ModelPlan | None = None


class DesiredModel:
    """Compares one model's spec with what runs. It autoscales, splits the count and steps the rollout."""

    def __init__(
        self, name: str, store: SpecStore, datastore: Datastore, queues: Mapping[str, ModelQueue]
    ) -> None:
        self._name, self._store = name, store
        self.progress = ModelProgress(spec=self.spec)  # as of the last review, like the next four
        self.status = fleet.ModelStatus(model=name)
        self.holds_requests = False
        self.to_drain: list[str] = []
        self.reviewed_at = 0.0
        self._datastore, self._queues = datastore, queues
        self._supervisors: dict[int, _SupervisorState] = {}
        self._objective = Objective()
        self._reader, self._autoscaler = LoadReader(), Autoscaler()
        self._stated_slo: dict[str, float] = {}
        self._rollout = Rollout()

    @property
    def spec(self) -> ModelSpec:
        return self._store.get(ModelSpec, self._name)

    @property
    def is_held(self) -> bool:
        """Whether each supervisor has the spec."""
        return all(each.report.plan.spec.version >= self.spec.version for each in self._supervisors.values())

    @property
    def is_saved(self) -> bool:
        """Whether any supervisor has the spec on disk, from which the others would learn it again."""
        reports = (each.report for each in self._supervisors.values())
        return any(report.saved and report.plan.spec.version >= self.spec.version for report in reports)

    def restate_slo(self, default: slo.Stated) -> dict[str, float]:
        """Works out which fields of the SLO are stated now. `default` is the scheduler's own."""
        own = (slo.from_proto(each.report.own_slo) for each in self._supervisors.values())
        changes = slo.from_proto(self._store.get(SloSpec, self._name).stated)
        self._stated_slo = slo.combined(default, own, changes)
        return self._stated_slo

    def hear(self, supervisor_id: int, report: ModelReport, *, reconnected: bool) -> None:
        if reconnected or supervisor_id not in self._supervisors:
            self._supervisors[supervisor_id] = _SupervisorState(report)
        self._supervisors[supervisor_id].report = report
        self._store.offer(report.plan.spec)

    def forget(self, supervisor_id: int) -> None:
        if self._supervisors.pop(supervisor_id, None):
            self._rollout = Rollout()

    def review(
        self, now: float, verdicts: Mapping[Verdict, int] | None = None, *, settling: bool
    ) -> dict[int, ModelPlan]:
        """The plans that have changed. While the scheduler is `settling`, it may not know the whole fleet."""
        self.reviewed_at = now
        name, supervisors = self.spec.name, sorted(self._supervisors.items())
        endpoints = self._datastore.endpoints_of(name)
        ready = [endpoint for endpoint in endpoints.values() if endpoint.ready]
        parts = [_part(supervisor, endpoints) for _, supervisor in supervisors]
        units = [unit for part in parts for unit in part.units]
        if self.spec.HasField("previous"):
            self._require_adapters(units, endpoints)
            self._require_weights(units, endpoints)
        names = {alias for endpoint in ready for alias in endpoint.names}
        aliases = sorted((names or {alias for part in parts for alias in part.plan.aliases}) - {name})
        supervised = {replica_id for unit in units for replica_id in unit.replica_ids}
        loose = len({unit_of(endpoint) for endpoint in ready if endpoint.id not in supervised})
        scaling = self._scaling(parts, loose)
        pool = self._datastore.pools.get(name)
        self._objective.look(pool, self._stated_slo, now)

        wanted = sum(part.plan.replicas for part in parts) + loose
        # Each decision waits until the last has been carried out.
        if not settling and all(each.sent in (None, each.report.plan) for _, each in supervisors):
            if not parts and not self.progress.supervisors:
                wanted = self.progress.wanted_replicas or loose
            own, bases = {name, *aliases}, self._datastore.bases
            queues = [queue for key, queue in self._queues.items() if bases.get(key, key) in own]
            reading = self._reader.read(
                pool, queues, units, verdicts or {}, self._objective.unattainable, now
            )
            if not ready and any(endpoint.state in RESTING for endpoint in endpoints.values()):
                wanted = min(max(wanted, scaling.min_replicas), scaling.max_replicas)
            else:
                wanted = self._autoscaler.decide(wanted, reading, scaling, now)
            if parts:
                wanted = max(wanted, loose + self.spec.HasField("previous"))  # a rollout is always tried
                self._steer(parts, wanted - loose, now)

        self._conclude(parts, wanted, loose, scaling, aliases)
        leaving = [(part, unit) for part in parts for unit in part.units if unit.leaving]
        self.to_drain = []
        for part, unit in leaving:
            states = {key: endpoints[key].state for key in unit.replica_ids if key in endpoints}
            self.to_drain += [key for key, state in states.items() if state not in IN_DRAIN]
            # One that is not heard may still be busy. If it is dead, its supervisor knows.
            if all(states.get(key) in STOPPABLE for key in unit.replica_ids):
                part.plan.stop.append(unit.id)
        changed = {}
        for (supervisor_id, supervisor), part in zip(supervisors, parts, strict=True):
            part.plan.spec.CopyFrom(self.spec)
            part.plan.aliases[:] = aliases
            if part.plan != supervisor.sent:
                changed[supervisor_id] = supervisor.sent = part.plan
        return changed

    def _require_adapters(self, units: Sequence[Unit], endpoints: dict[str, Endpoint]) -> None:
        """A rollout's new unit has loaded only once it serves them all, and has failed if it cannot."""
        datastore = self._datastore
        needed = {adapter for adapter, base in datastore.bases.items() if base == self.spec.name}
        for unit in units:
            if unit.revision == self.spec.revision.id and unit.state == READY:
                for key in unit.replica_ids:
                    unit.failure = unit.failure or datastore.adapter_errors.get(key, "")
                    if not needed.issubset(endpoints[key].names):
                        unit.state = LOADING

    def _require_weights(self, units: Sequence[Unit], endpoints: dict[str, Endpoint]) -> None:
        """The same goes for the latest update of the weights."""
        version = self._datastore.weight_versions.get(self._name, 0)
        for unit in units:
            if unit.revision == self.spec.revision.id and unit.state == PAUSED:
                for key in unit.replica_ids:
                    unit.failure = unit.failure or self._datastore.weights_errors.get(key, "")
                    if endpoints[key].info.weight_version < version:
                        unit.state = LOADING

    def _scaling(self, parts: Sequence[Part], loose: int) -> Scaling:
        if not parts:
            return _ADVICE
        if self.spec.HasField("scaling"):
            return self.spec.scaling
        return Scaling(
            min_replicas=sum(part.report.own.min_replicas for part in parts) + loose,
            max_replicas=sum(part.report.own.max_replicas for part in parts) + loose,
            scale_down_after_s=max(part.report.own.scale_down_after_s for part in parts),
        )

    def _steer(self, parts: Sequence[Part], count: int, now: float) -> None:
        hosts = []
        for part in parts:
            own = Scaling(max_replicas=MAX_REPLICAS) if self.spec.HasField("scaling") else part.report.own
            ready = sum(unit.state == READY and not unit.leaving for unit in part.units)
            hosts.append(Host(part.plan.replicas, _room(part), own.min_replicas, own.max_replicas, ready))
        shares = split(count, hosts)
        for part, share in zip(parts, shares, strict=True):
            part.plan.replicas = share
            # A supervisor would not know which of its running units take no requests.
            staying = [unit for unit in part.units if not unit.leaving]
            surplus = max(0, len(staying) - share - part.plan.surge)
            staying.sort(key=lambda unit: (unit.state == READY, unit.state != PENDING))
            part.plan.retire.extend(unit.id for unit in staying[:surplus] if unit.state != READY)
        heard = all(part.report.plan.spec.version == self.spec.version for part in parts)
        if heard and shares == [host.share for host in hosts]:
            self._store.offer(self._rollout.step(self.spec, parts, now) or self.spec)

    def _conclude(
        self, parts: Sequence[Part], wanted: int, loose: int, scaling: Scaling, aliases: Sequence[str]
    ) -> None:
        units = [unit for part in parts for unit in part.units]
        rolling = bool(parts) and is_rolling(self.spec, units)
        self.progress = ModelProgress(
            spec=self.spec,
            scaling=scaling,
            wanted_replicas=wanted,
            room=sum(map(_room, parts)) + loose,
            unsupervised_replicas=loose,
            units=units,
            rolling=rolling,
            supervisors=len(parts),
            unsaved=bool(self.spec.version) and not self.is_saved,
        )
        self.status = fleet.ModelStatus(
            model=self.spec.name,
            aliases=aliases,
            wanted_replicas=wanted,
            min_replicas=scaling.min_replicas,
            max_replicas=scaling.max_replicas,
            slo=self._objective.status(),
        )
        states = {unit.state for unit in units if not unit.leaving}
        will_serve = not wanted or not states or not states.isdisjoint(COMING)
        self.holds_requests = rolling or (bool(parts) and scaling.max_replicas > 0 and will_serve)


def _part(supervisor: _SupervisorState, endpoints: dict[str, Endpoint]) -> Part:
    report, last = supervisor.report, supervisor.sent or supervisor.report.plan
    units = []
    for reported in report.units:
        units.append(unit := Unit())
        unit.CopyFrom(reported)
        states = [endpoints[key].state if key in endpoints else unit.state for key in unit.replica_ids]
        unit.state = min(states, key=lambda state: (state in HOLDS_WEIGHTS, -state), default=unit.state)
    retire = [unit.id for unit in units if unit.id in last.retire and not unit.leaving]
    plan = ModelPlan(replicas=last.replicas, surge=last.surge, retire=retire, aliases=last.aliases)
    return Part(report, units, plan)


def _room(part: Part) -> int:
    return sum(unit.state != PENDING for unit in part.units) + part.report.spare
