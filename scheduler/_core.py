"""The scheduler's decisions: an event and the time go in, assignments come out."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._monitoring.record import RequestLog
from dpmesh.scheduler._prefix.tree import Node
from dpmesh.scheduler._queueing.dispatch import hold, next_placement, rank
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.scheduler._queueing.refusal import refusal
from dpmesh.scheduler._request import Ticket
from dpmesh.scheduler._routing.candidate import Candidate
from dpmesh.scheduler._routing.policy import POLICIES, RoutingContext
from dpmesh.scheduler._settings import SchedulerSettings
from dpmesh.v1 import error_pb2 as errors
from dpmesh.v1.operations_pb2 import SupervisorReport
from dpmesh.v1.scheduler_pb2 import Assignment, AssignRequest, HeartbeatRequest

LEASE_LIFETIME_S = 10.0
_RECORDED_CHOICES = 4
_NO_CLAIMS: dict[str, float] = {}


@dataclass
class Core:
    """Each request gets exactly one assignment, a lease or an error, unless it is released first."""

    settings: SchedulerSettings = field(default_factory=SchedulerSettings)
    datastore: Datastore = field(default_factory=Datastore)
    queues: dict[str, ModelQueue] = field(default_factory=dict)
    first_tokens_s: deque[float] = field(default_factory=lambda: deque(maxlen=512))  # the monitor empties it
    record: RequestLog = field(default_factory=RequestLog)
    _waiting: dict[int, Ticket] = field(default_factory=dict)
    _deadlines: list[tuple[float, int]] = field(default_factory=list)  # with the ticket's id, soonest first
    _leases: OrderedDict[int, tuple[Endpoint, Ticket]] = field(default_factory=OrderedDict)  # oldest first
    _prompts: Node = field(default_factory=Node.root)
    _turn: int = 0

    @property
    def wake_at(self) -> float:
        """When to call `wake`. Any event may change it."""
        return self._deadlines[0][0] if self._deadlines else math.inf

    def request(self, request: AssignRequest, now: float) -> list[Assignment]:
        ticket = Ticket.of(request, request.model or self.datastore.only_model(), now)
        assignments = self.release(ticket.id, now)  # a repeated id replaces its earlier request
        self.record.add(ticket)
        pool = self.datastore.pool(ticket.model)
        if fault := ticket.enter(request, self._prompts):
            invalid = errors.Error(reason=errors.INVALID_REQUEST, message=fault)
            return [*assignments, _answer_no(ticket, invalid, now)]
        if error := refusal(self.datastore, ticket.model, ticket.weights):
            return [*assignments, _answer_no(ticket, error, now)]
        ticket.like_outputs = pool.history.outputs(ticket.prompt_tokens)
        names = pool.ready[0].models if pool.ready and self.queues else ()
        if pool.ready and not (names and ticket.sequences and any(name in self.queues for name in names)):
            # With nothing ahead of it, most requests need not enter the queue.
            offer = POLICIES[self.settings.policy](ticket, context := RoutingContext(pool, now, _NO_CLAIMS))
            if (offer.go and offer.in_time) or not ticket.sequences:
                assignments.append(self._lease(ticket, offer, context))
                return assignments
            if offer.in_time:
                hold(ticket, offer, pool, now)

        ticket.due_at = rank(ticket, pool)
        self._waiting[ticket.id] = ticket
        if ticket.model not in self.queues:
            self.queues[ticket.model] = ModelQueue()
        (queue := self.queues[ticket.model]).push(ticket)
        if ticket.deadline < math.inf:
            insort(self._deadlines, (ticket.deadline, ticket.id))
        assignments += self._dispatch([ticket.model, *names], now, thorough=False)
        limits = self.settings.max_queue, self.settings.max_queue_tokens
        while ticket.id in self._waiting and (victim := queue.overflow(ticket, *limits)):
            message = (
                f"the queue for {ticket.model!r} is full (its limits are {limits[0]} requests "
                f"and {limits[1]} prompt tokens); retry shortly"
            )
            assignments.append(
                self._refuse(victim, errors.Error(reason=errors.QUEUE_FULL, message=message), now)
            )
        return assignments + self.wake(now)

    def release(self, request_id: int, now: float) -> list[Assignment]:
        """Gives up a place in the queue, or a lease that will not be used."""
        if ticket := self._waiting.get(request_id):
            self._dequeue(ticket)
            _abandon(ticket, now)
            return self._dispatch([ticket.model], now)
        if lease := self._leases.pop(request_id, None):
            self._cancel(*lease, now)
            return self._dispatch(lease[0].models, now, lease[0])
        return []

    def heartbeat(self, replica_id: str, heartbeat: HeartbeatRequest, now: float) -> list[Assignment]:
        """`heartbeat.info` must be set unless the replica is a endpoint already."""
        endpoint = self.datastore.endpoints.get(replica_id)
        introduces = heartbeat.HasField("info")
        same_start = endpoint and (not introduces or heartbeat.info.incarnation == endpoint.info.incarnation)
        if endpoint and same_start and heartbeat.sequence <= endpoint.sequence:
            return []
        if endpoint is None or not same_start:
            if endpoint:
                self.datastore.remove(endpoint)
                endpoint.forget(now)
            self.datastore.add(endpoint := Endpoint(heartbeat.info))
        elif introduces:
            self.datastore.describe(endpoint, heartbeat.info)
        changed = introduces or endpoint.state != heartbeat.state
        heard = endpoint.hear(heartbeat, now)
        for lease_id in heard.acknowledged:
            del self._leases[lease_id]
        for ticket in heard.begun:
            self.datastore.pool(ticket.model).note_first_token(ticket, now)
            if not ticket.batch and not ticket.avoid:  # one that failed over may have begun long ago
                self.first_tokens_s.append(now - ticket.arrived_at)
        for ticket in heard.finished:
            self.datastore.pool(ticket.model).note_end(ticket, endpoint)
        if changed:
            self.datastore.changed(endpoint)
            return self._review(now)
        if heard.gained_room:
            self.datastore.offer(endpoint)
            return self._dispatch(endpoint.models, now, endpoint, thorough=False) if self.queues else []
        if self.queues:
            due = [
                name for name in endpoint.models if name in self.queues and now >= self.queues[name].review_at
            ]
            return self._dispatch(due, now, thorough=False)
        return []

    def replica_left(self, replica_id: str, now: float) -> list[Assignment]:
        if endpoint := self.datastore.endpoints.get(replica_id):
            self.datastore.remove(endpoint)
            endpoint.forget(now)
        return self._review(now)

    def supervisor_report(self, report: SupervisorReport, now: float) -> list[Assignment]:
        return self._review(now) if self.datastore.report(report, now) else []

    def wake(self, now: float) -> list[Assignment]:
        """Refuses the requests whose deadlines have passed."""
        refused, models = [], set()
        while self.wake_at <= now:
            ticket = self._waiting[self._deadlines[0][1]]
            message = f"the deadline passed after {now - ticket.arrived_at:.3g} s in the queue"
            refused.append(self._refuse(ticket, errors.Error(reason=errors.TIMED_OUT, message=message), now))
            models.add(ticket.model)
        return refused + self._dispatch(models, now)

    def tick(self, now: float) -> list[Assignment]:
        """Expires what has not been heard of. Call it about once a second."""
        self.datastore.expire(now)
        while self._leases and next(iter(self._leases.values()))[1].answered_at + LEASE_LIFETIME_S <= now:
            self._cancel(*self._leases.popitem(last=False)[1], now)
        return self.wake(now) + self._review(now)

    def _review(self, now: float) -> list[Assignment]:
        """After a change in the fleet: refuses requests that nothing will serve, and places the rest."""
        refused = []
        for model, queue in list(self.queues.items()):
            for weights, tickets in queue.by_weights().items():
                if error := refusal(self.datastore, model, weights):
                    error.reason = errors.NO_REPLICA  # it existed when these were queued
                    refused += [self._refuse(ticket, error, now) for ticket in list(tickets)]
        return refused + self._dispatch(list(self.queues), now)

    def _dispatch(
        self, models: Iterable[str], now: float, news: Endpoint | None = None, *, thorough: bool = True
    ) -> list[Assignment]:
        """Places requests from these queues until the policy would place no more."""
        assignments: list[Assignment] = []
        pools = (
            {model: self.datastore.pool(model) for model in models if model in self.queues}
            if self.queues
            else {}
        )
        policy = POLICIES[self.settings.policy]
        while queues := [
            (self.queues[name], pool) for name, pool in pools.items() if name in self.queues and pool.ready
        ]:
            placement = next_placement(queues, policy, now, news, thorough=thorough)
            if placement is None:
                break
            ticket, offer, context = placement
            self._dequeue(ticket, served=True)
            for name in offer.endpoint.models:
                if queue := self.queues.get(name):
                    queue.note_served(ticket)
            assignments.append(self._lease(ticket, offer, context))
        return assignments

    def _lease(self, ticket: Ticket, quote: Candidate, context: RoutingContext) -> Assignment:
        endpoint, pool = quote.endpoint, context.pool
        self._turn += 1
        endpoint.last_turn, pool.last_leased = self._turn, endpoint.id
        ticket.answered_at, ticket.choices = context.now, [quote.as_choice()]
        for rival in context.priced[:_RECORDED_CHOICES]:
            if rival is not quote:
                ticket.choices.append(rival.as_choice())
        ticket.tokens, ticket.unheld_tokens = quote.tokens, quote.unheld_tokens
        ticket.cached_tokens = ticket.computed_tokens = quote.cached_tokens
        endpoint.lease(ticket, context.now)
        if not ticket.batch:
            pool.target.note_start(late=ticket.late, harm=quote.harm or 0)
        self._leases[ticket.id] = endpoint, ticket
        assignment = Assignment()
        assignment.CopyFrom(endpoint.blank_assignment)  # cheaper than setting each field
        lease = assignment.lease
        assignment.id = lease.id = ticket.id
        lease.cached_tokens = quote.cached_tokens - quote.cached_tokens % endpoint.block_tokens
        return assignment

    def _cancel(self, endpoint: Endpoint, ticket: Ticket, now: float) -> None:
        endpoint.cancel(ticket, now)
        self.datastore.offer(endpoint)

    def _refuse(self, ticket: Ticket, error: errors.Error, now: float) -> Assignment:
        self._dequeue(ticket)
        return _answer_no(ticket, error, now)

    def _dequeue(self, ticket: Ticket, *, served: bool = False) -> None:
        del self._waiting[ticket.id]
        if ticket.deadline < math.inf:
            del self._deadlines[bisect_left(self._deadlines, (ticket.deadline, ticket.id))]
        queue = self.queues[ticket.model]
        queue.remove(ticket, served=served)
        if not queue:
            del self.queues[ticket.model]


def _answer_no(ticket: Ticket, error: errors.Error, now: float) -> Assignment:
    ticket.refusal = error.reason
    _abandon(ticket, now)
    return Assignment(id=ticket.id, error=error)


def _abandon(ticket: Ticket, now: float) -> None:
    """For one that never got a replica."""
    if ticket.leaf:
        ticket.leaf.unpin()
    ticket.answered_at = now
    ticket.close(now)
