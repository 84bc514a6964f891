"""The actor's own work, called directly."""

import tempfile

import pytest

from dpmesh._process.child import Command
from dpmesh._supervisor.local.gpus import installed
from dpmesh._supervisor.local.shares import GpuShares
from dpmesh._supervisor.ray.runner import ProcessUpdate, Runner

pytestmark = pytest.mark.slow

PRINTS = Command("this", [])


async def to_the_end(runner):
    update, output = ProcessUpdate(), ""
    while update.exit_code is None:
        update = await runner.update(update)
        output += update.output
    return output, update.exit_code


async def test_an_update_whose_answer_was_lost_is_given_again():
    await (runner := Runner()).start(PRINTS, None, "")
    assert (await runner.update(ProcessUpdate())).output.startswith("The Zen")
    output, code = await to_the_end(runner)
    assert (output.count("The Zen"), code) == (1, 0)


async def test_on_a_shared_gpu_it_starts_only_in_its_turn(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stopped, patient, alone = Runner(), Runner(), Runner()
    async with GpuShares("sim", installed()).turn_to_load(["0"]):
        for runner in (stopped, patient):
            await runner.start(PRINTS, None, "sim")
        await alone.start(PRINTS, None, "")
        await to_the_end(alone)  # by which time the others would have printed too
        await stopped.stop()
        assert await to_the_end(stopped) == ("", 0)
    assert "The Zen" in (await to_the_end(patient))[0]
