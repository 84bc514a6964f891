"""What a healthy GPU engine may be waiting for when it takes no step."""

import fcntl
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from dpmesh.replica._engines.vllm.silence import Silence, compile_caches
from tests.support.waiting import wait_until


@pytest.fixture
def silence(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return Silence(compile_caches({}))


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


@contextmanager
def child(program):
    with subprocess.Popen([program, "600"]) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def test_a_lock_explains_a_silence_only_while_another_engine_holds_it(silence, tmp_path):
    (folder := tmp_path / ".cache" / "flashinfer" / "90a" / "cached_ops" / "tmp").mkdir(parents=True)
    with (folder / "sampling.lock").open("w") as lock:
        age(tmp_path)
        assert silence.reason() == ""
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "flashinfer" in silence.reason()
    assert silence.reason() == ""


def test_a_cache_that_was_just_written_explains_a_silence(silence, tmp_path):
    (tmp_path / ".triton" / "cache" / "KEY").mkdir(parents=True)
    assert ".triton" in silence.reason()
    age(tmp_path)
    assert silence.reason() == ""


def test_a_compiler_explains_a_silence_unless_it_is_stopped(silence, tmp_path):
    (tmp_path / "nvcc").symlink_to(shutil.which("sleep"))
    with child(tmp_path / "nvcc") as compiler:
        assert silence.reason() == "nvcc is compiling a kernel"
        compiler.send_signal(signal.SIGSTOP)
        wait_until(lambda: compiler.status() == psutil.STATUS_STOPPED)
        assert silence.reason() == ""
    with child("sleep"):
        assert silence.reason() == ""
