"""The Slurm script runs, on the sim engine, with two local processes for the nodes that `srun` would use."""

import json
import os
import socket

import pytest

from tests.deploy.files import SLURM_SCRIPT
from tests.support.processes import THIS_BIN, running

pytestmark = pytest.mark.slow

SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
trap 'jobs -p | xargs -r kill; wait' TERM
"$@" &
"$@" &
wait -n
status=$?
wait
exit $status
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "in").write_text('{"prompt": "Hello"}\n' * 20)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"PATH": f"{tmp_path}:{THIS_BIN}:{os.environ['PATH']}", "SCHEDULER_PORT": str(port)}
    env |= {"SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_ID": "1"}
    words = ["m", tmp_path / "in", tmp_path / "out", "--engine", "sim"]
    return lambda *flags: running(SLURM_SCRIPT, *words, *flags, env=env)


def test_the_job_answers_every_row_and_leaves_no_process(job, tmp_path):
    with job() as run:
        assert run.popen.wait() == 0
    assert [json.loads(line)["error"] for line in (tmp_path / "out").read_text().splitlines()] == [None] * 20


def test_a_wrong_flag_ends_the_job_without_the_hours_wait(job):
    with job("--no-such-flag") as run:
        assert run.popen.wait() == 2
        assert "--no-such-flag" in run.output
