"""One multi-turn workload on timed vLLM engines, behind dpmesh and its peers. It is `make bench-live`."""

import argparse
import asyncio
import time
from dataclasses import replace
from functools import partial

from bench.live import fronts
from bench.live.load import replay
from bench.live.report import HEADING, cpu_s, report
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
    print(HEADING)
    for front in args.only or FRONTS:
        for name, url, told in starts[front](fronts.Fleet(args.speed, args.engines)):
            for run in range(args.runs):
                began, cpu_before_s = time.monotonic(), cpu_s()
                outcomes = asyncio.run(replay(url, requests, sessions, f"{name} {told} {run}"))
                cores = (cpu_s() - cpu_before_s) / (time.monotonic() - began)
                for setup in setups:
                    if told in (None, setup.slo):
                        report(name, outcomes, setup, cores)


main()
