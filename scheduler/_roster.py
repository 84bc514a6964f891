"""Which replicas and models exist, from heartbeats and supervisors' reports."""

from collections.abc import Collection
from difflib import get_close_matches

from dpmesh.scheduler import _cache
from dpmesh.scheduler._member import Member
from dpmesh.scheduler._pool import Pool
from dpmesh.scheduler._speed import Speed
from dpmesh.v1 import error_pb2 as errors
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import SupervisorReport

SILENCE_LIMIT_S = 10.0
REPORT_LIFETIME_S = 5.0
MAX_REMEMBERED_MODELS = 4096

_MAY_SERVE_SOON = frozenset(
    {
        fleet.REPLICA_STATE_READY,
        fleet.REPLICA_STATE_PENDING,
        fleet.REPLICA_STATE_STARTING,
        fleet.REPLICA_STATE_LOADING,
        fleet.REPLICA_STATE_RESTARTING,
        fleet.REPLICA_STATE_UNRESPONSIVE,
        fleet.REPLICA_STATE_UNHEALTHY,
    }
)


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.wanted: dict[str, fleet.ModelStatus] = {}  # only names and counts, even with no replica
        self.awaited: set[str] = set()  # names whose requests wait, since a supervisor will start a replica
        self.bases: dict[str, str] = {}  # the model of each added adapter, even before a replica has it
        self.unloadable: set[str] = set()  # those that every replica has failed to load
        self._pools: dict[str, Pool] = {}
        self._reports: dict[int, tuple[float, SupervisorReport]] = {}
        self._once_served: dict[str, None] = {}  # tells "down" from "no such model"; oldest first

    @property
    def heartbeat_interval_s(self) -> float:
        """Near every step in a small fleet. A larger one sends 1,000 a second, or 2.5 a replica."""
        return min(0.4, 0.01 * (1 + len(self.members) // 10))

    def add(self, member: Member) -> None:
        self.members[member.info.id] = member
        if (own := self._pools.get(member.models[0])) and not member.speed.samples:
            member.speed = Speed(like=own.target.speed)
        for model in member.models:
            if model not in self._pools:
                self._pools[model] = Pool(member.speed)
            self._pools[model].members[member.id] = member
        self._link_ranks(member)

    def changed(self, member: Member) -> None:
        for model in member.models:
            self._pools[model].changed(member)

    def offer(self, member: Member) -> None:
        """It may have gained room."""
        for model in member.models:
            if pool := self._pools.get(model):
                pool.offer(member)

    def remove(self, member: Member) -> None:
        del self.members[member.info.id]
        for model in set(member.models):
            del self._pools[model].members[member.id]
            self._pools[model].changed(member)
            if not self._pools[model].members:
                del self._pools[model]
            if member.info.HasField("capacity"):
                self._once_served[model] = None
        while len(self._once_served) > MAX_REMEMBERED_MODELS:
            del self._once_served[next(iter(self._once_served))]
        self._link_ranks(member)

    def _link_ranks(self, member: Member) -> None:
        if group := member.info.rank.group:
            ranks = [other for other in self.members.values() if other.info.rank.group == group]
            for index, rank in enumerate(ranks):
                rank.other_ranks = ranks[index + 1 :] + ranks[:index]

    def forget(self, adapters: Collection[str]) -> None:
        """They have been removed, rather than lost."""
        for name in adapters:
            self._once_served.pop(name, None)

    def report(self, report: SupervisorReport, now: float) -> bool:
        """Returns whether it says anything new."""
        _, before = self._reports.get(report.supervisor_id, (0, None))
        self._reports[report.supervisor_id] = (now, report)
        return report != before

    def expire(self, now: float) -> None:
        for member in self.members.values():
            member.cache.limit_bytes = _cache.INDEX_BYTES // len(self.members)
            if now - member.heard_at > SILENCE_LIMIT_S:
                member.state = fleet.REPLICA_STATE_UNRESPONSIVE
                self.changed(member)
        for pool in self._pools.values():
            pool.review(self.heartbeat_interval_s, now)
        self._reports = {
            key: held for key, held in self._reports.items() if now - held[0] <= REPORT_LIFETIME_S
        }

    def pool(self, model: str) -> Pool:
        """An empty one while the model's replicas are yet to join."""
        return self._pools.get(model) or Pool(Speed())

    def statuses(self) -> list[fleet.ReplicaStatus]:
        found = {slot.info.id: slot for _, report in self._reports.values() for slot in report.replicas}
        for replica_id, member in self.members.items():
            status = member.status()
            if slot := found.get(replica_id):
                status.restarts, status.last_error = slot.restarts, slot.last_error
            found[replica_id] = status
        return [found[replica_id] for replica_id in sorted(found)]

    def only_model(self) -> str:
        """The name that an empty model name stands for, or "" if there is not exactly one."""
        names = {next(iter(pool.members.values())).info.models[0] for pool in self._pools.values()}
        names = names or {status.info.models[0] for status in self.statuses()}
        names |= self.wanted.keys() & self.awaited if names else self.wanted.keys()
        return names.pop() if len(names) == 1 else ""

    def refusal(self, model: str, weights: int = 0) -> errors.Error | None:
        """Why a request for `model` should not wait, or None if a replica may yet take it."""
        ready = self.pool(model).ready
        if weights and ready and all(member.info.weights != weights for member in ready):
            message = f"the stream's replica was lost, and no other has the same weights of {model!r}"
            return errors.Error(reason=errors.NO_REPLICA, message=message)
        if any(member.state in _MAY_SERVE_SOON for member in self.pool(model).members.values()):
            return None
        if model in self.unloadable:
            message = f"no replica can load adapter {model!r}; see `dpctl lora list`"
            return errors.Error(reason=errors.NO_REPLICA, message=message)
        if (base := self.bases.get(model)) and base not in self.bases:
            return self.refusal(base)
        if model in self.awaited:
            return None
        statuses = self.statuses()
        states = {status.state for status in statuses if model in status.info.models}
        # A replica that drains in order to restart says only that it is draining.
        reported = (slot for _, report in self._reports.values() for slot in report.replicas)
        states |= {slot.state for slot in reported if model in slot.info.models} & {
            fleet.REPLICA_STATE_RESTARTING
        }
        if states & _MAY_SERVE_SOON:
            return None
        if model in self.wanted and not self.wanted[model].max_replicas:
            message = f"model {model!r} is scaled to zero; give it replicas with `dpctl scale`"
            return errors.Error(reason=errors.NO_REPLICA, message=message)
        if states or model in self._once_served or model in self.wanted:
            message = f"model {model!r} has no ready replica; see `dpctl replicas list`"
            return errors.Error(reason=errors.NO_REPLICA, message=message)
        served = {name for status in statuses for name in status.info.models} | self.awaited
        if not served and not (model and self._once_served):
            return errors.Error(reason=errors.NO_REPLICA, message="no replica has joined the mesh")
        if not model:
            message = f"name a model; the mesh serves {_some(served, model)}"
            return errors.Error(reason=errors.INVALID_REQUEST, message=message)
        message = f"model {model[:100]!r} does not exist; the mesh serves {_some(served, model)}"
        return errors.Error(reason=errors.MODEL_NOT_FOUND, message=message)


def _some(names: Collection[str], like: str) -> str:
    if len(names) <= 5:
        return ", ".join(map(repr, sorted(names))) or "none now"
    return ", ".join(map(repr, get_close_matches(like[:100], names, 5, cutoff=0))) + " and others"
