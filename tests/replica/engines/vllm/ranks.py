"""Checks each rank's arguments with real vLLM's own parser and config, in the given environment."""

import json
import subprocess
from pathlib import Path

from tests.replica.engines.vllm import tiny
from tests.support.engines import BOOT_LIMIT_S
from tests.support.processes import environment


def check_ranks(bin, env, tmp_path):
    models = tiny.model(tmp_path / "moe"), tiny.model(tmp_path / "dense", experts=0)
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", "-tp", "2", "--enforce-eager"]
    command = [bin / "python", "-P", Path(__file__).with_name("ranks_in_vllm.py"), *models, *flags]
    result = subprocess.run(command, env=environment(**env), capture_output=True, timeout=BOOT_LIMIT_S)
    assert result.returncode == 0, result.stderr.decode()
    found = json.loads(result.stdout.splitlines()[-1])
    common = {
        "data_parallel_size": 2,
        "data_parallel_size_local": 1,
        "data_parallel_external_lb": True,
        "data_parallel_rpc_port": 12345,
        "enable_expert_parallel": True,
        "tensor_parallel_size": 2,
    }
    for index, devices in enumerate([[0, 1], [2, 3]]):
        rank = found["ranks"][index]
        assert {name: rank[name] for name in common} == common
        assert (rank["data_parallel_rank"], rank["assigned_physical_gpu_ids"]) == (index, devices)
        assert rank["env"]["CUDA_VISIBLE_DEVICES"] == "4,5,6,7"
    assert "is a dense model" in found["dense"]
