"""Recent requests, kept so that an operator can ask what became of one."""

from collections import deque
from itertools import chain

from dpmesh.scheduler._ticket import Ticket

RECENT_REQUESTS = 10_000
TROUBLED_REQUESTS = 10_000  # older ones that were retried, refused or slow to start
_SLOW_START_S = 2.0


class Record:
    def __init__(self) -> None:
        self._recent: deque[Ticket] = deque()
        self._troubled: deque[Ticket] = deque(maxlen=TROUBLED_REQUESTS)

    def add(self, ticket: Ticket) -> None:
        self._recent.append(ticket)
        if len(self._recent) > RECENT_REQUESTS:
            old = self._recent.popleft()
            started = 0 < old.first_token_at < old.arrived_at + _SLOW_START_S
            if old.retry or not started:
                self._troubled.append(old)

    def attempts(self, request_id: str) -> list[Ticket]:
        """Oldest first."""
        return [ticket for ticket in chain(self._troubled, self._recent) if ticket.request_id == request_id]
