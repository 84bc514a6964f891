"""Replays traffic at one rate, and measures the result against the SLO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dpmesh._config.scheduler import SchedulerSettings
from dpmesh._errors import UsageError
from dpmesh._limits import MAX_TRACE_REQUESTS
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, FrontTime, SimRequest
from dpmesh._simulator.mesh import SimMesh
from dpmesh._simulator.peers import RULES, Peer, SplitPeer
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import GRACE_TOKENS, TAIL_FACTOR, TAIL_SHARE, Slo
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.scheduler._routing.policy import POLICIES

POLICY_NAMES = (*POLICIES, *RULES)
GROWTH_LIMIT = 0.01  # of the prompt tokens that arrive meanwhile; a queue that gains more is growing
_LEAST_LAPS = 2


@dataclass(frozen=True)
class Scenario:
    """The fleet, the routing rule and the SLO that traffic is replayed against."""

    fleet: Sequence[Hardware]  # the first sets the cold prefill time in the SLO
    policy: str = SchedulerSettings.policy
    slo: Slo = field(default_factory=Slo)
    plans_ahead: bool = False
    loop_s: float = 0  # repeat the traffic for at least this long, and fail if the queue grows
    front: FrontTime = field(default_factory=FrontTime)
    bounded: bool = False  # a rate passes only if the tail is within its bound too
    rebalance: bool = True
    prefillers: int = 0  # so many replicas only prefill, and the others only decode
    counts_pulls: bool = False  # see `Peer`

    def ttft_limit_s(self, request: SimRequest) -> float:
        return self.slo.ttft_limit_s(self.fleet[0].cold_prefill_s(request.prompt_tokens))

    def met(self, request: SimRequest) -> bool:
        first_in_time = request.first_token_at - request.arrived_at <= self.ttft_limit_s(request)
        decode_s = request.ended_at - request.first_token_at
        return first_in_time and not self.slo.misses_tpot(decode_s, request.max_tokens)

    def within_bound(self, request: SimRequest) -> bool:
        return request.first_token_at - request.arrived_at <= TAIL_FACTOR * self.ttft_limit_s(request)


@dataclass(frozen=True)
class Result:
    """The figures of one replay. Its fields are the JSON of `dpctl simulate`."""

    replicas: int
    rate_rps: float
    requests: int
    passed: bool
    within_target: float  # a share of all requests
    finished: int  # the others were refused, and have no part in the figures below
    first_token_p50_s: float
    first_token_p99_s: float
    token_p50_s: float
    token_p99_s: float
    cached_share: float
    within_bound: float  # the share of all requests whose TTFT is at most TAIL_FACTOR times their limit
    stall_p99_s: float  # of each request's longest wait between two tokens
    moves: int
    host_share: float  # the parts of `cached_share` that were loaded from host memory, and pulled from peers
    peer_share: float


def replay(traffic: Traffic, scenario: Scenario, rate_rps: float) -> Result:
    return _measure(play(traffic, scenario, rate_rps), traffic, scenario, rate_rps)


def trial(traffic: Traffic, scenario: Scenario, rate_rps: float) -> Result | None:
    """A replay that passes, or None as soon as it cannot."""
    requests = play(traffic, scenario, rate_rps, give_up=True)
    result = _measure(requests, traffic, scenario, rate_rps) if requests else None
    return result if result and result.passed else None


def play(traffic: Traffic, scenario: Scenario, rate_rps: float, *, give_up: bool = False) -> list[SimRequest]:
    """The requests, all ended or refused. With `give_up`, none once too many have missed the SLO."""
    size = len(traffic.requests)
    laps = max(_LEAST_LAPS, math.ceil(scenario.loop_s * rate_rps / size)) if scenario.loop_s else 1
    if laps * size > MAX_TRACE_REQUESTS:
        raise UsageError(
            f"--loop at {rate_rps:.4g} a second passes the limit of {MAX_TRACE_REQUESTS} requests"
        )
    clock = Clock()
    engines = [
        ClockedEngine(clock, hardware, scenario.plans_ahead, scenario.front) for hardware in scenario.fleet
    ]
    router = _router(clock, engines, scenario)
    requests: list[SimRequest] = []
    unsettled: list[SimRequest] = []
    misses_left = (1 - scenario.slo.share) * laps * size + 1e-9
    for arrival in traffic.paced(rate_rps, laps):
        clock.run_until(arrival.at_s)
        requests.append(request := SimRequest.of(arrival, len(requests) + 1))
        unsettled.append(request)
        router.arrive(request)
        if give_up and len(requests) % 256 == 0:
            misses_left -= sum(not scenario.met(request) for request in unsettled if request.settled)
            unsettled = [request for request in unsettled if not request.settled]
            if misses_left < 0:
                return []
    clock.run_until(NEVER)
    return requests


def _router(clock: Clock, engines: Sequence[ClockedEngine], scenario: Scenario) -> SimMesh | Peer:
    policy, prefillers = scenario.policy, scenario.prefillers
    if policy not in RULES:
        return SimMesh(
            clock, engines, scenario.slo, policy, rebalance=scenario.rebalance, prefillers=prefillers
        )
    if prefillers:
        return SplitPeer(policy, engines, prefillers, counts_pulls=scenario.counts_pulls)
    return Peer(policy, engines, counts_pulls=scenario.counts_pulls)


def _measure(requests: Sequence[SimRequest], traffic: Traffic, scenario: Scenario, rate_rps: float) -> Result:
    done = [request for request in requests if not request.refused]
    first_token_s = sorted(request.first_token_at - request.arrived_at for request in done)
    prompt_tokens = sum(request.prompt_tokens for request in done)
    token_s = sorted(map(_tpot_s, done))
    within_target = sum(map(scenario.met, done)) / len(requests)
    within_bound = sum(map(scenario.within_bound, done)) / len(requests)
    in_time = within_target >= scenario.slo.share and (within_bound >= TAIL_SHARE or not scenario.bounded)
    return Result(
        replicas=len(scenario.fleet),
        rate_rps=rate_rps,
        requests=len(requests),
        passed=in_time and not _queue_grows(requests, len(traffic.requests)),
        within_target=within_target,
        finished=len(done),
        first_token_p50_s=_percentile(first_token_s, 0.5),
        first_token_p99_s=_percentile(first_token_s, 0.99),
        token_p50_s=_percentile(token_s, 0.5),
        token_p99_s=_percentile(token_s, 0.99),
        cached_share=sum(request.cached_tokens or 0 for request in done) / prompt_tokens,
        within_bound=within_bound,
        stall_p99_s=_percentile(sorted(request.stalls.longest_s for request in done), 0.99),
        moves=sum(request.moves for request in done),
        host_share=sum(request.first_fetched.host_tokens for request in done) / prompt_tokens,
        peer_share=sum(request.first_fetched.peer_tokens for request in done) / prompt_tokens,
    )


def _queue_grows(requests: Sequence[SimRequest], lap: int) -> bool:
    """Compares the prompts with no first token, refused ones too, after the middle lap and after the last."""
    middle = len(requests) // lap // 2 * lap
    if not middle:
        return False

    def queued_tokens(arrived: int) -> int:
        now = requests[arrived - 1].arrived_at
        return sum(request.prompt_tokens for request in requests[:arrived] if request.first_token_at > now)

    gain = queued_tokens(len(requests)) - queued_tokens(middle)
    return gain > GROWTH_LIMIT * sum(request.prompt_tokens for request in requests[middle:])


def _tpot_s(request: SimRequest) -> float:
    return (request.ended_at - request.first_token_at) / max(GRACE_TOKENS, request.max_tokens)


def _percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]
