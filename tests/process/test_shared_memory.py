"""The shared memory of --kv-share ends with its replica."""

import subprocess
import sys

import pytest

from dpmesh._process.memory import free_memory
from dpmesh._process.shared_memory import naming_memory

KILLED_WHILE_LOADING = """
import os, pathlib, sys
from dpmesh._process.shared_memory import naming_memory
with naming_memory(folder := pathlib.Path(sys.argv[1])) as name:
    (folder / f"vllm_offload_{name}.mmap").touch()
    os.kill(os.getpid(), 9)
"""


def test_a_load_removes_its_own_files_and_no_others(tmp_path):
    (foreign := tmp_path / "vllm_offload_other.mmap").touch()
    with naming_memory(tmp_path) as name:
        files = [tmp_path / f"vllm_offload_{name}{end}" for end in (".mmap", ".mmap.1", "_dp1.mmap")]
        for file in files:
            file.touch()
        with naming_memory(tmp_path):
            pass
        assert all(file.exists() for file in files)
    assert list(tmp_path.iterdir()) == [foreign]


@pytest.mark.slow
def test_the_files_of_a_replica_that_was_killed_go_before_free_memory_is_counted(tmp_path):
    (folder := tmp_path / "dev/shm").mkdir(parents=True)
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_LOADING, folder]).returncode == -9
    assert len(list(folder.iterdir())) == 2
    free_memory(tmp_path)
    assert list(folder.iterdir()) == []
