"""A short run of `make chaos` loses no request."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import require
from tests.support.processes import ROOT


@pytest.mark.slow
def test_no_request_is_lost_in_a_short_chaos_run(tmp_path):
    require(Path(shutil.which("nft", path=f"{os.environ['PATH']}:/usr/sbin") or "/usr/sbin/nft"))
    command = [
        sys.executable,
        "-m",
        "bench.chaos",
        "--requests",
        "1000",
        "--faults",
        "16",
        "--log-dir",
        tmp_path,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
