"""Runs many seeds of the chaos in virtual time. A seed replays exactly, with the same counts."""

import argparse
import logging
import os
import sys
import time
from collections import Counter

from tests.virtual.chaos import run

if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of names is part of a run
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})

parser = argparse.ArgumentParser(prog="python -m tests.virtual", description=__doc__)
parser.add_argument("--seed", type=int, default=1, help="the first")
parser.add_argument("--seeds", type=int, default=100)
parser.add_argument("--requests", type=int, default=10_000, help="at least this many for each seed")
parser.add_argument("--faults", type=int, default=100, help="for each seed")
parser.add_argument("--history", action="store_true", help="show each fault and each bad outcome")
args = parser.parse_args()
logging.disable(logging.WARNING)
outcomes, faults, began = Counter(), Counter(), time.process_time()
for seed in range(args.seed, args.seed + args.seeds):
    result = run(seed, args.requests, args.faults)
    outcomes += result.outcomes
    faults += result.faults
    print("".join(f"{line}\n" for line in result.history if args.history), end="")
    print(
        f"seed {seed}: {result.outcomes['right']} of {result.outcomes.total()} right through "
        f"{result.faults.total()} faults; the slowest took {result.slowest_s:.1f} s; digest {result.digest}",
        flush=True,
    )
for counts in (faults, outcomes):
    print("\n" + "".join(f"{count:8} {name}\n" for name, count in sorted(counts.items())), end="")
print(f"\nIt took {time.process_time() - began:.0f} s of CPU.")
sys.exit(outcomes.keys() != {"right"})
