"""The scheduler's decisions: an event and the time go in, assignments come out."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from dpmesh.scheduler._member import Member, Need
from dpmesh.scheduler._policy import POLICIES
from dpmesh.scheduler._queue import ModelQueue, Waiter
from dpmesh.scheduler._roster import Roster
from dpmesh.scheduler._settings import Settings
from dpmesh.v1 import error_pb2 as errors
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.scheduler_pb2 import Assignment, AssignRequest, HeartbeatRequest, SupervisorReport

LEASE_LIFETIME_S = 10.0


@dataclass(frozen=True, slots=True)
class _Lease:
    member: Member
    need: Need
    expires_at: float


@dataclass
class Core:
    """Each request gets exactly one assignment, a lease or an error, unless it is released first."""

    settings: Settings = field(default_factory=Settings)
    roster: Roster = field(default_factory=Roster)
    queues: dict[str, ModelQueue] = field(default_factory=dict)
    _waiters: dict[int, Waiter] = field(default_factory=dict)
    _leases: OrderedDict[int, _Lease] = field(default_factory=OrderedDict)  # soonest to expire first
    _turn: int = 0

    @property
    def heartbeat_interval_s(self) -> float:
        """Near every step for a small fleet, and four a second for a large one."""
        return min(0.25, 0.01 * (1 + len(self.roster.members) // 20))

    def request(self, request: AssignRequest, now: float) -> list[Assignment]:
        released = self.release(request.id, now)  # a repeated id replaces its earlier request
        model = request.model or self.roster.only_model()
        if refusal := self.roster.refusal(model):
            return [*released, Assignment(id=request.id, error=refusal)]
        demand = request.demand
        need = Need(demand.prompt_tokens, demand.sequences if demand.HasField("sequences") else 1)
        arrived_at = now - (request.waited_s if request.waited_s > 0 else 0)
        waiter = Waiter(request.id, model, need, frozenset(request.avoid), arrived_at)
        if need.sequences == 0 and (assignment := self._place(waiter, now)):
            return [*released, assignment]

        self._waiters[waiter.id] = waiter
        self.queues.setdefault(model, ModelQueue()).push(waiter)
        assignments = self._dispatch([model], now)
        if waiter.id in self._waiters and len(self.queues[model]) > self.settings.max_queue:
            self._dequeue(waiter)
            message = f"the queue for {model!r} is full ({self.settings.max_queue} requests); retry shortly"
            assignments.append(
                Assignment(id=waiter.id, error=errors.Error(reason=errors.QUEUE_FULL, message=message))
            )
        return released + assignments

    def release(self, request_id: int, now: float) -> list[Assignment]:
        """Gives up a place in the queue, or a lease that will not be used."""
        if waiter := self._waiters.get(request_id):
            self._dequeue(waiter)
            return self._dispatch([waiter.model], now)
        if member := self._drop_lease(request_id):
            return self._dispatch(member.info.models, now)
        return []

    def heartbeat(self, replica_id: str, heartbeat: HeartbeatRequest, now: float) -> list[Assignment]:
        """`heartbeat.info` must be set unless the replica is a member already."""
        member = self.roster.members.get(replica_id)
        introduces = heartbeat.HasField("info")
        same_start = member and (not introduces or heartbeat.info.incarnation == member.info.incarnation)
        if member and same_start and heartbeat.sequence <= member.sequence:
            return []
        if introduces or member is None:
            if member:
                self.roster.remove(member)
            member = member if member and same_start else Member(heartbeat.info)
            member.info = heartbeat.info
            self.roster.add(member)
        changed = introduces or member.state != heartbeat.state
        member.hear(heartbeat, now)
        for lease_id in heartbeat.acknowledged:
            if (lease := self._leases.get(lease_id)) and lease.member is member:
                self._drop_lease(lease_id)
        return self._review(now) if changed else self._dispatch(member.info.models, now)

    def replica_left(self, replica_id: str, now: float) -> list[Assignment]:
        if member := self.roster.members.get(replica_id):
            self.roster.remove(member)
        return self._review(now)

    def supervisor_report(self, report: SupervisorReport, now: float) -> list[Assignment]:
        self.roster.report(report, now)
        return self._review(now)

    def tick(self, now: float) -> list[Assignment]:
        """Expires what has not been heard of. Call it about once a second."""
        self.roster.expire(now)
        while self._leases:
            lease_id, lease = next(iter(self._leases.items()))
            if lease.expires_at > now:
                break
            self._drop_lease(lease_id)
        return self._review(now)

    def _review(self, now: float) -> list[Assignment]:
        """After a change in the fleet: refuses requests that nothing will serve, and places the rest."""
        refused = []
        for model, queue in list(self.queues.items()):
            if refusal := self.roster.refusal(model):
                refusal.reason = errors.NO_REPLICA  # it existed when these were queued
                for waiter in list(queue):
                    self._dequeue(waiter)
                    refused.append(Assignment(id=waiter.id, error=refusal))
        return refused + self._dispatch(list(self.queues), now)

    def _dispatch(self, models: Iterable[str], now: float) -> list[Assignment]:
        """Places the heads of these queues, oldest first, until none fits."""
        assignments = []
        heads = [self.queues[model].head() for model in set(models) if model in self.queues]
        heapq.heapify(heads)
        while heads:
            waiter = heapq.heappop(heads)
            if assignment := self._place(waiter, now):
                assignments.append(assignment)
                self._dequeue(waiter)
                if queue := self.queues.get(waiter.model):
                    heapq.heappush(heads, queue.head())
        return assignments

    def _place(self, waiter: Waiter, now: float) -> Assignment | None:
        members = self.roster.ready(waiter.model)
        if waiter.avoid:
            members = [member for member in members if member.info.incarnation not in waiter.avoid] or members
        member = POLICIES[self.settings.policy](members, waiter.need)
        if member is None:
            return None
        self._turn += 1
        member.last_turn = self._turn
        member.add_lease(waiter.need)
        self._leases[waiter.id] = _Lease(member, waiter.need, now + LEASE_LIFETIME_S)
        info = member.info
        lease = Lease(id=waiter.id, replica_id=info.id, incarnation=info.incarnation, address=info.address)
        return Assignment(id=waiter.id, lease=lease)

    def _dequeue(self, waiter: Waiter) -> None:
        del self._waiters[waiter.id]
        queue = self.queues[waiter.model]
        queue.remove(waiter)
        if not queue:
            del self.queues[waiter.model]

    def _drop_lease(self, lease_id: int) -> Member | None:
        lease = self._leases.pop(lease_id, None)
        if lease is None:
            return None
        lease.member.drop_lease(lease.need)
        return lease.member
