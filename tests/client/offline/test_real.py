"""Whole scripts on vLLM: the documented example on real weights, and two replicas of the newest version."""

import re
from pathlib import Path

import pytest

from tests.support.engines import BOOT_LIMIT_S, MODEL, REAL_ENV, TIMED_ENV, real_bin, timed_bin
from tests.support.processes import ROOT, running

SCRIPT = """
import runpy, sys, psutil
example = runpy.run_path(sys.argv[1])
assert "torch" not in sys.modules and "vllm" not in sys.modules
engines = [each for each in psutil.Process().children(recursive=True) if "EngineCore" in each.name()]
assert len(engines) == 2, "the closed model's engine is still there"
"""


@pytest.mark.vllm
@pytest.mark.extra
@pytest.mark.timeout(3 * BOOT_LIMIT_S)
def test_three_models_run_in_one_script_that_imports_no_torch():
    with running(
        real_bin() / "python", "-c", SCRIPT, ROOT / "examples" / "two_models.py", env=REAL_ENV
    ) as run:
        assert run.popen.wait(3 * BOOT_LIMIT_S) == 0
        assert not run.family()
        assert run.output.count("distance: ") == 2


@pytest.mark.vllm
@pytest.mark.extra
@pytest.mark.timeout(3 * BOOT_LIMIT_S)
def test_the_rl_loop_learns_from_fresh_rollouts_though_a_replica_dies_in_an_update():
    with running(real_bin() / "python", ROOT / "examples" / "rl_loop.py", "--kill", env=REAL_ENV) as run:
        assert run.popen.wait(3 * BOOT_LIMIT_S) == 0, run.output
        print(run.output)
        steps = re.findall(r"version (\d+): reward (\S+), .* at most (\S+)", run.output)
        versions, rewards, gaps = (list(map(float, column)) for column in zip(*steps, strict=True))
        assert versions == list(range(12))
        assert rewards[-1] > rewards[0] + 0.2
        assert max(gaps) < 0.001
        assert run.output.count("it was lost meanwhile") == 1


@pytest.mark.vllm
@pytest.mark.extra
def test_two_replicas_split_samples_parse_reasoning_and_outlive_a_death():
    env = {"PYTHONPATH": f"{TIMED_ENV['PYTHONPATH']}:{ROOT}"}
    with running(timed_bin() / "python", Path(__file__).with_name("timed.py"), MODEL, env=env) as run:
        assert run.popen.wait(BOOT_LIMIT_S) == 0, run.output
