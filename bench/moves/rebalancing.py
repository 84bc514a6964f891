"""What rebalancing gains and costs in virtual time: stalls, capacity, and the time of a rollout step."""

import argparse
import random
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from bench.routing import generated, workloads
from bench.routing.__main__ import row
from bench.routing.ceiling import ceiling_rps
from dpmesh._simulator.fleet import NEVER, Clock, ClockedEngine, SimRequest
from dpmesh._simulator.mesh import SimMesh
from dpmesh._simulator.replay import replay
from dpmesh._simulator.search import PRECISION, capacity
from dpmesh._simulator.traffic import BLOCK_TOKENS, Arrival, pieces
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.scheduler_pb2 import PRIORITY_BATCH, AssignRequest

WITHOUT = replace(workloads.EIGHT, rebalance=False)
PROMPTS, SAMPLES = 512, 8
LENGTHS = {"short": (400, 1.0, 8192), "long": (2000, 1.0, 32_768)}  # the median, its spread and the limit


def stalls() -> None:
    row("Seed", "Requests a second", "p99 stall without", "With", "Ratio", "Moves for each request")
    for seed in (2, 5):
        traffic = generated.reasoning(seed=seed)
        most_rps = capacity(traffic, WITHOUT, 5.3, PRECISION).rate_rps
        for rate_rps in (0.95 * most_rps, most_rps):
            off, on = (replay(traffic, setup, rate_rps) for setup in (WITHOUT, workloads.EIGHT))
            ratio = f"{on.stall_p99_s / off.stall_p99_s:.2f}x"
            row(seed, rate_rps, off.stall_p99_s, on.stall_p99_s, ratio, on.moves / on.requests)


def capacities(folder: Path) -> None:
    row("Traffic", "Bounded capacity without", "With", "Ratio", "Moves for each request")
    made_up = {"agents": generated.agents(), "reasoning": generated.reasoning()}
    for name, traffic in (workloads.public(folder) | made_up).items():
        off = capacity(traffic, WITHOUT, 0.9 * ceiling_rps(traffic, WITHOUT, 0), PRECISION**4)
        on = capacity(traffic, workloads.EIGHT, off.rate_rps, PRECISION)
        row(name, off.rate_rps, on.rate_rps, f"{on.rate_rps / off.rate_rps:.2f}x", on.moves / on.requests)


class _Batch(SimMesh):
    def request_for(self, request: SimRequest) -> AssignRequest:
        ask = super().request_for(request)
        ask.priority = PRIORITY_BATCH
        return ask


def _step(seed: int, median: int, spread: float, limit: int) -> list[list[Arrival]]:
    """Each prompt's samples. Half of the variance in their lengths is the prompt's own."""
    rng, groups, half = random.Random(seed), [], spread / 2**0.5
    for number in range(PROMPTS):
        tokens, usual = rng.randint(200, 1000), median * rng.lognormvariate(0, half)
        lengths = (max(1, min(limit, round(usual * rng.lognormvariate(0, half)))) for _ in range(SAMPLES))
        groups.append([Arrival(0, tokens, n, pieces([number] * 2, tokens, BLOCK_TOKENS)) for n in lengths])
    return groups


def _step_s(groups: list[list[Arrival]], how: str) -> float:
    clock, requests = Clock(), []
    engines = [ClockedEngine(clock, Hardware(), False) for _ in range(8)]
    mesh = None if how == "even" else _Batch(clock, engines, rebalance=how == "with")
    for group, engine in zip(groups, cycle(engines)):
        for arrival in group:
            requests.append(request := SimRequest.of(arrival, len(requests) + 1))
            mesh.arrive(request) if mesh else engine.submit(request)
    clock.run_until(NEVER)
    return max(request.ended_at for request in requests)


def _floor_s(groups: list[list[Arrival]]) -> float:
    """The longer of its longest sample alone on an engine, and all its work shared evenly in full batches."""
    cost, samples = Hardware().step_time, [each for group in groups for each in group]

    def context(each: Arrival) -> float:
        return each.output_tokens * (each.prompt_tokens + each.output_tokens / 2)

    def decode_us(each: Arrival) -> float:
        return cost.decode_us * each.output_tokens + cost.decode_context_us * context(each)

    longest_us = max(cost.base_us * each.output_tokens + decode_us(each) for each in samples)
    work_us = sum(map(decode_us, samples)) + sum(
        cost.prefill_us(0, group[0].prompt_tokens) for group in groups
    )
    own_context = sum(each.output_tokens**2 / 2 for each in samples)  # samples may share their prompt's KV
    return max(longest_us, (work_us + cost.base_us * own_context / Hardware.kv_tokens) / 8) / 1e6


def rollouts() -> None:
    row("Lengths", "Seed", "Even split", "Without rebalancing", "With", "Sooner by", "Of the floor")
    for name, lengths in LENGTHS.items():
        for seed in (1, 2):
            groups = _step(seed, *lengths)
            even_s, off_s, on_s = (_step_s(groups, how) for how in ("even", "without", "with"))
            row(name, seed, even_s, off_s, on_s, f"{even_s / on_s:.2f}x", f"{on_s / _floor_s(groups):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.moves.rebalancing", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the public traces")
    parser.add_argument("--only", choices=["stalls", "capacities", "rollouts"])
    args = parser.parse_args()
    for name, part in {
        "stalls": stalls,
        "capacities": lambda: capacities(args.traces),
        "rollouts": rollouts,
    }.items():
        if args.only in (None, name):
            part()
            print()
