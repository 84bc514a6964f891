"""Runs other people's clients, unchanged, against the shim and on `dpmesh.LLM`, on real weights."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.interop.servers import serving
from bench.interop.tools import CHECKS, OFFLINE_CHECKS, Mismatch


def _passes(name: str, check: Callable[..., str], *arguments: object) -> bool:
    try:
        print(f"ok    {name:18}{check(*arguments)}", flush=True)
    except Mismatch as mismatch:
        print(f"FAIL  {name:18}{mismatch}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.interop", description=__doc__)
    every = [*OFFLINE_CHECKS, *CHECKS]
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        passed = [_passes(name, OFFLINE_CHECKS[name], folder) for name in names if name in OFFLINE_CHECKS]
        if online := [name for name in names if name in CHECKS]:
            print("Starting two replicas and plain `vllm serve`, on a CPU", flush=True)
            with serving(folder) as servers:
                passed += [_passes(name, CHECKS[name], servers, folder) for name in online]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
