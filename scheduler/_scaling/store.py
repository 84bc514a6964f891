"""Holds the desired state that operators have set: each model's spec, LoRA adapters, SLO and weights.

It is kept in memory only. Supervisors and replicas report their copies, so a new scheduler learns it again.
"""

from copy import copy
from typing import Any, TypeVar

from dpmesh.scheduler._fleet.datastore import MAX_REMEMBERED_MODELS
from dpmesh.v1.adapters_pb2 import AdapterSet
from dpmesh.v1.spec_pb2 import ModelSpec, SloSpec
from dpmesh.v1.weights_pb2 import WeightsSpec

Spec = TypeVar("Spec", ModelSpec, AdapterSet, SloSpec, WeightsSpec)
# For each kind: the field that names its model, the field with its version, and that version's unit in ns.
_FIELDS = {
    ModelSpec: ("name", "version", 1000),
    AdapterSet: ("model", "serial", 1),
    SloSpec: ("model", "version", 1000),
    WeightsSpec: ("model", "serial", 1),
}


class SpecStore:
    """Keeps the highest version of each spec that it is offered, even while the model has no replica."""

    def __init__(self) -> None:
        self._specs: dict[type, dict[str, Any]] = {kind: {} for kind in _FIELDS}

    def get(self, kind: type[Spec], model: str) -> Spec:
        """A model that has never been changed has an empty spec, at version zero."""
        empty: dict[str, Any] = {_FIELDS[kind][0]: model}
        return self._specs[kind].get(model) or kind(**empty)

    def all(self, kind: type[Spec]) -> list[Spec]:
        return list(self._specs[kind].values())

    def offer(self, spec: Spec) -> bool:
        """Returns whether it is newer than the one held, and so has replaced it."""
        (name, version, _), held = _FIELDS[type(spec)], self._specs[type(spec)]
        model = getattr(spec, name)
        lead = getattr(spec, version) - getattr(held.get(model), version, 0)
        if not lead and model in held and _tie_break(spec) != _tie_break(held[model]):
            # Two schedulers each made one. The winner gets a new version, so that every holder takes it.
            spec = copy(max(spec, held[model], key=_tie_break))
            setattr(spec, version, getattr(spec, version) + 1)
        elif lead <= 0:
            return False
        held.pop(model, None)
        held[model] = spec
        if len(held) > MAX_REMEMBERED_MODELS:
            del held[next(iter(held))]
        return True

    def draft(self, kind: type[Spec], model: str, time_ns: int) -> Spec:
        """A copy to change and offer. The time puts it ahead of a change that only an absent host has."""
        spec, (_, version, unit_ns) = copy(self.get(kind, model)), _FIELDS[kind]
        setattr(spec, version, max(getattr(spec, version) + 1, time_ns // unit_ns))
        return spec


def _tie_break(spec: ModelSpec | AdapterSet | SloSpec | WeightsSpec) -> tuple[bool, bytes]:
    """A rollout that failed on either side of a partition has failed."""
    return isinstance(spec, ModelSpec) and bool(spec.rollout_error), spec.SerializeToString(
        deterministic=True
    )
