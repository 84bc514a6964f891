"""Agents whose contexts overflow the GPUs' caches, with KV in host memory and without. Timed vLLM engines."""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Iterator
from functools import partial
from itertools import count

from bench.live import fronts
from bench.live.load import Outcome, answer_key, replay
from bench.live.report import HEADING, cpu_s, report
from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.traffic import Arrival
from dpmesh._slo import Slo
from dpmesh.replica._engines.sim.batcher import Hardware

FRONTS = "shared", "unshared", "vllm-router"
SLO = Slo(ttft_s=0.5, tpot_s=0.02)  # at an H100's speed
_TOKEN_BYTES = 256  # in the timed executor; an 8B model has 512 times as many
_SYSTEM_PROMPT = 0, 2000
_TURNS = 8


def turns(agents: int, rate_rps: float, requests: int) -> list[tuple[Arrival, str]]:
    """Each agent takes one task after another. A turn repeats the last answer, and adds a tool's result."""
    rng, keys, gap_s = random.Random(1), count(1), agents / rate_rps

    def agent() -> Iterator[tuple[Arrival, str]]:
        at_s, left = rng.uniform(0, gap_s), rng.randint(1, _TURNS)
        while at_s < 2 * requests / rate_rps:
            pieces = [_SYSTEM_PROMPT, (task := next(keys), rng.randint(2000, 8000))]
            for _ in range(left):
                tokens, output = sum(size for _, size in pieces), rng.randint(40, 160)
                yield Arrival(at_s, tokens, output, pieces), str(task)
                pieces = [*pieces, (answer_key(pieces), output), (next(keys), rng.randint(200, 1400))]
                at_s += gap_s * rng.uniform(0.5, 1.5)
            left = _TURNS

    return sorted((turn for _ in range(agents) for turn in agent()), key=lambda turn: turn[0].at_s)[:requests]


def prediction(outcomes: list[Outcome | None]) -> str:
    pairs = [(each.expected_cached_tokens, each.cached_tokens) for each in outcomes if each]
    pairs = [(said, found) for said, found in pairs if said is not None]
    cached = sum(found for _, found in pairs)
    over, under = (sum(max(0, sign * (said - found)) for said, found in pairs) / cached for sign in (1, -1))
    exact = sum(said == found for said, found in pairs) / len(pairs)
    errors = f"{over:.2%} too many cached tokens and {under:.2%} too few"
    return f"  {len(pairs)} leases expected {errors}; {exact:.0%} were exact."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, default=0.25, help="of the engines, against an H100")
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--agents", type=int, default=48)
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--rate", type=float, default=2, help="requests a second")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--gpu-tokens", type=int, default=98_304, help="of KV on each engine")
    parser.add_argument("--host-tokens", type=int, default=393_216, help="of KV in each one's host memory")
    parser.add_argument("--only", choices=FRONTS, action="append", help="run only these rows")
    parser.add_argument("--policy", choices=fronts.ROUTER_POLICIES, action="append", help="of vllm-router's")
    args = parser.parse_args()

    slo = Slo(ttft_s=SLO.ttft_s / args.speed, tpot_s=SLO.tpot_s / args.speed)
    setup, host_bytes = Scenario([Hardware(speed=args.speed)], slo=slo), args.host_tokens * _TOKEN_BYTES
    extra = {"cpu_bytes_to_use": host_bytes, "offload_prompt_only": False, "self_describing_kv_events": True}
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    offloading = "--kv-transfer-config", json.dumps(connector | {"kv_connector_extra_config": extra})
    fleet = fronts.Fleet(args.speed, args.engines, args.gpu_tokens)
    starts = {
        "shared": partial(fronts.dpmesh, fleet, [slo], "--kv-share", host_bytes / 2**30),
        "unshared": partial(fronts.dpmesh, fleet, [slo]),
        "vllm-router": partial(fronts.vllm_router, fleet, args.policy or fronts.ROUTER_POLICIES, *offloading),
    }
    requests, sessions = zip(*turns(args.agents, args.rate, args.requests), strict=True)
    print(
        f"{len(requests)} turns of {args.agents} agents at {args.rate:g} a second, on {args.engines} timed "
        f"engines at {args.speed} of an H100's speed.\nEach has {args.gpu_tokens:,} tokens of KV, and "
        f"{args.host_tokens:,} in host memory except under plain dpmesh.\n\n{HEADING}"
    )
    for front in args.only or FRONTS:
        for name, url, told in starts[front]():
            for run in range(args.runs):
                began, cpu_before_s = time.monotonic(), cpu_s()
                outcomes = asyncio.run(replay(url, requests, sessions, f"{name} {run}", dictates=True))
                report(name, outcomes, setup, (cpu_s() - cpu_before_s) / (time.monotonic() - began))
                if told:
                    print(prediction(outcomes), flush=True)


if __name__ == "__main__":
    main()
