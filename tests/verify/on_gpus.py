"""`dpctl verify` on every GPU of this host, with the official wheel. Only `make test-gpu` collects it."""

import json
import os

import pytest

from dpmesh._supervisor.local import gpus
from tests.support.engines import timed_bin
from tests.support.processes import dpctl

MODEL = "Qwen/Qwen3-0.6B"  # its attention heads divide by two
LIMIT_S = 3600


@pytest.mark.timeout(LIMIT_S + 60)
@pytest.mark.parametrize("size", [1, 2], ids=["a replica on each GPU", "tensor parallel"])
def test_every_check_passes(size):
    if (count := len(gpus.choose(None, os.environ))) < size:
        pytest.skip(f"it needs {size} GPUs")
    words = ["verify", MODEL, "-tp", size, "--max-model-len", 8192, "-o", "json"]
    done = dpctl(*words, bin=timed_bin(), limit_s=LIMIT_S)
    assert done.returncode == 0, done.stderr + done.stdout
    assert json.loads(done.stdout)["checks"][0]["detail"].startswith(f"{count // size} replica(s)")
