"""Decides a fleet's health and its reasons, for /health, dpctl, the dashboard and the alerts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dpmesh._errors import one_line
from dpmesh._lifecycle import DOZING, FAULTY, PENDING, RESTARTING, RESTING, WARMING
from dpmesh.client._weights import mixed_weights
from dpmesh.v1.fleet_pb2 import ReplicaInfo, ReplicaState, ReplicaStatus, Role, SloStatus
from dpmesh.v1.lease_pb2 import MoveReason
from dpmesh.v1.monitor_pb2 import Overview

# The worst is first.
HEALTHS = ("down", "unknown", "stale", "broken", "draining", "mixed", "full", "slow", "waiting", "ok")
_FEWEST_REQUESTS = 20  # for an attainment that means something


@dataclass(frozen=True)
class Sight:
    """All that one observer knows. Only a shim has the last two."""

    overview: Overview | None  # the last that it got
    unheard: str = ""  # why the scheduler has not given a newer one
    draining: bool = False
    reaches_replica: bool | None = None  # None if it has not tried, or does not know yet


class Problem(NamedTuple):
    """One reason why a fleet is not simply healthy."""

    reason: str  # for programs
    health: str
    text: str
    about: Sequence[tuple[str, str]] = ()  # each model, with a replica's id or ""; none for the whole mesh
    detail: str = ""  # it can name folders, so only the mesh token shows it


@dataclass(frozen=True)
class Diagnosis:
    """A fleet's problems, the worst first."""

    problems: Sequence[Problem]
    serves: bool  # whether a load balancer should send requests to this observer

    @property
    def health(self) -> str:
        return self.problems[0].health if self.problems else "ok"

    @property
    def summary(self) -> str:
        return one_line(". ".join(each.text for each in self.problems) or "Healthy, with room to spare")

    def of(self, model: str) -> "Diagnosis":
        own = [each for each in self.problems if not each.about or model in dict(each.about)]
        return Diagnosis(own, self.serves)


def judge(sight: Sight) -> Diagnosis:
    """An overview that is out of date proves nothing, good or bad."""
    overview, problems = sight.overview, []
    ready = wakeable = False
    if overview is None or sight.unheard:
        health, words = ("stale", "Out of date") if overview else ("unknown", "Unknown")
        problems.append(Problem("scheduler_unheard", health, f"{words}: {sight.unheard}"))
    else:
        ready = any(model.ready_replicas for model in overview.models)
        # A model that scales to zero is woken by a request, which a load balancer must therefore send.
        wakeable = any(not m.ready_replicas and m.min_replicas == 0 < m.max_replicas for m in overview.models)
        wakeable |= any(m.paused_replicas or m.dozing_replicas for m in overview.models)  # as vLLM's is up
        problems += _of_fleet(overview)
        if overview.settling and any(each.health not in ("full", "slow") for each in problems):
            text = "Unknown: the scheduler has just started, and the fleet may still be joining it"
            problems = [Problem("scheduler_settling", "unknown", text)]
    if sight.reaches_replica is False and (ready or sight.unheard):
        problems.append(Problem("no_replica_reached", "down", "No replica answers this shim"))
    if sight.draining:
        problems.append(Problem("shim_draining", "draining", "This shim is draining"))
    reaches = ready if sight.reaches_replica is None else sight.reaches_replica
    problems.sort(key=lambda each: HEALTHS.index(each.health))
    return Diagnosis(problems, (reaches or wakeable) and not sight.draining)


def is_broken(replica: ReplicaStatus) -> bool:
    return replica.state in FAULTY and not (replica.state == RESTARTING and replica.restart_ordered)


def is_recovering(replica: ReplicaStatus) -> bool:
    return replica.state in WARMING and bool(replica.last_error) and not replica.restart_ordered


def is_missed(slo: SloStatus) -> bool:
    return slo.recent_requests >= _FEWEST_REQUESTS and slo.attainment < slo.share


def state_name(state: int) -> str:
    return enum_name(ReplicaState, state, "REPLICA_STATE_")


