"""The datastore is the scheduler's picture of the fleet, built from heartbeats and supervisors' reports."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

from dpmesh._lifecycle import DOZING, UNRESPONSIVE, State, awaited_state
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.missing import Missing
from dpmesh.scheduler._fleet.names import ServedName
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._prefix.index import PrefixIndex
from dpmesh.scheduler._request import LeasedRequest
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.operations_pb2 import SupervisorReport
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest

SILENCE_LIMIT_S = 10.0
REPORT_LIFETIME_S = 5.0
MAX_REMEMBERED_MODELS = 4096


class Datastore:
    """Knows each replica by its id, each pool by its model, and what answers to each served name."""

    def __init__(self) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.pools: dict[str, Pool] = {}
        self.index = PrefixIndex()
        self.desired: dict[str, fleet.ModelStatus] = {}  # only names and counts, even with no replica
        self.awaited: set[str] = set()  # names whose requests wait, since a supervisor will start a replica
        self.bases: dict[str, str] = {}  # the model of each added adapter, even before a replica has it
        self.unloadable: set[str] = set()  # those that every replica has failed to load
        self.adapter_errors: dict[str, str] = {}  # by replica id: the first that it cannot load, and why
        self.weights_errors: dict[str, str] = {}  # by replica id: why it lacks the latest weights
        self.weight_versions: dict[str, int] = {}  # by model: a replica with an earlier one does not serve
        self.once_served: dict[str, None] = {}  # tells "down" from "no such model"; oldest first
        self.missing = Missing()
        self.settling = False  # it has been deaf, and the fleet may not all have rejoined
        self._stated_slos: Mapping[str, Mapping[str, float]] = {}
        self._names: dict[str, ServedName] = {}
        self._reports: dict[int, tuple[float, SupervisorReport]] = {}

    @property
    def heartbeat_interval_s(self) -> float:
        """A small fleet reports nearly every step. One of up to 600 replicas sends 1,000 a second."""
        return min(0.6, 0.01 * (1 + len(self.endpoints) // 10))

    def served(self, name: str) -> ServedName:
        """Returns what answers to this name, which is empty while no replica does."""
        return self._names.get(name) or ServedName(self.index)

    def endpoints_of(self, model: str) -> dict[str, Endpoint]:
        return self.pools[model].endpoints if model in self.pools else {}

    def set_slos(self, stated: Mapping[str, Mapping[str, float]]) -> None:
        """Takes the fields of `Slo` that operators have set, for every model that has any."""
        self._stated_slos = stated
        for model, pool in self.pools.items():
            pool.state_slo(stated.get(model, {}))

    def add(self, endpoint: Endpoint) -> None:
        self.endpoints[endpoint.id] = endpoint
        self.missing.found(endpoint.id)
        self._enter(endpoint, endpoint.names)

    def describe(self, endpoint: Endpoint, info: fleet.ReplicaInfo) -> None:
        """Takes in that a replica has loaded, or has gained or lost a name. Its other names stay."""
        kept = endpoint.names.keys() & info.models if info.models[0] == endpoint.model else set()
        self._leave(endpoint, endpoint.names.keys() - kept)
        self.forget(set(endpoint.info.adapters) - set(info.adapters))
        endpoint.describe(info)
        self._enter(endpoint, endpoint.names.keys() - kept)

    def remove(self, endpoint: Endpoint) -> None:
        del self.endpoints[endpoint.id]
        self._leave(endpoint, endpoint.names)
        self._link_ranks(endpoint)
        self.index.forget(endpoint.id)

    def _enter(self, endpoint: Endpoint, names: Iterable[str]) -> None:
        if not (pool := self.pools.get(endpoint.model)):
            pool = self.pools[endpoint.model] = Pool(
                endpoint.load.speed, self._stated_slos.get(endpoint.model)
            )
        elif not endpoint.load.speed.samples:
            endpoint.load.speed = Speed(like=pool.speed)
        pool.endpoints[endpoint.id] = endpoint
        for name in names:
            served = self._names[name] = self._names.get(name) or ServedName(self.index, pool)
            served.endpoints[endpoint.id] = endpoint
            served.pools[pool] += 1
        self._link_ranks(endpoint)

    def _leave(self, endpoint: Endpoint, names: Collection[str]) -> None:
        pool = self.pools[endpoint.model]
        if endpoint.model in names:
            del pool.endpoints[endpoint.id]
            pool.ready.pop(endpoint, None)
            pool.dozing.discard(endpoint.id)
            pool.offer(endpoint, afresh=True)
            if not pool.endpoints:
                del self.pools[endpoint.model]
        for name in names:
            served = self._names[name]
            del served.endpoints[endpoint.id]
            served.set_ready(endpoint, False)
            served.pools -= Counter([pool])
            served.pool = next(iter(served.pools), pool)
            if not served.endpoints:
                del self._names[name]
            if endpoint.info.HasField("capacity"):
                self.once_served[name] = None
        while len(self.once_served) > MAX_REMEMBERED_MODELS:
            del self.once_served[next(iter(self.once_served))]

    def changed(self, endpoint: Endpoint) -> None:
        """Takes in a change of the replica's state or names."""
        pool = self.pools[endpoint.model]
        pool.ready.setdefault(endpoint) if endpoint.ready else pool.ready.pop(endpoint, None)
        pool.dozing.add(endpoint.id) if endpoint.state == DOZING else pool.dozing.discard(endpoint.id)
        for name in endpoint.names:
            self._names[name].set_ready(endpoint, endpoint.ready)
        pool.offer(endpoint, afresh=True)

    def offer(self, endpoint: Endpoint) -> None:
        """Notes that the replica may have gained room."""
        if pool := self.pools.get(endpoint.model):
            pool.offer(endpoint)

    def note_holdings(
        self, endpoint: Endpoint, heartbeat: HeartbeatRequest, ended: list[LeasedRequest]
    ) -> None:
        """Call it before the index releases the prompts of `ended`, which a holding may be named after."""
        by_id = {leased.request.id: leased for leased in ended}
        if heartbeat.holdings_afresh:
            self.index.begin_reports(endpoint.id)
        for holding in heartbeat.holdings if self.index.is_reported(endpoint.id) else ():
            leased = by_id.get(holding.id) or endpoint.load.find(holding.id)
            self.index.report(endpoint.id, holding, leased.request.prompt if leased else None)

    def _link_ranks(self, endpoint: Endpoint) -> None:
        if group := endpoint.info.rank.group:
            ranks = [other for other in self.endpoints.values() if other.info.rank.group == group]
            for index, rank in enumerate(ranks):
                rank.other_ranks = ranks[index + 1 :] + ranks[:index]

    def forget(self, adapters: Collection[str]) -> None:
        """Forgets adapters that an operator has removed, so that they are unknown rather than down."""
        for name in adapters:
            self.once_served.pop(name, None)

    def report(self, report: SupervisorReport, now: float) -> bool:
        """Takes in a supervisor's report, and returns whether it says anything new."""
        _, before = self._reports.get(report.supervisor_id, (0, None))
        self._reports[report.supervisor_id] = (now, report)
        self.missing.found(report.supervisor_id)
        if news := report != before:
            self.__dict__.pop("supervised", None)
        return news

    @property
    def has_fleet(self) -> bool:
        return bool(self.endpoints or self._reports)

    def reported(self) -> list[fleet.ReplicaStatus]:
        """The replicas as their supervisors describe them."""
        return [status for _, report in self._reports.values() for status in report.replicas]

    @cached_property
    def supervised(self) -> dict[str, dict[str, State]]:
        """The state that each replica's supervisor gives it, by model and id."""
        found: dict[str, dict[str, State]] = {}
        for status in self.reported():
            found.setdefault(status.info.models[0], {})[status.info.id] = awaited_state(status)
        return found

    def names(self) -> set[str]:
        """Returns every name that has a replica in any state, or will be given one."""
        return self._names.keys() | self.supervised.keys() | self.awaited

    def expire(self, now: float) -> None:
        for endpoint in self.endpoints.values():
            if now - endpoint.heard_at > SILENCE_LIMIT_S:
                endpoint.state = UNRESPONSIVE
                self.changed(endpoint)
        for pool in self.pools.values():
            pool.heartbeat_interval_s = self.heartbeat_interval_s
            pool.review(now)
        self.missing.expire(now)
        for key, (heard_at, report) in list(self._reports.items()):
            if now - heard_at > REPORT_LIFETIME_S:
                self.missing.lose_supervisor(report, heard_at)
                del self._reports[key]
                self.__dict__.pop("supervised", None)

    def only_model(self) -> str:
        """The name that an empty model name stands for, or "" if there is not exactly one."""
        names = set(self.pools or self.supervised)
        names |= self.desired.keys() & self.awaited if names else self.desired.keys()
        names = names or self.missing.models()
        return names.pop() if len(names) == 1 else ""
