"""Prints the tables in docs/benchmarks.md, a row at a time."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from bench.routing import workloads
from bench.routing.contest import Contest, best_rule_only, every_rule
from dpmesh._errors import UsageError
from dpmesh._simulator.peers import RULES
from dpmesh._simulator.plot import draw
from dpmesh._simulator.replay import replay


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def heading(title: str, *columns: str) -> None:
    print(f"\n{title} (at {time.process_time():.0f} s of CPU)\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def mean_lead(contests: Sequence[Contest]) -> None:
    if len(contests) == len(workloads.TRACES) and all(each.lead > 0 for each in contests):
        print(f"\nGeometric mean over the four traces: {geometric_mean(each.lead for each in contests):.2f}x")


def capacities(chosen: Sequence[workloads.Workload]) -> list[Contest]:
    heading("Capacity in requests a second, on 8 sim replicas", "Traffic", *RULES, "dpmesh", "Lead")
    contests = []
    for workload in chosen:
        contests.append(contest := every_rule(workload))
        rates = [contest.peers[rule].rate_rps for rule in RULES]
        row(workload.name, *rates, contest.ours.rate_rps, f"{contest.lead:.2f}x")
    return contests


def tails(contests: Sequence[Contest]) -> None:
    columns = (
        "Traffic",
        "Best peer",
        "Its p99",
        "dpmesh's",
        "Ratio",
        "Finished",
        "Within target",
        "p99 at own capacity",
    )
    heading("Seconds to the first token at the best peer's capacity", *columns)
    for contest in contests:
        theirs_s, ours = contest.best.first_token_p99_s, contest.ours_at_peers_rate()
        row(
            contest.workload.name,
            contest.best_peer,
            theirs_s,
            ours.first_token_p99_s,
            f"{ours.first_token_p99_s / theirs_s:.2f}x",
            f"{ours.finished} of {ours.requests}",
            f"{ours.within_target:.1%}",
            contest.ours.first_token_p99_s,
        )


def variant(name: str, usual: Sequence[Contest]) -> None:
    heading(name, "Traffic", "Best peer", "Its capacity", "dpmesh", "Lead", "p99 at own capacity")
    contests = []
    for each in usual:
        contests.append(contest := best_rule_only(each, workloads.VARIANTS[name]))
        rates = contest.best.rate_rps, contest.ours.rate_rps
        peer, lead = (contest.best_peer, f"{contest.lead:.2f}x") if rates[0] else ("none passes", "")
        row(
            each.workload.name,
            peer,
            *rates,
            lead,
            contest.ours.first_token_p99_s,
        )
    mean_lead(contests)


def plot(contests: Sequence[Contest], path: Path) -> None:
    rows = {}
    for contest in contests:
        workload, low_rps, high_rps = contest.workload, contest.best.rate_rps, contest.ours.rate_rps
        rates, peer = (
            (0.8 * low_rps, low_rps, (low_rps + high_rps) / 2),
            replace(workload.setup, policy=contest.best_peer),
        )
        rows[workload.name] = {
            "dpmesh": [*(replay(workload.traffic, workload.setup, rate) for rate in rates), contest.ours],
            peer.policy: [replay(workload.traffic, peer, rate) for rate in (*rates, high_rps)],
        }
    draw(rows, workloads.EIGHT.slo.share, path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.routing", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that holds the public traces")
    parser.add_argument(
        "--variants", nargs="*", choices=workloads.VARIANTS, help="also these, or all of them"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()
    try:
        public = list(workloads.public(args.traces))
    except UsageError as error:
        parser.error(str(error))
    if len(public) < len(workloads.TRACES):
        print(f"{args.traces} holds {len(public)} of the four public traces. {workloads.ORIGINS}")
    print("Engine timing is modelled (sim), and the peers' rules are re-implemented.")

    contests = capacities([*public, *workloads.made_up()])
    mean_lead(on_traces := contests[: len(public)])
    tails(contests)
    for name in () if args.variants is None else args.variants or workloads.VARIANTS:
        variant(name, on_traces)
    if args.plot:
        plot(on_traces or contests, args.plot)
    print(f"\nDone in {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
