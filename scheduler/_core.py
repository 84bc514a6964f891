"""The core makes the scheduler's decisions: an event and the time go in, and assignments come out."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._lifecycle import PAUSED, READY
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._monitoring.record import Record, RequestLog
from dpmesh.scheduler._outcomes import Outcomes
from dpmesh.scheduler._prefix.index import read_prefix
from dpmesh.scheduler._queueing.dispatch import hold, next_placement, rank
from dpmesh.scheduler._queueing.overload import burden, may_shed, shed
from dpmesh.scheduler._queueing.queue import ModelQueue
from dpmesh.scheduler._queueing.refusal import refusal
from dpmesh.scheduler._request import LeasedRequest, Origin, QueueEntry, Request
from dpmesh.scheduler._routing import fetching, handover, rebalancing
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.scheduler._routing.filters import can_take_over
from dpmesh.scheduler._routing.policy import POLICIES
from dpmesh.v1.error_pb2 import INVALID_REQUEST, NO_REPLICA, NO_SCHEDULER, QUEUE_FULL, TIMED_OUT, Error
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER, Move
from dpmesh.v1.operations_pb2 import SupervisorReport
from dpmesh.v1.scheduler_pb2 import Assignment, AssignRequest, HeartbeatRequest

LEASE_LIFETIME_S = 10.0
_BAD_PREFIX = "prefix_ends must have one entry for each hash, rising to at most prompt_tokens"
_NOWHERE_TO_MOVE = Error(reason=NO_REPLICA, message="no other replica can take the request over")
# A request that moves for one of these reasons goes at once, or stays.
_DESTINATIONS = dict.fromkeys(rebalancing.REASONS, rebalancing.destination) | {
    MOVE_REASON_HAND_OVER: handover.destination
}


class Core:
    """Gives each request exactly one assignment, a lease or an error, unless it is released first."""

    def __init__(self, settings: SchedulerSettings | None = None) -> None:
        self.settings = settings or SchedulerSettings()
        self.datastore, self.log = Datastore(), RequestLog()
        self.queues: dict[str, ModelQueue] = {}  # by served name; none is empty
        self.outcomes = Outcomes(self.datastore)
        self._waiting: dict[int, Record] = {}
        self._deadlines: list[tuple[float, int]] = []  # with the request's id, soonest first
        # The leases that no heartbeat has shown yet, each with when it expires. The oldest is first.
        self._leases = OrderedDict[int, tuple[float, Endpoint, LeasedRequest]]()
        self._turn = 0

    @property
    def wake_at(self) -> float:
        """When to call `wake`. Any event may change it."""
        return self._deadlines[0][0] if self._deadlines else math.inf

    def request(self, ask: AssignRequest, now: float) -> list[Assignment]:
        """Refuses the request, places it at once, or queues it."""
        request = Request.of(ask, ask.model or self.datastore.only_model(), now)
        assignments = self.release(request.id, now)  # a repeated id replaces its earlier request
        if ask.HasField("move") and not self._trace_origin(request, ask.move):
            return [*assignments, Assignment(id=request.id, error=_NOWHERE_TO_MOVE)]
        record = Record(entry := QueueEntry(request))
        destination = _DESTINATIONS.get(request.origin.reason) if request.origin else None
        if not destination:  # such a move may ask each second, so it is logged only when it goes
            self.log.add(record)
        if (fault := request.fault()) or not (prefix := read_prefix(ask.demand)):
            invalid = Error(reason=INVALID_REQUEST, message=fault or _BAD_PREFIX)
            return [*assignments, self._refuse(record, invalid, now)]
        (hashes, ends), served = prefix, self.datastore.served(request.model)
        in_doubt = request.weights or not served.ready
        if in_doubt and (error := refusal(self.datastore, request.model, request.weights)):
            return [*assignments, self._refuse(record, error, now)]
        request.prompt = self.datastore.index.add(hashes, ends, request.prompt_tokens)
        request.like_outputs = served.history.outputs(request.prompt_tokens - request.earlier_tokens)
        request.context_tokens = served.context_tokens(request, ends[-1] if ends else 0)
        if trace := self.outcomes.trace:
            trace.arrived(request, hashes, ends)

        if destination:
            if best := destination(context := RoutingContext(entry, served, now, {})):
                self.log.add(record)
                return [*assignments, self._lease(record, context, best)]
            return [*assignments, self._refuse(record, _NOWHERE_TO_MOVE, now)]

        rivals = self._queued_for(next(iter(served.ready))) if served.ready and self.queues else ()
        if served.ready and not (rivals and request.sequences):  # nothing waits ahead of it
            best = POLICIES[self.settings.policy](context := RoutingContext(entry, served, now, {}))
            if (best.go and best.in_time) or not request.sequences:
                return [*assignments, self._lease(record, context, best)]
            if best.in_time:
                hold(context, best)

        rank(entry, served)
        if sheds := may_shed(request, served):
            entry.burden = burden(request, served)
        self._waiting[request.id] = record
        queue = self.queues[request.model] = self.queues.get(request.model) or ModelQueue()
        queue.push(entry)
        if request.deadline < math.inf:
            insort(self._deadlines, (request.deadline, request.id))
        assignments += self._dispatch([request.model, *rivals], now, thorough=False)
        if sheds and request.id in self._waiting and (error := shed(entry, queue, served, now)):
            assignments.append(self._refuse(self._dequeue(entry), error, now))
        limits = self.settings.max_queue, self.settings.max_queue_tokens
        while request.id in self._waiting and (victim := queue.overflow(entry, *limits)):
            message = (
                f"the queue for {request.model!r} is full (its limits are {limits[0]} requests "
                f"and {limits[1]} prompt tokens); retry shortly"
            )
            full = Error(reason=QUEUE_FULL, message=message)
            assignments.append(self._refuse(self._dequeue(victim), full, now))
        return assignments + self.wake(now)

    def release(self, request_id: int, now: float) -> list[Assignment]:
        """Gives up a place in the queue, or a lease that will not be used."""
        if record := self._waiting.get(request_id):
            self._refuse(self._dequeue(record.entry), Error(), now)  # nobody is left to tell
            return self._dispatch([record.entry.request.model], now)
        if request_id in self._leases:
            endpoint = self._cancel(request_id, now)
            return self._dispatch(self._queued_for(endpoint), now, endpoint)
        return []

    def heartbeat(self, replica_id: str, heartbeat: HeartbeatRequest, now: float) -> list[Assignment]:
        """`heartbeat.info` must be set unless the datastore has the replica already."""
        datastore, introduces = self.datastore, heartbeat.HasField("info")
        endpoint = datastore.endpoints.get(replica_id)
        if endpoint is None or (introduces and heartbeat.info.incarnation != endpoint.info.incarnation):
            self._lose(replica_id, now)
            datastore.add(endpoint := Endpoint(heartbeat.info))
        elif heartbeat.sequence <= endpoint.sequence:
            return []
        elif introduces:
            datastore.describe(endpoint, heartbeat.info)
        if heartbeat.state == READY and endpoint.info.weight_version < datastore.weight_versions.get(
            endpoint.model, 0
        ):
            heartbeat.state = PAUSED  # it has yet to hear of an update, or is too old to
        changed = introduces or endpoint.state != heartbeat.state
        heard = endpoint.hear(heartbeat, now)
        for lease_id in heard.acknowledged:
            del self._leases[lease_id]
        for leased in heard.begun:
            self.outcomes.note_first_token(endpoint, leased, now)
        if heartbeat.holdings_afresh or heartbeat.holdings:
            datastore.note_holdings(endpoint, heartbeat, heard.ended)
        if trace := self.outcomes.trace:
            trace.answered(heard.ended, endpoint.model)
        for leased in heard.ended:
            self.outcomes.note_end(endpoint, leased)
        datastore.index.trim(replica_id, endpoint.load.free_tokens)
        if heartbeat.cache_cleared and not datastore.index.is_reported(replica_id):
            datastore.index.clear(replica_id)
        if changed:
            datastore.changed(endpoint)
            return self._review(now)
        if heard.gained_room:
            datastore.offer(endpoint)
        if not self.queues:
            return []
        news = endpoint if heard.gained_room else None
        names = [name for name in self._queued_for(endpoint) if news or now >= self.queues[name].review_at]
        return self._dispatch(names, now, news, thorough=False) if names else []

    def replica_left(self, replica_id: str, now: float) -> list[Assignment]:
        """Its heartbeats have ended, which may be the network's doing or this scheduler's own."""
        if endpoint := self.datastore.endpoints.get(replica_id):
            self.datastore.missing.lose_replica(endpoint, now)
        self._lose(replica_id, now)
        return self._review(now)

    def supervisor_report(self, report: SupervisorReport, now: float) -> list[Assignment]:
        return self._review(now) if self.datastore.report(report, now) else []

    def wake(self, now: float) -> list[Assignment]:
        """Refuses the requests whose deadlines have passed."""
        refused, names = [], set()
        while self.wake_at <= now:
            entry = self._waiting[self._deadlines[0][1]].entry
            message = f"the deadline passed after {now - entry.request.arrived_at:.3g} s in the queue"
            refused.append(self._refuse(self._dequeue(entry), Error(reason=TIMED_OUT, message=message), now))
            names.add(entry.request.model)
        return refused + self._dispatch(names, now) if refused else []

    def tick(self, now: float) -> list[Assignment]:
        """Expires what has not been heard of. Call it about once a second."""
        self.datastore.expire(now)
        while self._leases and next(iter(self._leases.values()))[0] <= now:
            self._cancel(next(iter(self._leases)), now)
        return self.wake(now) + self._review(now)

    def rebalance(self, now: float) -> list[Move]:
        """The running requests that should be advised to move. Call it after each tick."""
        if self.settings.no_rebalance or self.settings.policy == "round-robin":
            return []
        queued = {self.datastore.served(name).pool for name in self.queues}
        pools = self.datastore.pools.values()
        return [move for pool in pools for move in rebalancing.advice(pool, now, has_queue=pool in queued)]

    def to_wake(self) -> list[str]:
        """The dozing replicas that requests wait for."""
        return [
            key for name in self.queues for pool in self.datastore.served(name).pools for key in pool.dozing
        ]

    def _trace_origin(self, request: Request, move: Move) -> bool:
        """Returns whether some ready replica could take the request over."""
        if not (source := self.datastore.endpoints.get(move.replica_id)):
            return False
        origin = Origin(move.reason, source.id, source.stream_needs, source.load.find(move.lease_id))
        request.origin, request.weights = origin, origin.needs.weights
        ready = self.datastore.served(request.model).ready
        return any(can_take_over(origin, endpoint) for endpoint in ready)

    def _queued_for(self, endpoint: Endpoint) -> set[str]:
        """The replica's names that have a queue. It costs no more for a replica with many adapters."""
        return self.queues.keys() & endpoint.names.keys()

    def _review(self, now: float) -> list[Assignment]:
        """After a change in the fleet: refuses requests that nothing will serve, and places the rest."""
        refused = []
        for name, queue in list(self.queues.items()):
            for weights, entries in queue.by_weights().items():
                if error := refusal(self.datastore, name, weights):
                    if error.reason != NO_SCHEDULER:
                        error.reason = NO_REPLICA  # it existed when these were queued
                    refused += [self._refuse(self._dequeue(entry), error, now) for entry in list(entries)]
        return refused + self._dispatch(list(self.queues), now)

    def _dispatch(
        self, names: Iterable[str], now: float, news: Endpoint | None = None, *, thorough: bool = True
    ) -> list[Assignment]:
        """Places requests from these queues until the policy would place no more."""
        assignments, policy = [], POLICIES[self.settings.policy]
        pairs = [(self.queues[name], self.datastore.served(name)) for name in set(names) & self.queues.keys()]
        while queues := [(queue, served) for queue, served in pairs if queue and served.ready]:
            if not (found := next_placement(queues, policy, now, news, thorough=thorough)):
                break
            context, best = found
            record = self._dequeue(context.entry, served=True)
            for name in self._queued_for(best.endpoint):
                self.queues[name].note_served(context.entry, now)
            assignments.append(self._lease(record, context, best))
        return assignments

    def _dequeue(self, entry: QueueEntry, *, served: bool = False) -> Record:
        request = entry.request
        if request.deadline < math.inf:
            del self._deadlines[bisect_left(self._deadlines, (request.deadline, request.id))]
        (queue := self.queues[request.model]).remove(entry, served=served)
        if not queue:
            del self.queues[request.model]
        return self._waiting.pop(request.id)

    def _lease(self, record: Record, context: RoutingContext, best: Candidate) -> Assignment:
        request, endpoint, now, cached = context.request, best.endpoint, context.now, best.cached_tokens
        if request.origin and not can_take_over(request.origin, endpoint):
            return self._refuse(record, _NOWHERE_TO_MOVE, now)  # the one that could has left meanwhile
        self._turn += 1
        endpoint.last_turn, context.served.last_leased = self._turn, endpoint.id
        leased = record.leased = LeasedRequest(request, best.tokens, cached, cached, best.unheld_tokens)
        record.answered_at, leased.hands_over = now, handover.is_due(context, best)
        record.note_choice(context, best)
        endpoint.lease(leased, now)
        self.datastore.index.record(
            request.prompt, endpoint.id, best.tokens, context.match.answer_tokens(endpoint.id)
        )
        if request.origin:
            leased.take_over()
        elif not request.batch:
            context.pool.budget.note_start(late=context.entry.late, harm=best.harm or 0)
        self._leases[request.id] = now + LEASE_LIFETIME_S, endpoint, leased
        assignment = Assignment()
        assignment.CopyFrom(endpoint.blank_assignment)  # cheaper than setting each field
        lease = assignment.lease
        assignment.id = lease.id = request.id
        lease.cached_tokens = cached - cached % endpoint.load.block_tokens
        if best.fetch is not fetching.NO_FETCH:
            fetching.commit(best.fetch, context.pool, leased, lease)
        if leased.hands_over:
            lease.hand_over = True
        return assignment

    def _refuse(self, record: Record, error: Error, now: float) -> Assignment:
        record.refusal, record.answered_at, request = error.reason, now, record.entry.request
        self.outcomes.note_refusal(request, error, now)
        return Assignment(id=request.id, error=error)

    def _cancel(self, lease_id: int, now: float) -> Endpoint:
        _, endpoint, leased = self._leases.pop(lease_id)
        endpoint.load.cancel(leased, now)
        endpoint.predictor = None
        self.outcomes.note_end(endpoint, leased)
        self.datastore.offer(endpoint)
        return endpoint

    def _lose(self, replica_id: str, now: float) -> None:
        if endpoint := self.datastore.endpoints.get(replica_id):
            for leased in endpoint.load.lose(now):
                self.outcomes.note_end(endpoint, leased)
            self.datastore.remove(endpoint)
