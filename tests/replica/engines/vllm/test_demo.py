"""`make demo` streams from two real replicas."""

import pytest

from tests.support.engines import BOOT_LIMIT_S, real_bin
from tests.support.processes import ROOT, running


@pytest.mark.vllm
@pytest.mark.extra
def test_the_demo_gets_answers_from_two_real_replicas():
    with running(real_bin() / "python", ROOT / "examples" / "demo.py") as demo:
        assert demo.popen.wait(BOOT_LIMIT_S) == 0
        assert "Paris" in demo.output
        assert "Both replicas served requests" in demo.output
