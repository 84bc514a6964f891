"""Each of these runs a file of cases, which share a Ray cluster, in namespaces of its own."""

import subprocess

import pytest

from tests.supervisor.ray.cluster import run_isolated
from tests.support.engines import MODEL, timed_bin


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_on_the_sim_engine():
    assert run_isolated("tests/supervisor/ray/cases_sim.py") == 0


@pytest.mark.vllm
@pytest.mark.extra
def test_on_official_vllm():
    """The cluster has no network, and the timed executor needs only the configuration and the tokenizer."""
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({MODEL!r}, allow_patterns='*.json'))"
    folder = subprocess.check_output([timed_bin() / "python", "-c", code], text=True).strip()
    assert run_isolated("tests/supervisor/ray/cases_vllm.py", MODEL_FOLDER=folder) == 0
