"""Keeps a record of recent requests, so that `dpctl explain` can say what became of one."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from dpmesh.scheduler._request import LeasedRequest, QueueEntry
from dpmesh.scheduler._routing.candidate import Candidate, RoutingContext
from dpmesh.v1 import explain_pb2 as pb
from dpmesh.v1.error_pb2 import ERROR_REASON_UNSPECIFIED, ErrorReason
from dpmesh.v1.lease_pb2 import MOVE_REASON_UNSPECIFIED

RECENT_REQUESTS = 10_000
TROUBLED_REQUESTS = 10_000  # older ones that were retried, refused or slow to start
_SLOW_START_S = 2.0
_MAX_ATTEMPTS = 64
_RIVALS = 4
# What is kept of each candidate, by its name in explain.proto.
_CANDIDATE_FIELDS = {
    "replica_id": "endpoint.id",
    "sequences": "ahead.sequences",
    **{n: n for n in ("cost", "affinity_cost", "pace_cost", "harm", "cached_tokens", "wait_s", "prefill_s")},
    **{n: f"fetch.{n}" for n in ("host_tokens", "peer_tokens", "peer_id", "fetch_s")},
}
_candidate_values = attrgetter(*_CANDIDATE_FIELDS.values())
_TERM_FIELDS = ("choice", "slo_ttft_s", "slo_tpot_s", "error_budget", "weight", "common_tokens")


@dataclass(slots=True, eq=False)
class Record:
    """How the scheduler answered one request. It also leads to the request's other parts."""

    entry: QueueEntry
    answered_at: float = math.inf  # with a lease or a refusal, or when its caller left
    refusal: ErrorReason.ValueType = ERROR_REASON_UNSPECIFIED
    leased: LeasedRequest | None = None
    candidates: Sequence[tuple[object, ...]] = ()  # the values of _CANDIDATE_FIELDS; the chosen one first
    terms: tuple[object, ...] = ()  # the values of _TERM_FIELDS

    def note_choice(self, context: RoutingContext, best: Candidate) -> None:
        rivals = [rival for rival in context.scored[:_RIVALS] if rival is not best]
        self.candidates = list(map(_candidate_values, (best, *rivals)))
        slo, budget = context.pool.slo, context.pool.budget.left
        self.terms = best.choice, slo.ttft_s, slo.tpot_s, budget, context.weight, context.match.common_tokens


class RequestLog:
    """Holds the latest records, and keeps those of troubled requests for longer."""

    def __init__(self) -> None:
        self._recent: deque[Record] = deque()
        self._troubled: deque[Record] = deque(maxlen=TROUBLED_REQUESTS)

    def add(self, record: Record) -> None:
        self._recent.append(record)
        if len(self._recent) > RECENT_REQUESTS:
            old = self._recent.popleft()
            request, leased = old.entry.request, old.leased
            began_at = leased.first_token_at if leased and leased.found_tokens is not None else math.inf
            if (
                request.is_after_failure
                or (leased and leased.lost)
                or began_at >= request.arrived_at + _SLOW_START_S
            ):
                self._troubled.append(old)

    def explain(self, request_id: str, now: float) -> pb.Explanation:
        known = chain(self._troubled, self._recent) if request_id else ()
        records = [record for record in known if request_id in record.entry.request.request_id.split(" ")]
        return pb.Explanation(attempts=[_attempt(record, now) for record in records[-_MAX_ATTEMPTS:]])


def _attempt(record: Record, now: float) -> pb.Attempt:
    request, leased = record.entry.request, record.leased
    attempt = pb.Attempt(
        age_s=now - request.asked_at,
        model=request.model,
        tenant=request.tenant,
        batch=request.batch,
        retry=request.is_after_failure,
        outcome=_outcome(record),
        refusal=record.refusal,
        queued_s=min(now, record.answered_at) - request.asked_at,
        late=record.entry.late and not (request.batch or request.origin),
        move=request.origin.reason if request.origin else MOVE_REASON_UNSPECIFIED,
        output_tokens=request.earlier_tokens,
        prompt_tokens=min((leased and leased.tokens) or request.prompt_tokens, 2**32 - 1),
    )
    for name, value in zip(_TERM_FIELDS, record.terms, strict=False):
        setattr(attempt, name, value)
    for values in record.candidates:
        each = attempt.candidates.add(**dict(zip(_CANDIDATE_FIELDS, values, strict=True)))
        each.delay_cost = max(0, each.cost - each.affinity_cost - each.pace_cost)
    if leased and leased.found_tokens is not None:
        attempt.cached_tokens = leased.found_tokens
        attempt.host_tokens, attempt.peer_tokens, attempt.fetch_s = leased.fetched
        attempt.first_token_s = leased.first_token_at - record.answered_at
        if leased.ended_at < math.inf:
            attempt.decoding_s = leased.ended_at - leased.first_token_at
    return attempt


def _outcome(record: Record) -> pb.Outcome.ValueType:
    if record.refusal:
        return pb.OUTCOME_REFUSED
    if not record.leased:
        return pb.OUTCOME_ABANDONED if record.answered_at < math.inf else pb.OUTCOME_QUEUED
    if record.leased.moved:
        return pb.OUTCOME_MOVED
    if record.leased.lost:
        return pb.OUTCOME_REPLICA_LOST
    return pb.OUTCOME_ENDED if record.leased.ended_at < math.inf else pb.OUTCOME_RUNNING
