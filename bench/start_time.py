"""How long `dpctl replicas list` takes against a running sim mesh, beside importing gRPC and nothing else."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time

from tests.support.processes import THIS_BIN, environment, sim_up

PEER = 'python -c "import grpc"'


def _timed(command: list[str]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment())
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=31)
    runs = parser.parse_args().runs
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with sim_up("--replicas", 2) as up:
        listing = [str(THIS_BIN / "dpctl"), "replicas", "list", "--scheduler", up.scheduler]
        commands = {PEER: [sys.executable, "-c", "import grpc"], "dpctl replicas list": listing}
        rounds = [{name: _timed(command) for name, command in commands.items()} for _ in range(runs + 1)][1:]

    print(f"Medians of {runs} interleaved runs, with quartiles")
    for index, clock in enumerate(("wall", "CPU")):
        quartiles = {
            name: statistics.quantiles(row[name][index] * 1000 for row in rounds) for name in commands
        }
        for name, (low, median, high) in quartiles.items():
            ratio = median / quartiles[PEER][1]
            print(f"{clock:5}{name:25}{median:5.0f} ms ({low:.0f} to {high:.0f})  {ratio:.2f}x")


if __name__ == "__main__":
    main()
