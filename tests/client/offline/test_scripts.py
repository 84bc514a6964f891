"""Whole scripts, without a main guard, whose `LLM`s have replicas of their own."""

import os
import signal
import sys
from textwrap import dedent

import pytest

from tests.support.processes import dpctl, error_line, running
from tests.support.waiting import LIMIT_S, wait_until

PRELUDE = """
import os, signal, sys, psutil
from dpmesh import LLM, SamplingParams

def sim(name, **options):
    return LLM(name, engine="sim", **options)

def answers(llm):
    return len(llm.generate("a", SamplingParams(max_tokens=2))[0].outputs[0].text.split()) == 2

def replicas(name):
    found = [each for each in psutil.Process().children(recursive=True) if each.status() != "zombie"]
    return [each for each in found if f"--name={name}" in each.cmdline()]

def error(kind, call):
    try:
        call()
    except kind as raised:
        return str(raised)
    raise AssertionError("it did not fail")
"""


def script(body, **env):
    return running(sys.executable, "-u", "-c", PRELUDE + dedent(body), env=env)


def check(body, **env):
    """It must end well, print nothing, and leave no process and no log behind."""
    with script(body, **env) as run:
        assert (run.popen.wait(2 * LIMIT_S), run.output) == (0, "")
        assert not run.family()
        assert not run.logs()


@pytest.mark.slow
def test_models_share_a_gpu_within_its_memory_and_each_frees_its_part():
    check(
        """
        a = sim("a", gpu_memory_utilization=0.5)
        b = sim("b", gpu_memory_utilization=0.4)
        refusal = error(ValueError, lambda: sim("c", gpu_memory_utilization=0.5))
        assert "the shares of GPU 3 add up to 1.4" in refusal, refusal
        (replica,) = replicas("a")
        a.close()
        assert not replica.is_running() and answers(b)
        c = sim("c", gpu_memory_utilization=0.5)
        assert answers(c) and answers(b)
        del b
        assert not replicas("b") and answers(c)
        assert "torch" not in sys.modules
        abandoned = iter(c.generate_iter(["a", "b"], [SamplingParams(max_tokens=n) for n in (1, 100_000)]))
        next(abandoned)
        """,
        CUDA_VISIBLE_DEVICES="3",
        DPCTL_TLS_CA="the authority of another mesh",
    )


@pytest.mark.slow
def test_every_visible_gpu_is_used_and_a_fork_leaves_the_replicas_alone():
    check(
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about a fork among threads
        with sim("a", tensor_parallel_size=2) as a:
            assert sorted(each.environ()["CUDA_VISIBLE_DEVICES"] for each in replicas("a")) == ["4,5", "6,7"]
            assert answers(a)
            if not os.fork():
                sys.exit("parent process" not in error(RuntimeError, lambda: a.generate("a")))
            assert os.wait()[1] == 0 and answers(a)
        assert not psutil.Process().children(recursive=True)
        """,
        CUDA_VISIBLE_DEVICES="4,5,6,7",
    )


@pytest.mark.slow
def test_a_wrong_argument_and_a_failed_load_raise_with_the_cause():
    body = """
        print(error(ValueError, lambda: sim("a", max_num_seq=3)))
        print(error(RuntimeError, lambda: sim("broken", sim_crash_on="broken")))
    """
    with script(body) as run:
        assert run.popen.wait(LIMIT_S) == 0
        assert run.output.startswith("sim engine: unrecognized arguments: --max-num-seq 3\n")
        assert "model 'broken' failed to load" in run.output.splitlines()[-1]
        assert "failed to load" in run.logs()


@pytest.mark.slow
@pytest.mark.parametrize("poll_s", [0.05, 3], ids=["the exit is seen first", "the call fails first"])
def test_a_supervisor_that_is_killed_is_the_error_of_the_next_call_and_its_logs_are_kept(poll_s):
    body = f"""
        import socket, time
        from dpmesh import MeshError
        from dpmesh._process import child
        socket.setdefaulttimeout(60)
        a = sim("a")
        (supervisor,) = (p for p in psutil.Process().children() if "-m" in p.cmdline())
        child._POLL_INTERVAL_S = {poll_s}
        time.sleep(0.2)
        supervisor.kill()
        time.sleep(1)
        print(error(MeshError, lambda: a.generate("a", SamplingParams(max_tokens=100_000))))
    """
    with script(body) as run:
        assert run.popen.wait(LIMIT_S) == 0
        assert run.output.startswith("the mesh stopped unexpectedly: ended by a signal")
        assert run.logs()


@pytest.mark.slow
def test_a_private_mesh_refuses_others_survives_ctrl_c_and_dies_with_its_script():
    body = """
        a = sim("a")
        (scheduler,) = (word for word in replicas("a")[0].cmdline() if word.startswith("--scheduler="))
        try:
            print(scheduler)
            a.generate("a", SamplingParams(max_tokens=100_000))
        except KeyboardInterrupt:
            print("answers", answers(a))
        signal.pause()
    """
    with script(body) as run:
        assert "token" in error_line(dpctl("generate", "a", run.expect(r"(--scheduler=\S+)\n")[1]))
        os.killpg(run.popen.pid, signal.SIGINT)
        run.expect("answers True")
        run.popen.kill()
        wait_until(lambda: not run.family())
