"""The two ways to run vLLM without a GPU. `make test` installs both."""

import os

import pytest

from tests.support.processes import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOOT_LIMIT_S = 500

# vLLM 0.32 on real weights, in the community CPU build.
REAL_FLAGS = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(512 << 20)]
REAL_ENV = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
# Under `make test-gpu` the same tests use the official wheel, with up to three engines on this GPU.
if GPU := os.environ.get("REAL_GPU"):
    REAL_FLAGS += ["--gpu-memory-utilization", "0.25"]
    REAL_ENV = {"CUDA_VISIBLE_DEVICES": GPU}

# The official 0.35 wheel, with the forward pass replaced by a pause.
TIMED_FLAGS = ["--enforce-eager", "--distributed-executor-backend", "timed_executor.TimedExecutor"]
TIMED_ENV = {"PYTHONPATH": f"{ROOT}/tests/timed:{ROOT}/src"}


def require(path):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{path} is missing; `make test` installs it")
    return path


def real_bin():
    return require(ROOT / ".venv" / ("vllm" if GPU else "vllm-cpu") / "bin")


def named_vllm(folder):
    """The `vllm` command looks up its own version under a name that the community build does not have."""
    if GPU:
        return {}
    (folder / "vllm.dist-info").mkdir()
    (folder / "vllm.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    return {"PYTHONPATH": str(folder)}


def timed_bin():
    return require(ROOT / ".venv" / "vllm" / "bin")