def role_name(role: int) -> str | None:
    return enum_name(Role, role, "ROLE_") if role else None


def move_name(reason: int) -> str:
    return enum_name(MoveReason, reason, "MOVE_REASON_")


def enum_name(enum: Any, number: int, prefix: str) -> str:
    """A newer scheduler may send a value that has no name here."""
    value = enum.DESCRIPTOR.values_by_number.get(number)
    return value.name.removeprefix(prefix).lower() if value else str(number)


def _of_fleet(overview: Overview) -> Iterator[Problem]:
    replicas, models = [activity.status for activity in overview.replicas], overview.models
    broken, lost = list(filter(is_broken, replicas)), overview.lost
    ailing = {replica.info.models[0] for replica in broken} | {info.models[0] for info in lost}
    served = {model.model for model in models if model.ready_replicas}
    several = len(ailing.union(model.model for model in models)) > 1

    def of_models(reason: str, health: str, text: str, names: Sequence[str], more: str = "") -> Problem:
        which = "" if not several else f" for {names[0]}" if len(names) == 1 else f" for {len(names)} models"
        return Problem(reason, health, text + which + more, [(name, "") for name in names])

    def of_replicas(reason: str, health: str, text: str, infos: Iterable[ReplicaInfo]) -> Problem:
        about = [(info.models[0], info.id) for info in infos]
        return Problem(reason, health, f"{len(about)} replica{'' if len(about) == 1 else 's'} {text}", about)

    if down := sorted(ailing - served):
        yield of_models("no_ready_replica", "down", "No replica is ready", down)
    if broken:
        states = Counter(state_name(replica.state).replace("_", " ") for replica in broken)
        kinds = ", ".join(f"{n} {state}" if len(states) > 1 else state for state, n in states.items())
        yield of_replicas("replica_broken", "broken", f"broken ({kinds})", (r.info for r in broken))
    if lost:
        hosts = sorted({info.host for info in lost})
        where = hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts"
        yield of_replicas("replica_lost", "broken", f"lost on {where}", lost)
    if mixed := mixed_weights(overview):
        problem = of_models("mixed_weights", "mixed", "Different weights answer to one name", list(mixed))
        yield problem._replace(detail=one_line("; ".join(mixed.values())))
    if full := [model.model for model in models if model.full and model.ready_replicas]:
        queued = sum(model.queued_requests for model in models)
        yield of_models("full", "full", "Full", full, f", {queued:,} waiting" if queued else "")
    if hopeless := {model.model: model.slo.unattainable for model in models if model.slo.unattainable}:
        problem = of_models("slo_unattainable", "slow", "The SLO cannot be met", list(hopeless))
        whys = (f"even an idle replica of {name} misses the SLO: {why}" for name, why in hopeless.items())
        yield problem._replace(detail=one_line("; ".join(whys)))
    if missed := [m.model for m in models if m.slo.stated and is_missed(m.slo) and m.model not in hopeless]:
        yield of_models("slo_missed", "slow", "The SLO is missed", missed)
    if recovering := [replica.info for replica in replicas if is_recovering(replica)]:
        yield of_replicas("replica_recovering", "waiting", "starting again after an error", recovering)
    if ordered := [r.info for r in replicas if r.restart_ordered and r.state in (RESTARTING, *WARMING)]:
        yield of_replicas("replica_restarting", "waiting", "restarting, as ordered", ordered)
    if paused := [r.info for r in replicas if r.state in RESTING and r.state != DOZING]:
        yield of_replicas("replica_paused", "waiting", "paused or asleep", paused)
    resting = {replica.info.models[0] for replica in replicas if replica.state in RESTING}
    if coming := [m.model for m in models if m.replicas and m.model not in served | ailing | resting]:
        yield of_models("no_ready_replica", "waiting", "No replica is ready", coming)
    if pending := [replica for replica in replicas if replica.state == PENDING]:
        text = f"pending: {pending[0].waiting_for}"
        yield of_replicas("replica_pending", "waiting", text, (replica.info for replica in pending))
    if not replicas and not lost:
        yield Problem("no_replica", "waiting", "No replica is running")
