"""Learns from how each request turns out: its first token, its end, or its refusal."""

from collections import Counter, deque

from dpmesh._slo import Verdict
from dpmesh.scheduler._fleet.datastore import Datastore
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._monitoring.trace import TraceLines
from dpmesh.scheduler._request import LeasedRequest, Request
from dpmesh.scheduler._routing import fetching
from dpmesh.v1.error_pb2 import QUEUE_FULL, TIMED_OUT, Error

_DEADLINE_LAG_S = 0.1  # by which a caller's own timer may come before the scheduler's


class Outcomes:
    """Corrects what the datastore predicts, frees what a request held there, and judges it by the SLO."""

    def __init__(self, datastore: Datastore) -> None:
        self._datastore = datastore
        self.ttfts_s = deque[float](maxlen=512)  # the monitor empties it
        self.verdicts = Counter[tuple[str, Verdict]]()  # by model; the controller empties it
        self.trace: TraceLines | None = None

    def note_first_token(self, endpoint: Endpoint, leased: LeasedRequest, now: float) -> None:
        request, served = leased.request, self._datastore.served(leased.request.model)
        found_tokens, block_tokens = leased.found_tokens or 0, endpoint.load.block_tokens
        self._datastore.index.confirm(request.prompt, leased.tokens, found_tokens, block_tokens)
        served.pool.note_first_token(now)
        fetching.learn(served.pool, endpoint, leased, now)
        if request.sequences == 1:
            served.history.note_prompt(request, leased.tokens)
        if not (request.batch or request.avoid or request.origin):  # those may have begun long ago
            self.ttfts_s.append(now - request.arrived_at)

    def note_end(self, endpoint: Endpoint, leased: LeasedRequest) -> None:
        request, output_tokens = leased.request, leased.output_tokens
        self._datastore.index.release(request.prompt, leased.tokens, output_tokens * request.sequences)
        if self.trace:
            self.trace.left(request)
        if endpoint.adapters:
            endpoint.adapters.give_back(request.model)
        if output_tokens and not leased.moved:
            served = self._datastore.served(request.model)
            prompt_tokens = request.prompt_tokens - request.earlier_tokens
            served.history.note_output(prompt_tokens, leased.whole_output_tokens)
            if not request.batch:
                self.verdicts[endpoint.model, served.pool.note_end(endpoint, leased)] += 1

    def note_refusal(self, request: Request, error: Error, now: float) -> None:
        """An error without a reason means that the caller gave up."""
        self._datastore.index.release(request.prompt)
        if self.trace:
            self.trace.left(request)
        served = self._datastore.served(request.model)
        if served.endpoints and not (request.batch or request.origin):
            late_at = request.arrived_at + served.ttft_limit_s(request)
            gave_up = not error.reason and now > min(late_at, request.deadline - _DEADLINE_LAG_S)
            if gave_up or error.reason in (QUEUE_FULL, TIMED_OUT):
                self.verdicts[next(iter(served.endpoints.values())).model, Verdict.REFUSED] += 1
