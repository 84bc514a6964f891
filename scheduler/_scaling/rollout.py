"""Brings a model's units to its revision one at a time, and says when a rollout has ended or failed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh._config.flags import merge_flags
from dpmesh._lifecycle import CANNOT_START, HOLDS_WEIGHTS, PENDING, UNHEALTHY
from dpmesh.v1.operations_pb2 import ModelPlan, ModelReport, Unit
from dpmesh.v1.spec_pb2 import ModelSpec, Revision


@dataclass(frozen=True)
class Part:
    """One supervisor's part of a model, with each unit in the state that its heartbeats show."""

    report: ModelReport
    units: Sequence[Unit]
    plan: ModelPlan  # the next one, being written


def combined(old: Revision, changes: Revision) -> Revision:
    return Revision(
        weights=changes.weights or old.weights,
        flags=merge_flags(old.flags, changes.flags, changes.without),
        without=dict.fromkeys([*old.without, *changes.without]),
        ready_timeout_s=changes.ready_timeout_s,
    )


def ended(spec: ModelSpec, error: str = "") -> ModelSpec:
    """The spec after its rollout: with an error, back at the previous revision."""
    after = ModelSpec()
    after.CopyFrom(spec)
    if error:
        after.revision.CopyFrom(spec.previous)
    after.ClearField("previous")
    after.version, after.rollout_error = spec.version + 1, error
    return after


def is_rolling(spec: ModelSpec, units: Sequence[Unit]) -> bool:
    """A rollback stops where it is if the previous revision will not start either."""
    fresh = [unit for unit in units if unit.revision == spec.revision.id]
    stuck = any(unit.state in CANNOT_START for unit in fresh)
    return spec.HasField("previous") or (len(fresh) < len(units) and not stuck)


class Rollout:
    """One model's rollout. It works from supervisors' reports, so a new scheduler can carry it on."""

    def __init__(self) -> None:
        self._loaded = 0  # so many must have their model loaded before the next one goes
        self._waiting_since = math.inf

    def step(self, spec: ModelSpec, parts: Sequence[Part], now: float) -> ModelSpec | None:
        """Writes `surge` and `retire` into the plans. Returns a new spec if the rollout is over."""
        target, forward = spec.revision.id, spec.HasField("previous")
        units = [unit for part in parts for unit in part.units]
        fresh = [unit for unit in units if unit.revision == target and not unit.leaving]
        stale = [(p, unit) for p in parts for unit in p.units if unit.revision != target and not unit.leaving]
        loaded = sum(unit.state in HOLDS_WEIGHTS and not unit.leaving for unit in units)
        outdated = any(unit.revision != target for unit in units)
        wanted = sum(part.plan.replicas for part in parts)
        self._loaded = min(wanted, max(self._loaded, loaded)) if forward or outdated else 0

        for part in parts:
            part.plan.surge &= any(owner is part for owner, _ in stale)
        if forward and (error := _failure(parts, fresh)):
            return ended(spec, error)

        checking = any(part.report.revision != target and not part.report.revision_error for part in parts)
        unready = [unit for unit in fresh if unit.state not in HOLDS_WEIGHTS]
        busy = checking or any(unit.state != PENDING for unit in unready)
        short = loaded < max(self._loaded, forward)
        draining = any(unit.leaving and unit.revision != target for unit in units)
        self._waiting_since = min(self._waiting_since, now) if (busy or short) and not draining else math.inf
        if forward and now - self._waiting_since > (limit_s := spec.revision.ready_timeout_s):
            return ended(spec, _lateness(unready, limit_s))

        stale = [(part, unit) for part, unit in stale if part.report.revision == target]
        if useless := [(part, unit) for part, unit in stale if unit.state in (PENDING, *CANNOT_START)]:
            for part, unit in useless:
                _retire(part, unit)
        elif busy or draining:
            pass
        elif stale:
            part, unit = min(stale, key=lambda each: (each[1].state in HOLDS_WEIGHTS, not each[0].plan.surge))
            if unit.state not in HOLDS_WEIGHTS:
                _retire(part, unit)
            elif short:
                pass
            elif part.report.spare and not part.plan.surge:
                part.plan.surge = True
            else:
                _retire(part, unit)
        elif forward and not short:
            return ended(spec)
        return None


def _retire(part: Part, unit: Unit) -> None:
    part.plan.retire.append(unit.id)
    part.plan.surge = False


def _failure(parts: Sequence[Part], fresh: Sequence[Unit]) -> str:
    errors = [part.report.revision_error for part in parts]
    for unit in fresh:
        if unit.failure:
            errors.append(f"replica {unit.id} failed: {unit.failure}")
        elif unit.state == UNHEALTHY:
            errors.append(f"replica {unit.id} failed several requests in a row")
    return next(filter(None, errors), "")


def _lateness(unready: Sequence[Unit], limit_s: float) -> str:
    if not unready:
        return f"no new replica was ready within {limit_s:g} s"
    waiting = f"; it was waiting for {unready[0].waiting_for}" if unready[0].waiting_for else ""
    return f"replica {unready[0].id} was not ready within {limit_s:g} s{waiting}"
