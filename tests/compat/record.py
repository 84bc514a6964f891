"""This script records the release that is installed in .venv/released. `make record-release` runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compat import batches, declared, facts
from tests.compat.observed import observe
from tests.compat.users import RELEASED_BIN, printed
from tests.support.processes import dpctl, sim_up


def record_surface():
    found = json.loads(subprocess.check_output([RELEASED_BIN / "python", "-P", declared.__file__]))
    with tempfile.TemporaryDirectory() as folder:
        found |= observe(RELEASED_BIN, Path(folder))
    for kind, each in found.items():
        facts.save(kind, each)


def record_batches(folder):
    """An output that is there already stays, since it holds times and random ids."""
    folder.mkdir(parents=True, exist_ok=True)
    with sim_up("--replicas", 1, bin=RELEASED_BIN) as up:
        printed(up.dpctl("lora", "add", "sql", "org/sql", "-o", "json", bin=RELEASED_BIN))
        for name, flags in (batches.HALF_DONE | batches.FINISHED).items():
            if (output := folder / f"{name}.jsonl").exists():
                continue
            result = dpctl(*batches.command(name, flags, output, up.scheduler), bin=RELEASED_BIN)
            assert result.returncode == 0, result.stderr
            if name in batches.HALF_DONE:  # as a kill leaves it: out of order, and torn
                lines = output.read_bytes().splitlines(keepends=True)
                output.write_bytes(lines[3] + lines[0] + lines[4] + lines[1][:150])


if __name__ == "__main__":
    record_surface()
    record_batches(batches.OUTPUTS / sys.argv[1])
