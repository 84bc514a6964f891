"""Cancelling a call to vLLM's app stops its stream."""

import json
import subprocess

import pytest

from tests.support.engines import real_bin, timed_bin
from tests.support.processes import ROOT

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("bin_of", [real_bin, timed_bin])
def test_a_cancel_stops_a_stream_even_behind_a_middleware_that_holds_back_its_head(bin_of):
    command = [bin_of() / "python", "-P", ROOT / "tests/replica/engines/vllm/asgi_cancel.py"]
    done = subprocess.run(command, capture_output=True, env={"PYTHONPATH": str(ROOT / "src")}, timeout=120)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"plain": True, "buffered": True}
