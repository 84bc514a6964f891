"""Which replicas and models exist, from heartbeats and supervisors' reports."""

from collections.abc import Collection
from functools import cached_property

from dpmesh.scheduler._fleet.endpoint import Member
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._prefix import cache
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import SupervisorReport

SILENCE_LIMIT_S = 10.0
REPORT_LIFETIME_S = 5.0
MAX_REMEMBERED_MODELS = 4096


def _heartbeat_interval_s(replicas: int) -> float:
    """Near every step in a small fleet. A larger one sends 1,000 a second, up to 600 replicas."""
    return min(0.6, 0.01 * (1 + replicas // 10))


class Roster:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.wanted: dict[str, fleet.ModelStatus] = {}  # only names and counts, even with no replica
        self.awaited: set[str] = set()  # names whose requests wait, since a supervisor will start a replica
        self.bases: dict[str, str] = {}  # the model of each added adapter, even before a replica has it
        self.unloadable: set[str] = set()  # those that every replica has failed to load
        self.adapter_errors: dict[str, str] = {}  # by replica id: the first that it cannot load, and why
        self._pools: dict[str, Pool] = {}
        self._reports: dict[int, tuple[float, SupervisorReport]] = {}
        self.once_served: dict[str, None] = {}  # tells "down" from "no such model"; oldest first
        self.heartbeat_interval_s = _heartbeat_interval_s(0)

    def add(self, member: Member) -> None:
        self.members[member.id] = member
        self.heartbeat_interval_s = _heartbeat_interval_s(len(self.members))
        self._enter(member, member.models)

    def describe(self, member: Member, info: fleet.ReplicaInfo) -> None:
        """The same start of it has loaded, or has gained or lost a name. Its other pools are left alone."""
        before, adapters = member.models, set(member.info.adapters) - set(info.adapters)
        self._leave(member, set(before) - set(info.models))
        self.forget(adapters)
        member.describe(info)
        self._enter(member, set(member.models) - set(before))

    def remove(self, member: Member) -> None:
        del self.members[member.id]
        self.heartbeat_interval_s = _heartbeat_interval_s(len(self.members))
        self._leave(member, member.models)
        self._link_ranks(member)

    def _enter(self, member: Member, names: Collection[str]) -> None:
        if (own := self._pools.get(member.models[0])) and not member.speed.samples:
            member.speed = Speed(like=own.target.speed)
        for name in names:
            if name not in self._pools:
                self._pools[name] = Pool(member.speed)
            self._pools[name].members[member.id] = member
        self._link_ranks(member)

    def _leave(self, member: Member, names: Collection[str]) -> None:
        for name in names:
            del self._pools[name].members[member.id]
            self._pools[name].changed(member)
            if not self._pools[name].members:
                del self._pools[name]
            if member.info.HasField("capacity"):
                self.once_served[name] = None
        while len(self.once_served) > MAX_REMEMBERED_MODELS:
            del self.once_served[next(iter(self.once_served))]

    def changed(self, member: Member) -> None:
        for model in member.models:
            self._pools[model].changed(member)

    def offer(self, member: Member) -> None:
        """It may have gained room."""
        for model in member.models:
            if pool := self._pools.get(model):
                pool.offer(member)

    def _link_ranks(self, member: Member) -> None:
        if group := member.info.rank.group:
            ranks = [other for other in self.members.values() if other.info.rank.group == group]
            for index, rank in enumerate(ranks):
                rank.other_ranks = ranks[index + 1 :] + ranks[:index]

    def forget(self, adapters: Collection[str]) -> None:
        """They have been removed, rather than lost."""
        for name in adapters:
            self.once_served.pop(name, None)

    def report(self, report: SupervisorReport, now: float) -> bool:
        """Returns whether it says anything new."""
        _, before = self._reports.get(report.supervisor_id, (0, None))
        self._reports[report.supervisor_id] = (now, report)
        if news := report != before:
            self.__dict__.pop("supervised", None)
        return news

    @cached_property
    def supervised(self) -> dict[str, dict[str, fleet.ReplicaState.ValueType]]:
        """The state that each replica's supervisor gives it, by model and id."""
        found: dict[str, dict[str, fleet.ReplicaState.ValueType]] = {}
        for _, report in self._reports.values():
            for slot in report.replicas:
                found.setdefault(slot.info.models[0], {})[slot.info.id] = slot.state
        return found

    def names(self) -> set[str]:
        """All that has a replica in any state, or will be given one."""
        return self._pools.keys() | self.supervised.keys() | self.awaited

    def expire(self, now: float) -> None:
        for member in self.members.values():
            member.cache.limit_bytes = cache.INDEX_BYTES // len(self.members)
            if now - member.heard_at > SILENCE_LIMIT_S:
                member.state = fleet.REPLICA_STATE_UNRESPONSIVE
                self.changed(member)
        for name, pool in self._pools.items():
            pool.heartbeat_interval_s = self.heartbeat_interval_s
            if pool.ready and (own := pool.ready[0].models[0]) != name:  # an alias or an adapter
                pool.target.speed = self._pools[own].target.speed
            else:
                pool.review(now)
        for key in [
            key for key, (heard_at, _) in self._reports.items() if now - heard_at > REPORT_LIFETIME_S
        ]:
            del self._reports[key]
            self.__dict__.pop("supervised", None)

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
        names = {next(iter(pool.members.values())).models[0] for pool in self._pools.values()}
        names = names or set(self.supervised)
        names |= self.wanted.keys() & self.awaited if names else self.wanted.keys()
        return names.pop() if len(names) == 1 else ""
