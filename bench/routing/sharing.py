"""Prints the tables on sharing KV in docs/benchmarks.md: what host memory buys, and what roles do."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

from bench.routing import workloads
from bench.routing.__main__ import heading, row
from bench.routing.ceiling import ceiling_rps
from bench.routing.contest import best_of
from dpmesh._simulator.peers import RULES
from dpmesh._simulator.replay import Result, Scenario
from dpmesh._simulator.search import PRECISION, capacity
from dpmesh._simulator.traffic import Traffic
from dpmesh._slo import Slo
from dpmesh.replica._engines.holdings import Holdings
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.replica._engines.sim.host import HostMemory, Sharing

USUAL = Sharing(gib=128e9 / 2**30)
SETTINGS = {
    "128 GB": USUAL,
    "64 GB": replace(USUAL, gib=USUAL.gib / 2),
    "256 GB": replace(USUAL, gib=USUAL.gib * 2),
    "128 GB, a tenth of the bandwidth": replace(USUAL, host_gb_s=2.5, peer_gb_s=1),
}
_PREFILLERS = (4, 3, 5, 2, 6, 7, 1)  # the likeliest first
_DENSE_LOOP_S = 120  # for traces without prefixes, which run at ten times the rate of the others


def has_prefixes(traffic: Traffic) -> bool:
    return any(each.pieces for each in traffic.requests)


def setup(traffic: Traffic, sharing: Sharing, **others: object) -> Scenario:
    loop_s = workloads.EIGHT.loop_s if has_prefixes(traffic) else _DENSE_LOOP_S
    return replace(workloads.EIGHT, fleet=[Hardware(sharing=sharing)] * 8, loop_s=loop_s, **others)


def one_cache_rps(traffic: Traffic, scenario: Scenario) -> float:
    """The compute ceiling, were the fleet's host memory one LRU cache with no copies and no transfer time."""
    gib = sum(hardware.sharing.gib for hardware in scenario.fleet)
    memory, hits, tokens = HostMemory(Sharing(gib), Holdings()), 0, 0
    for each in traffic.paced(1, laps=3):
        hits, tokens = hits + memory.lookup(each.pieces), tokens + each.prompt_tokens
        memory.store([*each.pieces, (object(), each.output_tokens)])
    return ceiling_rps(traffic, scenario, hits / tokens)


def cells(found: Result | None, base: Result) -> tuple[object, ...]:
    if not found:
        return "", "", ""
    return found.rate_rps, f"{found.rate_rps / base.rate_rps:.2f}x", f"{found.cached_share:.0%}"


def memory_rows(traffic: Traffic) -> Iterator[tuple[object, ...]]:
    alone = setup(traffic, Sharing())
    base = capacity(traffic, alone, 0.95 * ceiling_rps(traffic, alone, 0.16), PRECISION**2)
    assert base
    yield "no sharing", *cells(base, base), ""
    for name, sharing in SETTINGS.items():
        if sharing.gib != USUAL.gib and not has_prefixes(traffic):
            continue
        most_rps = one_cache_rps(traffic, scenario := setup(traffic, sharing))
        has_gain = has_prefixes(traffic) and sharing.peer_gb_s == USUAL.peer_gb_s
        steps = int(math.log(0.96 * most_rps / base.rate_rps, PRECISION)) * has_gain  # on the base's grid
        found = capacity(traffic, scenario, base.rate_rps * PRECISION**steps, PRECISION)
        yield name, *cells(found, base), f"{most_rps / base.rate_rps:.2f}x"
    if has_prefixes(traffic):
        rules = {
            rule + ", counting pulls" * counts: setup(traffic, USUAL, policy=rule, counts_pulls=counts)
            for counts, rule in product((False, True), reversed(RULES))
        }
        rule, theirs = best_of(traffic, rules, base.rate_rps)
        yield f"128 GB, best peer: {rule}", *cells(theirs, base), ""


def role_rows(traffic: Traffic) -> Iterator[tuple[object, ...]]:
    whole = setup(traffic, replace(USUAL, peer_gb_s=25), slo=Slo(tpot_s=0.02))  # a network fit for a split
    base = capacity(traffic, whole, 0.85 * one_cache_rps(traffic, whole), PRECISION**3)
    assert base
    yield "dpmesh, no roles", *cells(base, base), ""
    for name, policy in (("dpmesh", whole.policy), ("lmetric", "lmetric")):
        splits = {f"{name}, {n} prefill": replace(whole, policy=policy, prefillers=n) for n in _PREFILLERS}
        split, found = best_of(traffic, splits, base.rate_rps / PRECISION**4, base.rate_rps / 2)
        yield split if found else f"{name}, no split reaches half", *cells(found, base), ""


TABLES = {"memory": memory_rows, "roles": role_rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.routing.sharing", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the public traces")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    args = parser.parse_args()
    if not (traces := workloads.public(args.traces)):
        parser.error(f"{args.traces} holds none of the public traces. {workloads.ORIGINS}")
    print("Engine timing and transfers are modelled (sim), and the peers' rules are re-implemented.")
    for table in args.tables:
        heading(f"{table}: bounded capacity", ("A second", "Against the first row", "Cached", "One cache"))
        for name, traffic in traces.items():
            for each in TABLES[table](traffic):
                row(name, *each)


if __name__ == "__main__":
    main()
