"""Remembers, for a short while, the replicas and supervisors that vanished without a word.

A stream that ends does not show whose fault it was. The peer may have died, or this scheduler may have been
paused or cut off, so it is too soon to say that a model has no replica.
"""

from collections.abc import Collection
from dataclasses import dataclass

from dpmesh._lifecycle import AWAITED, EXITED, awaited_state
from dpmesh._limits import MISSING_LIMIT_S
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.operations_pb2 import SupervisorReport

MAX_ABSENCES = 4096


@dataclass(frozen=True)
class Absence:
    """One replica or supervisor that is missing, and the names whose requests it would have served."""

    until: float
    models: Collection[str]
    names: Collection[str]  # with aliases and adapters
    serving: ReplicaInfo | None = None  # set for a replica that took requests


class Missing:
    """The absences, by the id of the replica or the supervisor."""

    def __init__(self) -> None:
        self._absences: dict[str | int, Absence] = {}

    def lose_replica(self, endpoint: Endpoint, now: float) -> None:
        """One that was draining, or had said that its engine died, left for a reason."""
        if endpoint.awaited and endpoint.state not in EXITED:
            serving = endpoint.info if endpoint.ready or endpoint.out_of_touch else None
            self._add(endpoint.id, Absence(now + MISSING_LIMIT_S, [endpoint.model], endpoint.names, serving))

    def lose_supervisor(self, report: SupervisorReport, heard_at: float) -> None:
        """A supervisor that stops on purpose lists no model in its last report."""
        returning = {each.info.models[0] for each in report.replicas if awaited_state(each) in AWAITED}
        plans = [
            model.plan for model in report.models if model.plan.spec.name in returning or not model.units
        ]
        models = {plan.spec.name for plan in plans}
        names = models.union(*(plan.aliases for plan in plans))
        self._add(report.supervisor_id, Absence(heard_at + MISSING_LIMIT_S, models, names))

    def _add(self, key: str | int, absence: Absence) -> None:
        self._absences[key] = absence
        if len(self._absences) > MAX_ABSENCES:
            del self._absences[next(iter(self._absences))]

    def found(self, key: str | int) -> None:
        self._absences.pop(key, None)

    def expire(self, now: float) -> None:
        self._absences = {key: each for key, each in self._absences.items() if each.until > now}

    def of(self, name: str) -> list[Absence]:
        return [each for each in self._absences.values() if name in each.names]

    def models(self) -> set[str]:
        return {model for each in self._absences.values() for model in each.models}

    def names(self) -> set[str]:
        return {name for each in self._absences.values() for name in each.names}

    def serving(self) -> list[ReplicaInfo]:
        return [each.serving for each in self._absences.values() if each.serving]
