"""Orders the requests that wait for one served name: two priorities, each with a flow for each tenant."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, takewhile
from operator import attrgetter

from dpmesh.scheduler._request import QueueEntry

BATCH_SHARE = 0.1  # of the tokens, while both priorities wait
MAX_REMEMBERED_TENANTS = 1024  # that have been served and have nothing waiting
FRONT = 8  # requests of one flow that may pass each other
_OTHER_FLOWS = 3  # whose first request may pass the flow whose turn it is

_Key = tuple[str, int, bool]


def _key(entry: QueueEntry) -> _Key:
    """Requests that wait for certain weights or a long context have their own flow, and hold up no others."""
    return entry.request.tenant, entry.request.weights, bool(entry.request.context_tokens)


def _charge(entry: QueueEntry) -> int:
    """Counts a request as its prompt plus the output that is usual for it."""
    return entry.request.prompt_tokens + entry.request.sequences * entry.request.usual_output_tokens


@dataclass(slots=True, order=True)
class _Flow:
    """One tenant's waiting requests at one priority. Flows sort by whose turn is next."""

    served_tokens: int
    serial: int
    entries: list[QueueEntry] = field(default_factory=list, compare=False)  # the soonest due first
    prompt_tokens: int = field(default=0, compare=False)
    burden: float = field(default=0.0, compare=False)


def _newest(flow: _Flow) -> QueueEntry:
    return max(flow.entries, key=attrgetter("serial"))


class _Priority:
    """The flows of one priority. The one served the fewest tokens goes next (start-time fair queueing)."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = 0
        self.flows: dict[_Key, _Flow] = {}
        self._turns: list[_Flow] = []
        self._level = 0  # where a newcomer starts, so that absence earns no credit
        self._departed: OrderedDict[_Key, int] = OrderedDict()

    def front(self) -> list[QueueEntry]:
        if not self._turns:
            return []
        others = [flow.entries[0] for flow in self._turns[1 : 1 + _OTHER_FLOWS]]
        return self._turns[0].entries[:FRONT] + others

    def push(self, entry: QueueEntry) -> None:
        flow = self.flows.get(_key(entry))
        if flow is None:
            served = max(self._level, self._departed.pop(_key(entry), 0))
            flow = self.flows[_key(entry)] = _Flow(served, entry.serial)
            insort(self._turns, flow)
        insort(flow.entries, entry)
        self._count(flow, entry, 1)

    def remove(self, entry: QueueEntry, charge: int) -> None:
        flow = self.flows[_key(entry)]
        del flow.entries[bisect_left(flow.entries, entry)]
        self._count(flow, entry, -1)
        self._level = max(self._level, self._turns[0].served_tokens)
        del self._turns[bisect_left(self._turns, flow)]
        flow.served_tokens += charge
        if flow.entries:
            insort(self._turns, flow)
        else:
            self._departed[_key(entry)] = self.flows.pop(_key(entry)).served_tokens
            if len(self._departed) > MAX_REMEMBERED_TENANTS:
                self._departed.popitem(last=False)

    def _count(self, flow: _Flow, entry: QueueEntry, sign: int) -> None:
        self.requests += sign
        self.prompt_tokens += sign * entry.request.prompt_tokens
        flow.prompt_tokens += sign * entry.request.prompt_tokens
        flow.burden += sign * entry.burden


class ModelQueue:
    """The queue of one served name. Interactive requests go first, but batch requests keep a share."""

    def __init__(self) -> None:
        self.moved_at = 0.0  # when interactive requests began to wait, or since then some request was placed
        self._priorities = self._interactive, self._batch = _Priority(), _Priority()
        self._owed_tokens = 0.0  # to batch requests
        self.review_at = 0.0  # when to look at the front again, if there is no news

    def __len__(self) -> int:
        return self._interactive.requests + self._batch.requests

    @property
    def prompt_tokens(self) -> int:
        return self._interactive.prompt_tokens + self._batch.prompt_tokens

    def by_weights(self) -> dict[int, Iterator[QueueEntry]]:
        """Its requests, by the weights that they need. Zero is any."""
        found: dict[int, list[list[QueueEntry]]] = {}
        for each in self._priorities:
            for (_, weights, _), flow in each.flows.items():
                found.setdefault(weights, []).append(flow.entries)
        return {weights: chain.from_iterable(flows) for weights, flows in found.items()}

    def front(self) -> list[QueueEntry]:
        """The few that may be placed next, in order. One that is owed its turn is marked overdue."""
        batch = self._batch.front()
        if batch and self._owed_tokens >= _charge(batch[0]):
            batch[0].late = True
            return [batch[0], *self._interactive.front()]
        return self._interactive.front() + batch

    def push(self, entry: QueueEntry) -> None:
        if not self._interactive.requests:
            self.moved_at = max(self.moved_at, entry.request.asked_at)
        self._priorities[entry.request.batch].push(entry)

    def remove(self, entry: QueueEntry, *, served: bool = False) -> None:
        self._priorities[entry.request.batch].remove(entry, _charge(entry) if served else 0)

    def note_served(self, entry: QueueEntry, now: float) -> None:
        """Notes a request that took room which this queue could have used, under any of the model's names."""
        self.moved_at = now
        owed = _charge(entry) * (-1 if entry.request.batch else BATCH_SHARE / (1 - BATCH_SHARE))
        self._owed_tokens = max(0, self._owed_tokens + owed) if self._batch.requests else 0

    def burden_ahead(self, newest: QueueEntry) -> float:
        """Of the interactive requests that wait with this one: its own flow, and others in their turns."""
        flows = self._interactive.flows
        own = flows[_key(newest)]
        passed = takewhile(lambda each: each.request.order > newest.request.order, reversed(own.entries))
        own_burden = own.burden - sum(each.burden for each in passed)
        return sum(min(flow.burden, own_burden) for flow in flows.values()) - newest.burden

    def overflow(self, newest: QueueEntry, max_requests: int, max_tokens: int) -> QueueEntry | None:
        """Whom to refuse if its priority is over a limit: itself, unless another tenant has more waiting."""
        waiting = self._priorities[newest.request.batch]
        own = waiting.flows[_key(newest)]
        if waiting.requests > max_requests:
            longest = max(waiting.flows.values(), key=lambda flow: len(flow.entries))
            return _newest(longest) if len(longest.entries) > len(own.entries) else newest
        if waiting.prompt_tokens > max_tokens and waiting.requests > 1:
            longest = max(waiting.flows.values(), key=lambda flow: flow.prompt_tokens)
            return _newest(longest) if longest.prompt_tokens > own.prompt_tokens else newest
        return None
