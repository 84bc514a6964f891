"""The protos stay compatible with the release's, on the wire, in JSON and in generated code."""

import json
import subprocess

import pytest

from tests.compat.facts import RELEASED
from tests.support.engines import require
from tests.support.processes import ROOT

RULES = {"version": "v2", "breaking": {"use": ["FILE"]}}  # the strictest, since users import stubs by file


@pytest.mark.slow
def test_buf_finds_no_breaking_change():
    buf = require(ROOT / ".venv" / "buf" / "bin" / "buf")
    command = [buf, "breaking", "--against", RELEASED / "protos.binpb", "--config", json.dumps(RULES)]
    result = subprocess.run(command, cwd=ROOT / "protos", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
