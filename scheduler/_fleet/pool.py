"""The replicas that answer to one model name, and which of them to consider for a request."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import islice

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._latency.history import History
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._latency.slo import Target
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._request import Ticket

MAX_CANDIDATES = 16  # so that an assignment costs the same in a fleet of any size
_MAX_HOMES = 4
_TOKENS_PER_HOME = 2048
ALIKE = 1.25  # speeds or costs within this ratio may differ only by noise
_SECOND_CHANCE_S = 10.0  # of idleness, after which a slow replica is measured afresh


class Pool:
    def __init__(self, speed: Speed) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.history = History()
        self.target = Target(speed)
        self.heartbeat_interval_s = 0.0
        self._eager_reviews = 16
        self.ready: list[Endpoint] = []
        self._listed: set[Endpoint] = set()  # the same, for looking up
        self.last_leased = ""  # a replica
        self._open: OrderedDict[Endpoint, None] = OrderedDict()  # may have room; considered in turn

    def changed(self, endpoint: Endpoint) -> None:
        """It has come, gone or changed its state."""
        is_ready = endpoint.ready and self.endpoints.get(endpoint.id) is endpoint
        if is_ready and endpoint not in self._listed:
            self._listed.add(endpoint)
            self.ready.append(endpoint)
        elif endpoint in self._listed and not is_ready:
            self._listed.remove(endpoint)
            self.ready.remove(endpoint)
        self._open.pop(endpoint, None)
        self.offer(endpoint)

    def offer(self, endpoint: Endpoint) -> None:
        """It may have gained room."""
        if endpoint.ready and self.endpoints.get(endpoint.id) is endpoint:
            self._open[endpoint] = None
            if not endpoint.sequences:
                self._open.move_to_end(endpoint, last=False)

    def review(self, now: float) -> None:
        if known := [endpoint.speed for endpoint in self.ready if endpoint.speed.samples]:
            self.target.speed = sorted(known, key=lambda speed: speed.base_s)[len(known) // 4]
            usual = self.target.speed
            for endpoint in self.ready:
                # One that was slow while it warmed up would otherwise never get the work that shows it fast.
                shunned = not endpoint.sequences and now - endpoint.step_began_at > _SECOND_CHANCE_S
                slow = (
                    endpoint.speed.prefill_s(0, 1) > ALIKE * usual.prefill_s(0, 1)
                    or endpoint.speed.base_s > ALIKE * usual.base_s
                )
                if not endpoint.speed.samples or (shunned and slow):
                    endpoint.speed, endpoint.outlook = Speed(like=usual), None

    def outlook(self, endpoint: Endpoint) -> LatencyPredictor:
        if endpoint.outlook is None:
            endpoint.outlook = LatencyPredictor(endpoint, self.target.token_s, self.heartbeat_interval_s)
        return endpoint.outlook

    def cold_prefill_s(self, ticket: Ticket) -> float:
        return self.target.speed.prefill_s(0, ticket.prompt_tokens * self.history.token_scale)

    def allowed(self, ticket: Ticket, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Those with its weights that have not failed it, if there are any, here or else among the ready."""
        if not (ticket.avoid or ticket.weights):
            return endpoints
        for avoid in (ticket.avoid, ()):
            for choices in (endpoints, self.ready):
                suitable = (
                    endpoint
                    for endpoint in choices
                    if endpoint.info.incarnation not in avoid and ticket.weights in (0, endpoint.info.weights)
                )
                if found := list(islice(suitable, MAX_CANDIDATES)):
                    return found
        return endpoints or self.ready[:1]

    def homes(self, ticket: Ticket, news: Endpoint | None) -> list[Endpoint]:
        """In a large pool: the latest to be given its prefix or its adapter, and those that it waits on."""
        names = [news.id] if news else []
        if ticket.waits_for:
            names.append(ticket.waits_for)
        if (home := ticket.home) and 2 * len(home.holders) < len(self.ready):  # or any few will include one
            count = min(_MAX_HOMES, (home.end > ticket.common_tokens) + home.end // _TOKENS_PER_HOME)
            for cache in islice(reversed(home.holders), count):
                names.append(cache.replica_id)
        if self.ready[0].adapters:
            names.append(self.last_leased)
        found: list[Endpoint] = []
        for name in names:
            if (endpoint := self.endpoints.get(name)) and endpoint.ready and endpoint not in found:
                found.append(endpoint)
        return found

    def next_open(self, count: int, besides: Collection[Endpoint]) -> list[Endpoint]:
        """In a large pool: the next few, in turn, that have room."""
        found: list[Endpoint] = []
        for _ in range(len(self._open)):
            if len(found) >= count:
                break
            endpoint, _ = self._open.popitem(last=False)
            if (endpoint.outlook or self.outlook(endpoint)).open:
                self._open[endpoint] = None
                if endpoint not in besides:
                    found.append(endpoint)
        return found

    def note_first_token(self, ticket: Ticket, now: float) -> None:
        if self._eager_reviews:  # so that replicas yet to be tried do not look slower than the first
            self._eager_reviews -= 1
            self.review(now)
        if ticket.sequences == 1:
            self.history.note_prompt(ticket.prompt_tokens, ticket.tokens)

    def note_end(self, ticket: Ticket, endpoint: Endpoint) -> None:
        self.history.note_output(ticket.prompt_tokens, ticket.output_tokens)
        if not ticket.batch:
            running = len(endpoint.decoding) * len(self.ready)
            self.target.note_end(endpoint.heard_at - ticket.first_token_at, ticket.output_tokens, running)
