"""The requests that wait for one model, oldest first."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from dpmesh.scheduler._member import Need


@dataclass(slots=True, eq=False)
class Waiter:
    id: int
    model: str
    need: Need
    avoid: frozenset[int]
    arrived_at: float
    _serial: int = field(default_factory=count().__next__)

    def __lt__(self, other: "Waiter") -> bool:
        return (self.arrived_at, self._serial) < (other.arrived_at, other._serial)


class ModelQueue:
    def __init__(self) -> None:
        self._waiters: list[Waiter] = []
        self.prompt_tokens = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._waiters)

    def head(self) -> Waiter:
        return self._waiters[0]

    def push(self, waiter: Waiter) -> None:
        insort(self._waiters, waiter)
        self.prompt_tokens += waiter.need.prompt_tokens

    def remove(self, waiter: Waiter) -> None:
        del self._waiters[bisect_left(self._waiters, waiter)]
        self.prompt_tokens -= waiter.need.prompt_tokens
