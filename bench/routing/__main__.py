"""Prints the routing tables in docs/benchmarks.md, a row at a time."""

import argparse
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from bench.routing import workloads
from bench.routing.ceiling import ceiling_rps
from bench.routing.contest import contest
from bench.routing.overload import FACTOR, QUICK_S, overload
from bench.routing.workloads import Workload
from dpmesh._errors import UsageError

SUITES = {
    "traces": lambda traces: workloads.under_slos(traces, workloads.SLOS),
    "generated": lambda _: workloads.made_up(),
    "other-slos": lambda traces: workloads.under_slos(traces, workloads.OTHER_SLOS),
    "other-fleets": workloads.on_other_fleets,
}
_CAPACITY = (
    "Best peer",
    "Its capacity",
    "dpmesh",
    "Lead",
    "Peer's p99",
    "dpmesh's",
    "Ceiling",
    "At its hits",
)
_OVERLOAD = ("Goodput", "Refused", f"Within {QUICK_S} s", "p99 of the rest")


def row(*cells: object) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    row("Traffic", "Setting", *columns)
    print("|---" * (2 + len(columns)) + "|", flush=True)


def report(title: str, chosen: Sequence[Workload], pool: Executor) -> None:
    heading(f"{title}: bounded capacity in requests a second, and p99 TTFT there in seconds", _CAPACITY)
    passed, leads = [], []
    for each, found in zip(chosen, pool.map(contest, chosen), strict=True):
        sides = found.theirs, found.ours
        cached_share = found.ours.cached_share if found.ours else 0
        row(
            *(each.name, each.setting, found.peer),
            *(side.rate_rps if side else "" for side in sides),
            f"{found.lead:.2f}x" if all(sides) else "",
            *(side.first_token_p99_s if side else "" for side in sides),
            *(ceiling_rps(each.traffic, each.setup, share) for share in (1, cached_share)),
        )
        passed += [(each, found.ours)] if found.ours else []
        leads += [found.lead] if all(sides) else []
    if leads:
        middle = f"median {median(leads):.2f}x, geometric mean {geometric_mean(leads):.2f}x"
        print(f"\nLead in {len(leads)} rows: {middle}, from {min(leads):.2f}x to {max(leads):.2f}x")

    heading(f"{title}: a minute at {FACTOR} times that capacity", _OVERLOAD)
    for each, job in [(each, pool.submit(overload, each, ours)) for each, ours in passed]:
        found = job.result()
        shares = f"{found.goodput:.2f}x", f"{found.refused:.0%}", f"{found.refused_quickly:.1%}"
        row(each.name, each.setting, *shares, found.first_token_p99_s)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.routing", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the public traces")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["traces", "generated"])
    parser.add_argument("--jobs", type=int, help="processes; default: one for each core")
    args = parser.parse_args()
    try:
        traces = workloads.public(args.traces)
    except UsageError as error:
        parser.error(str(error))
    if len(traces) < len(workloads.TRACES):
        print(f"{args.traces} holds {len(traces)} of the four public traces. {workloads.ORIGINS}")
    print("Engine timing is modelled (sim), and the peers' rules are re-implemented.")
    with ProcessPoolExecutor(args.jobs) as pool:
        for name in args.suites:
            report(name, SUITES[name](traces), pool)


if __name__ == "__main__":
    main()
