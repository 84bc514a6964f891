"""One multi-turn workload on timed vLLM engines, behind dpmesh and its peers. It is `make bench-live`."""

import argparse
import asyncio
import math
import time
from dataclasses import replace
from functools import partial

import psutil

from bench.live import fronts
from bench.live.load import Outcome, meets, replay
from bench.routing.generated import agents
from dpmesh._simulator import search
from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.traffic import Arrival
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.hardware import Hardware

FRONTS = "dpmesh", "vllm-router", "vllm", "attached"
SLOS = Slo(), Slo(ttft_s=3, tpot_s=0.04)  # at an H100's speed
_SYSTEM_PROMPT_PIECES = 16


def session_of(request: Arrival, index: int) -> str:
    """For peers that want a session id. A first turn under one piece long cannot be told from its session."""
    own = request.pieces[_SYSTEM_PROMPT_PIECES:]
    return str(own[0][0] if own else index)


def cpu_s() -> float:
    """Of the engines, the balancer and this load generator."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def report(name: str, outcomes: list[Outcome | None], setup: Scenario, cores: float) -> None:
    done = list(filter(None, outcomes))
    first_s = sorted(outcome.first_token_s for outcome in done)
    tokens = sum(outcome.request.prompt_tokens for outcome in done)
    print(
        f"{name:36}{setup.slo.ttft_s:5g}s{setup.slo.tpot_s:6g}s"
        f"{sum(meets(outcome, setup) for outcome in outcomes) / len(outcomes):12.1%}"
        f"{first_s[len(done) // 2]:10.2f}s{first_s[math.ceil(0.99 * len(done)) - 1]:10.2f}s"
        f"{sum(outcome.cached_tokens for outcome in done) / tokens:8.1%}"
        f"{sum(outcome.expected_cached_tokens for outcome in done) / tokens:10.1%}"
        f"{len(outcomes) - len(done):9}{cores:12.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, default=0.25, help="of the engines, against an H100")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--engines", type=int, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rate", type=float, help="requests a second; default: dpmesh's simulated capacity")
    parser.add_argument("--only", choices=FRONTS, action="append", help="run only these rows")
    parser.add_argument("--policy", choices=fronts.ROUTER_POLICIES, action="append", help="of vllm-router's")
    args = parser.parse_args()
    slos = [replace(slo, ttft_s=slo.ttft_s / args.speed, tpot_s=slo.tpot_s / args.speed) for slo in SLOS]
    starts = {
        "dpmesh": partial(fronts.dpmesh, slos=slos),
        "vllm-router": partial(fronts.vllm_router, policies=args.policy or fronts.ROUTER_POLICIES),
        "vllm": fronts.vllm_data_parallel,
        "attached": partial(fronts.attached, slos=slos),
    }

    fleet, traffic = [Hardware(speed=args.speed)] * args.engines, agents(args.requests)
    setups = [Scenario(fleet, slo=slo, plans_ahead=True, bounded=True) for slo in slos]
    rate_rps = args.rate or min(search.capacity(traffic, setup).rate_rps for setup in setups)
    requests = list(traffic.paced(rate_rps))
    sessions = [session_of(request, index) for index, request in enumerate(requests)]
    print(
        f"{len(requests)} requests at {rate_rps:.3g} a second, on {args.engines} timed engines at "
        f"{args.speed} of an H100's speed.\n"
    )
    print(f"{'':36}  TTFT   TPOT  within SLO  first p50  first p99  cached  expected  refused  cores used")
    for front in args.only or FRONTS:
        for name, url, told in starts[front](args.speed, args.engines):
            for run in range(args.runs):
                began, cpu_before_s = time.monotonic(), cpu_s()
                outcomes = asyncio.run(replay(url, requests, sessions, f"{name} {told} {run}"))
                cores = (cpu_s() - cpu_before_s) / (time.monotonic() - began)
                for setup in setups:
                    if told in (None, setup.slo):
                        report(name, outcomes, setup, cores)


main()
