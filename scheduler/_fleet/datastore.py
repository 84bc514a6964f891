"""Which replicas and models exist, from heartbeats and supervisors' reports."""

from collections.abc import Collection
from functools import cached_property

from dpmesh._lifecycle import UNRESPONSIVE, State
from dpmesh.scheduler._fleet.endpoint import Endpoint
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


class Datastore:
    def __init__(self) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.wanted: dict[str, fleet.ModelStatus] = {}  # only names and counts, even with no replica
        self.awaited: set[str] = set()  # names whose requests wait, since a supervisor will start a replica
        self.bases: dict[str, str] = {}  # the model of each added adapter, even before a replica has it
        self.unloadable: set[str] = set()  # those that every replica has failed to load
        self.adapter_errors: dict[str, str] = {}  # by replica id: the first that it cannot load, and why
        self._pools: dict[str, Pool] = {}
        self._reports: dict[int, tuple[float, SupervisorReport]] = {}
        self.once_served: dict[str, None] = {}  # tells "down" from "no such model"; oldest first
        self.heartbeat_interval_s = _heartbeat_interval_s(0)

    def add(self, endpoint: Endpoint) -> None:
        self.endpoints[endpoint.id] = endpoint
        self.heartbeat_interval_s = _heartbeat_interval_s(len(self.endpoints))
        self._enter(endpoint, endpoint.models)

    def describe(self, endpoint: Endpoint, info: fleet.ReplicaInfo) -> None:
        """The same start of it has loaded, or has gained or lost a name. Its other pools are left alone."""
        before, adapters = endpoint.models, set(endpoint.info.adapters) - set(info.adapters)
        self._leave(endpoint, set(before) - set(info.models))
        self.forget(adapters)
        endpoint.describe(info)
        self._enter(endpoint, set(endpoint.models) - set(before))

    def remove(self, endpoint: Endpoint) -> None:
        del self.endpoints[endpoint.id]
        self.heartbeat_interval_s = _heartbeat_interval_s(len(self.endpoints))
        self._leave(endpoint, endpoint.models)
        self._link_ranks(endpoint)

    def _enter(self, endpoint: Endpoint, names: Collection[str]) -> None:
        if (own := self._pools.get(endpoint.models[0])) and not endpoint.speed.samples:
            endpoint.speed = Speed(like=own.target.speed)
        for name in names:
            if name not in self._pools:
                self._pools[name] = Pool(endpoint.speed)
            self._pools[name].endpoints[endpoint.id] = endpoint
        self._link_ranks(endpoint)

    def _leave(self, endpoint: Endpoint, names: Collection[str]) -> None:
        for name in names:
            del self._pools[name].endpoints[endpoint.id]
            self._pools[name].changed(endpoint)
            if not self._pools[name].endpoints:
                del self._pools[name]
            if endpoint.info.HasField("capacity"):
                self.once_served[name] = None
        while len(self.once_served) > MAX_REMEMBERED_MODELS:
            del self.once_served[next(iter(self.once_served))]

    def changed(self, endpoint: Endpoint) -> None:
        for model in endpoint.models:
            self._pools[model].changed(endpoint)

    def offer(self, endpoint: Endpoint) -> None:
        """It may have gained room."""
        for model in endpoint.models:
            if pool := self._pools.get(model):
                pool.offer(endpoint)

    def _link_ranks(self, endpoint: Endpoint) -> None:
        if group := endpoint.info.rank.group:
            ranks = [other for other in self.endpoints.values() if other.info.rank.group == group]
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
    def supervised(self) -> dict[str, dict[str, State]]:
        """The state that each replica's supervisor gives it, by model and id."""
        found: dict[str, dict[str, State]] = {}
        for _, report in self._reports.values():
            for slot in report.replicas:
                found.setdefault(slot.info.models[0], {})[slot.info.id] = slot.state
        return found

    def names(self) -> set[str]:
        """All that has a replica in any state, or will be given one."""
        return self._pools.keys() | self.supervised.keys() | self.awaited

    def expire(self, now: float) -> None:
        for endpoint in self.endpoints.values():
            endpoint.cache.limit_bytes = cache.INDEX_BYTES // len(self.endpoints)
            if now - endpoint.heard_at > SILENCE_LIMIT_S:
                endpoint.state = UNRESPONSIVE
                self.changed(endpoint)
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
        for replica_id, endpoint in self.endpoints.items():
            status = endpoint.status()
            if slot := found.get(replica_id):
                status.restarts, status.last_error = slot.restarts, slot.last_error
            found[replica_id] = status
        return [found[replica_id] for replica_id in sorted(found)]

    def only_model(self) -> str:
        """The name that an empty model name stands for, or "" if there is not exactly one."""
        names = {next(iter(pool.endpoints.values())).models[0] for pool in self._pools.values()}
        names = names or set(self.supervised)
        names |= self.wanted.keys() & self.awaited if names else self.wanted.keys()
        return names.pop() if len(names) == 1 else ""
