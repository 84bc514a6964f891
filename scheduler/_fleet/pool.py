"""A pool is the replicas of one model, which share one SLO whatever name a request calls them by."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from statistics import fmean

from dpmesh._slo import Slo, Verdict
from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._latency.pacing import Pacing
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._latency.slo import ErrorBudget, scaled_slo
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._latency.transfer import TransferSpeed
from dpmesh.scheduler._request import LeasedRequest

ALIKE = 1.25  # speeds or scores within this ratio may differ only by noise
_SECOND_CHANCE_S = 10.0  # of idleness, after which a slow replica is measured afresh


class Pool:
    """Keeps a model's usual speed, its SLO and error budget, and the turn of its replicas that have room."""

    def __init__(self, speed: Speed, stated_slo: Mapping[str, float] | None = None) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self.ready: dict[Endpoint, None] = {}
        self.dozing: set[str] = set()  # replicas that would wake for a request
        self.speed = speed  # of its faster replicas
        self.stated_slo = stated_slo or {}  # the fields of `Slo` that the operator has set
        self._slo, self._slo_step_s = scaled_slo(speed.base_s, **self.stated_slo), speed.base_s
        self.budget = ErrorBudget(self._slo.share)
        self.pacing = Pacing()
        self.host_speed = TransferSpeed()  # of loading KV
        self.peer_speed = TransferSpeed()  # of pulling it
        self.overloaded_until = 0.0  # it admits only what can be in time, until then
        self.heartbeat_interval_s = 0.0
        self.mean_speed = 1.0  # of its ready replicas, as a share of `speed`
        self._eager_reviews = 16
        self._open: OrderedDict[Endpoint, None] = OrderedDict()  # may have room; considered in turn

    @property
    def slo(self) -> Slo:
        if self._slo_step_s != (step_s := self.speed.base_s):
            self._slo, self._slo_step_s = scaled_slo(step_s, **self.stated_slo), step_s
        return self._slo

    def state_slo(self, stated: Mapping[str, float]) -> None:
        """Misses under an earlier SLO do not count against a new one."""
        if stated != self.stated_slo:
            self.stated_slo, self._slo = stated, scaled_slo(self._slo_step_s, **stated)
            self.budget, self.pacing, self.overloaded_until = ErrorBudget(self._slo.share), Pacing(), 0.0
            for endpoint in self.endpoints.values():
                endpoint.predictor = None

    def offer(self, endpoint: Endpoint, *, afresh: bool = False) -> None:
        """Notes that the replica may have gained room. `afresh` is for one whose state has changed."""
        if afresh:
            self._open.pop(endpoint, None)
        if endpoint in self.ready:
            self._open[endpoint] = None
            if not endpoint.load.sequences:
                self._open.move_to_end(endpoint, last=False)

    def next_open(self, count: int, among: Container[Endpoint], but: Container[Endpoint]) -> list[Endpoint]:
        """The next few replicas, in turn, that have room."""
        found: list[Endpoint] = []
        for _ in range(len(self._open)):
            if len(found) >= count:
                break
            endpoint, _ = self._open.popitem(last=False)
            if (endpoint.predictor or self.predictor(endpoint)).open:
                self._open[endpoint] = None
                if endpoint in among and endpoint not in but:
                    found.append(endpoint)
        return found

    def predictor(self, endpoint: Endpoint) -> LatencyPredictor:
        if endpoint.predictor is None:
            endpoint.predictor = LatencyPredictor(
                endpoint.load, self.slo.tpot_s, self.heartbeat_interval_s, paced=self.pacing.active
            )
        return endpoint.predictor

    def review(self, now: float) -> None:
        """Finds the usual speed, and lends it to the replicas whose own is unknown or out of date."""
        self.pacing.review(now)
        if known := [endpoint.load.speed for endpoint in self.ready if endpoint.load.speed.samples]:
            usual = self.speed = sorted(known, key=lambda speed: speed.base_s)[len(known) // 4]
            for endpoint in self.ready:
                # One that was slow while it warmed up would otherwise never get the work that shows it fast.
                load, own = endpoint.load, endpoint.load.speed
                shunned = not load.sequences and now - load.step_began_at > _SECOND_CHANCE_S
                slow = max(own.prefill_s(0, 1) / usual.prefill_s(0, 1), own.base_s / usual.base_s) > ALIKE
                if not own.samples or (shunned and slow):
                    load.speed, endpoint.predictor = Speed(like=usual), None
            self.mean_speed = fmean(usual.base_s / endpoint.load.speed.base_s for endpoint in self.ready)

    def note_first_token(self, now: float) -> None:
        if self._eager_reviews:  # so that replicas yet to be tried do not look slower than the first
            self._eager_reviews -= 1
            self.review(now)

    def note_end(self, endpoint: Endpoint, leased: LeasedRequest) -> Verdict:
        """Judges an interactive request that had some output."""
        slo, (ttft_s, first_token_at) = self.slo, leased.first_token
        decode_s = leased.ended_at - first_token_at
        tokens = leased.whole_output_tokens if leased.began else leased.output_tokens
        still_running = len(endpoint.load.decoding) * len(self.ready)
        self.budget.note_end(missed_tpot=slo.misses_tpot(decode_s, tokens), still_running=still_running)
        verdict = slo.judge(ttft_s, self.speed.prefill_s(0, leased.tokens), decode_s, tokens)
        if self.stated_slo:  # otherwise overload is not refused, and pacing would only lengthen the queue
            self.pacing.note_end(leased.ended_at, slo.ttft_s, slow=verdict is Verdict.MISSED_TPOT)
        return verdict
