"""Recent requests, kept so that an operator can ask what became of one."""

import math
from collections import deque
from itertools import chain

from dpmesh.scheduler._request import Ticket
from dpmesh.v1 import explain_pb2 as pb

RECENT_REQUESTS = 10_000
TROUBLED_REQUESTS = 10_000  # older ones that were retried, refused or slow to start
_SLOW_START_S = 2.0
_MAX_ATTEMPTS = 64
_CANDIDATE_FIELDS = ("replica_id", "cost", "harm", "cached_tokens", "wait_s", "prefill_s", "sequences")


class RequestLog:
    def __init__(self) -> None:
        self._recent: deque[Ticket] = deque()
        self._troubled: deque[Ticket] = deque(maxlen=TROUBLED_REQUESTS)

    def add(self, ticket: Ticket) -> None:
        self._recent.append(ticket)
        if len(self._recent) > RECENT_REQUESTS:
            old = self._recent.popleft()
            prompt = old.found_tokens is not None and old.first_token_at < old.arrived_at + _SLOW_START_S
            if old.retry or old.lost or not prompt:
                self._troubled.append(old)

    def explain(self, request_id: str, now: float) -> pb.Explanation:
        known = chain(self._troubled, self._recent) if request_id else ()
        tickets = [ticket for ticket in known if request_id in ticket.request_id.split(" ")]
        return pb.Explanation(attempts=[_attempt(ticket, now) for ticket in tickets[-_MAX_ATTEMPTS:]])


def _attempt(ticket: Ticket, now: float) -> pb.Attempt:
    attempt = pb.Attempt(
        age_s=now - ticket.asked_at,
        model=ticket.model,
        tenant=ticket.tenant,
        batch=ticket.batch,
        retry=ticket.retry,
        outcome=_outcome(ticket),
        refusal=ticket.refusal,
        queued_s=min(now, ticket.answered_at) - ticket.asked_at,
        late=ticket.late and not ticket.batch,
        prompt_tokens=min(ticket.tokens or ticket.prompt_tokens, 2**32 - 1),
        cached_tokens=ticket.found_tokens,
    )
    for choice in ticket.choices:
        attempt.candidates.add(**dict(zip(_CANDIDATE_FIELDS, choice, strict=True)))
    if ticket.found_tokens is not None:
        attempt.first_token_s = ticket.first_token_at - ticket.answered_at
        if ticket.ended_at < math.inf:
            attempt.decoding_s = ticket.ended_at - ticket.first_token_at
    return attempt


def _outcome(ticket: Ticket) -> pb.Outcome.ValueType:
    ended = ticket.ended_at < math.inf
    if ticket.refusal:
        return pb.OUTCOME_REFUSED
    if not ticket.choices:
        return pb.OUTCOME_ABANDONED if ended else pb.OUTCOME_QUEUED
    return pb.OUTCOME_REPLICA_LOST if ticket.lost else pb.OUTCOME_ENDED if ended else pb.OUTCOME_RUNNING
