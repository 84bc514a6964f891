"""What dpmesh costs, beside the Rust routers and plain `vllm serve`. It is `make bench-overhead`.

Each figure is the median of interleaved rounds, with the lowest and the highest in brackets.
"""

import argparse
import os
import resource

import uvloop

from bench.overhead import limits, shim, timed

PARTS = [*shim.LOADS, "replicas", "workers", "saturation", "crowd", "stall", "timed"]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=5, help="of each part; `tokens` takes two more")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each sample")
    args = parser.parse_args()
    wanted, rounds = args.only or PARTS, args.rounds
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    print(f"{os.cpu_count()} cores, with a load average of {os.getloadavg()[0]:.1f} before the start")
    if loads := {name: rounds + 2 * (name == "tokens") for name in shim.LOADS if name in wanted}:
        await shim.against_routers(loads, args.seconds)
    parts = {
        "replicas": lambda: shim.by_replicas(rounds, args.seconds),
        "workers": lambda: shim.with_workers(rounds, args.seconds),
        "saturation": lambda: limits.saturation(2 * args.seconds),
        "crowd": limits.crowd,
        "stall": lambda: limits.stalled_reader(2 * args.seconds),
        "timed": lambda: timed.run(rounds),
    }
    for name, part in parts.items():
        if name in wanted:
            await part()


uvloop.run(main())
