"""Queues a client's requests while no scheduler will, so that priorities, turns and bounds still hold."""

import asyncio
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._errors import MeshError
from dpmesh._net.directory import Directory
from dpmesh.client._streams.link import Attempt
from dpmesh.v1.error_pb2 import QUEUE_FULL
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.operations_pb2 import Route
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest

BATCH_TURN = 10  # while both priorities wait, one request in so many is a batch request
_LOOK_INTERVAL_S = 0.1
_UNKNOWN_SLOTS = 256  # of a replica whose scheduler does not tell them
_MOST_SLOTS = 1 << 16  # an allowance that has grown to this is forgotten
_AVOID_REVIEW = 8  # requests at the front of a line that may pass one that waits for a certain replica


@dataclass(eq=False)
class _Waiter:
    """One request in the backlog. Its answer is None if it should ask a scheduler again."""

    ask: AssignRequest
    arrived_at: float
    start: Callable[[Lease], Attempt]
    answer: asyncio.Future[Attempt | None]


@dataclass
class _Line:
    """The requests of one name and priority. Tenants take turns, and each one's go by order and arrival."""

    flows: OrderedDict[str, list[_Waiter]] = field(default_factory=OrderedDict)
    requests: int = 0
    prompt_tokens: int = 0

    def add(self, waiter: _Waiter) -> None:
        flow = self.flows.setdefault(waiter.ask.tenant, [])
        insort(flow, waiter, key=lambda each: (each.ask.order, each.arrived_at))
        self.requests += 1
        self.prompt_tokens += waiter.ask.demand.prompt_tokens

    def remove(self, waiter: _Waiter) -> None:
        (flow := self.flows[waiter.ask.tenant]).remove(waiter)
        if not flow:
            del self.flows[waiter.ask.tenant]
        self.requests -= 1
        self.prompt_tokens -= waiter.ask.demand.prompt_tokens


class Backlog:
    """Starts a request only where this client has a slot free, and otherwise holds it.

    Other clients' requests show only as refusals. After one, it keeps to what it then had open on that
    replica, and tries a little more at each look.
    """

    def __init__(
        self, directory: Directory, open_calls: Callable[[str], int], shunned: Callable[[], Collection[int]]
    ) -> None:
        self._directory, self._open_calls, self._shunned = directory, open_calls, shunned
        self._lines: dict[tuple[bool, str], _Line] = {}  # by whether it is for batches, and model; none empty
        self._allowed: dict[tuple[int, bool], int] = {}  # by incarnation, and whether it is for batches
        self._passed = 0  # interactive requests that have started while a batch request waited
        self._turns = count()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(
        self, ask: AssignRequest, arrived_at: float, start: Callable[[Lease], Attempt]
    ) -> Attempt | None:
        """Returns what `start` did, or None once a scheduler is worth asking again."""
        if ask.demand.HasField("sequences") and not ask.demand.sequences:  # such as tokenizing, with no slot
            known = self._candidates(ask.model)
            return start(self._lease([r for r in known if r.incarnation not in ask.avoid] or known, False))
        waiter = _Waiter(ask, arrived_at, start, asyncio.get_running_loop().create_future())
        key = ask.priority == PRIORITY_BATCH, ask.model
        (line := self._lines.setdefault(key, _Line())).add(waiter)
        try:
            self.advance()
            if not waiter.answer.done() and not ask.waited_s:  # a retry has had its place already
                self._check_bounds(line, ask.model)
            self._keep_looking()
            return await asyncio.shield(waiter.answer)
        except BaseException:
            if not waiter.answer.done():
                self._remove(key, waiter)
            elif attempt := waiter.answer.result():
                attempt.close()
            raise

    def _check_bounds(self, line: _Line, model: str) -> None:
        said, default = self._directory.last, SchedulerSettings()
        requests = said.max_queue if said.HasField("max_queue") else default.max_queue
        tokens = said.max_queue_tokens if said.HasField("max_queue_tokens") else default.max_queue_tokens
        if line.requests > requests or (line.prompt_tokens > tokens and line.requests > 1):
            limits = f"its limits are {requests} requests and {tokens} prompt tokens"
            raise MeshError(QUEUE_FULL, f"the queue for {model!r} is full ({limits}); retry shortly")

    def refused(self, lease: Lease) -> None:
        """Notes that a replica had no room for a request that was started from here."""
        self._allowed[lease.incarnation, lease.batch] = self._open_calls(lease.address)
        self._keep_looking()

    def advance(self) -> None:
        """Starts all that there is room for. Call it when a call ends."""
        while self._lines:
            batch_first = self._passed >= BATCH_TURN - 1
            if not any(map(self._start_one, sorted(self._lines, key=lambda key: key[0] != batch_first))):
                return

    def _start_one(self, key: tuple[bool, str]) -> bool:
        (batch, model), line = key, self._lines[key]
        tenant, flow = next(iter(line.flows.items()))
        known = self._candidates(model)
        if not (rooms := [(room, route) for route in known if (room := self._room(route, batch)) > 0]):
            return False
        for waiter in flow[:_AVOID_REVIEW]:
            avoid = waiter.ask.avoid if any(r.incarnation not in waiter.ask.avoid for r in known) else ()
            if fit := [(room, route) for room, route in rooms if route.incarnation not in avoid]:
                break
        else:
            waiter, fit = flow[0], rooms
        most = max(room for room, _ in fit)
        lease = self._lease([route for room, route in fit if room == most], batch)
        line.flows.move_to_end(tenant)
        self._lines[key] = self._lines.pop(key)  # names that share replicas take turns too
        self._remove(key, waiter)
        self._passed = self._passed + 1 if not batch and any(other for other, _ in self._lines) else 0
        waiter.answer.set_result(waiter.start(lease))
        return True

    def _candidates(self, model: str) -> list[Route]:
        known, shunned = self._directory.last_known(model), self._shunned()
        return [route for route in known if route.incarnation not in shunned] or known

    def _lease(self, routes: list[Route], batch: bool) -> Lease:
        to = routes[next(self._turns) % len(routes)]
        return Lease(replica_id=to.replica_id, incarnation=to.incarnation, address=to.address, batch=batch)

    def _room(self, route: Route, batch: bool) -> int:
        slots = route.max_num_seqs or _UNKNOWN_SLOTS
        allowed = min(slots, self._allowed.get((route.incarnation, batch), slots))
        return allowed - self._open_calls(route.address)

    def _remove(self, key: tuple[bool, str], waiter: _Waiter) -> None:
        self._lines[key].remove(waiter)
        if not self._lines[key].requests:
            del self._lines[key]

    def _keep_looking(self) -> None:
        if not self._timer and (self._lines or self._allowed):
            self._timer = asyncio.get_running_loop().call_later(_LOOK_INTERVAL_S, self._look)

    def _look(self) -> None:
        self._timer = None
        for key in [key for key in self._lines if not self._directory.strays(key[1])]:
            self._dismiss(key)
        grown = {key: allowed + 1 + allowed // 8 for key, allowed in self._allowed.items()}
        self._allowed = {key: allowed for key, allowed in grown.items() if allowed < _MOST_SLOTS}
        self.advance()
        self._keep_looking()

    def _dismiss(self, key: tuple[bool, str]) -> None:
        for flow in self._lines.pop(key).flows.values():
            for waiter in flow:
                waiter.answer.set_result(None)

    def close(self) -> None:
        for key in list(self._lines):
            self._dismiss(key)
        self._allowed.clear()
        if self._timer:
            self._timer.cancel()
