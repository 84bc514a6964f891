"""The requests that wait for one model: two priorities, and in each a flow for each tenant."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from dpmesh.scheduler._request import Flow, Ticket

BATCH_SHARE = 0.1  # of the tokens, while both priorities wait
MAX_REMEMBERED_TENANTS = 1024  # that have been served and have nothing waiting
FRONT = 8  # requests of one flow that may pass each other
_OTHER_FLOWS = 3  # whose first request may pass the flow whose turn it is


def _charge(ticket: Ticket) -> int:
    """Its prompt, and the output that is usual for it."""
    return ticket.prompt_tokens + ticket.sequences * ticket.usual_output_tokens


@dataclass(slots=True, order=True)
class _Flow:
    served_tokens: int
    serial: int
    tickets: list[Ticket] = field(default_factory=list, compare=False)  # the soonest due first
    prompt_tokens: int = field(default=0, compare=False)


class _Priority:
    """Start-time fair queueing: the tenant that has been served the fewest tokens goes next."""

    def __init__(self) -> None:
        self.requests = self.prompt_tokens = 0
        self.flows: dict[Flow, _Flow] = {}
        self._turns: list[_Flow] = []
        self._level = 0  # where a newcomer starts, so that absence earns no credit
        self._departed: OrderedDict[Flow, int] = OrderedDict()

    def front(self) -> list[Ticket]:
        if not self._turns:
            return []
        others = [flow.tickets[0] for flow in self._turns[1 : 1 + _OTHER_FLOWS]]
        return self._turns[0].tickets[:FRONT] + others

    def push(self, ticket: Ticket) -> None:
        flow = self.flows.get(ticket.flow)
        if flow is None:
            served = max(self._level, self._departed.pop(ticket.flow, 0))
            flow = self.flows[ticket.flow] = _Flow(served, ticket.serial)
            insort(self._turns, flow)
        insort(flow.tickets, ticket)
        self._count(flow, ticket, 1)

    def remove(self, ticket: Ticket, charge: int) -> None:
        flow = self.flows[ticket.flow]
        del flow.tickets[bisect_left(flow.tickets, ticket)]
        self._count(flow, ticket, -1)
        self._level = max(self._level, self._turns[0].served_tokens)
        del self._turns[bisect_left(self._turns, flow)]
        flow.served_tokens += charge
        if flow.tickets:
            insort(self._turns, flow)
        else:
            self._departed[ticket.flow] = self.flows.pop(ticket.flow).served_tokens
            if len(self._departed) > MAX_REMEMBERED_TENANTS:
                self._departed.popitem(last=False)

    def _count(self, flow: _Flow, ticket: Ticket, sign: int) -> None:
        self.requests += sign
        self.prompt_tokens += sign * ticket.prompt_tokens
        flow.prompt_tokens += sign * ticket.prompt_tokens


class ModelQueue:
    def __init__(self) -> None:
        self._priorities = self._interactive, self._batch = _Priority(), _Priority()
        self._owed_tokens = 0.0  # to batch requests
        self.review_at = 0.0  # when to look at the front again, if there is no news

    def __len__(self) -> int:
        return self._interactive.requests + self._batch.requests

    def __iter__(self) -> Iterator[Ticket]:
        return (
            ticket for each in self._priorities for flow in each.flows.values() for ticket in flow.tickets
        )

    @property
    def prompt_tokens(self) -> int:
        return self._interactive.prompt_tokens + self._batch.prompt_tokens

    def by_weights(self) -> dict[int, Iterator[Ticket]]:
        """Its requests, by the weights that they need. Zero is any."""
        found: dict[int, list[list[Ticket]]] = {}
        for each in self._priorities:
            for (_, weights), flow in each.flows.items():
                found.setdefault(weights, []).append(flow.tickets)
        return {weights: chain.from_iterable(flows) for weights, flows in found.items()}

    def front(self) -> list[Ticket]:
        """The few that may be placed next, in order. One that is owed its turn is marked overdue."""
        batch = self._batch.front()
        if batch and self._owed_tokens >= _charge(batch[0]):
            batch[0].late = True
            return [batch[0], *self._interactive.front()]
        return self._interactive.front() + batch

    def push(self, ticket: Ticket) -> None:
        self._priorities[ticket.batch].push(ticket)

    def remove(self, ticket: Ticket, *, served: bool = False) -> None:
        self._priorities[ticket.batch].remove(ticket, _charge(ticket) if served else 0)

    def note_served(self, ticket: Ticket) -> None:
        """It has taken room that this queue could have used, under any of the model's names."""
        owed = _charge(ticket) * (-1 if ticket.batch else BATCH_SHARE / (1 - BATCH_SHARE))
        self._owed_tokens = max(0, self._owed_tokens + owed) if self._batch.requests else 0

    def overflow(self, newest: Ticket, max_requests: int, max_tokens: int) -> Ticket | None:
        """Whom to refuse if its priority is over a limit: itself, unless another tenant has more waiting."""
        waiting = self._priorities[newest.batch]
        own = waiting.flows[newest.flow]
        if waiting.requests > max_requests:
            longest = max(waiting.flows.values(), key=lambda flow: len(flow.tickets))
            return longest.tickets[-1] if len(longest.tickets) > len(own.tickets) else newest
        if waiting.prompt_tokens > max_tokens and waiting.requests > 1:
            longest = max(waiting.flows.values(), key=lambda flow: flow.prompt_tokens)
            return longest.tickets[-1] if longest.prompt_tokens > own.prompt_tokens else newest
        return None
