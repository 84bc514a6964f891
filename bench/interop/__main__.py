"""Runs other people's clients, unchanged, against the shim, on real weights."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench.interop.servers import serving
from bench.interop.tools import CHECKS, Mismatch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.interop", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    names, failed = parser.parse_args().only, False
    print("Starting two replicas and plain `vllm serve`, on a CPU", flush=True)
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as servers:
        for name in names:
            try:
                print(f"ok    {name:18}{CHECKS[name](servers, Path(folder))}", flush=True)
            except Mismatch as mismatch:
                print(f"FAIL  {name:18}{mismatch}", flush=True)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
