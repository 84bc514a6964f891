"""Which model a batch on a running mesh uses, and what a resume may change about it."""

import json

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import batch as command
from dpmesh._errors import UsageError
from tests.support.local import FAST
from tests.support.waiting import until


@pytest.fixture
def batch(mesh, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "Hello"}\n' * 5)

    async def batch(*flags):
        words = ["batch", tmp_path / "in", "-o", tmp_path / "out", "--scheduler", mesh.scheduler, *flags]
        await command.batch(parse(list(map(str, words))))
        lines = (tmp_path / "out").read_text().splitlines()
        return [json.loads(line)["response"]["body"]["model"] for line in lines]

    return batch


async def test_rows_that_name_no_model_keep_theirs_when_another_joins(mesh, batch, monkeypatch):
    await mesh.start(*FAST)
    run = command.run

    async def after_another_joins(*args):
        await mesh.add_replica(*FAST, model="other")
        await run(*args)

    monkeypatch.setattr(command, "run", after_another_joins)
    assert await batch() == ["m"] * 5


async def test_a_resume_may_spell_out_the_model_but_not_change_to_its_adapter(mesh, batch):
    caller = await mesh.start(*FAST)
    admission = mesh.replicas[0].admission
    admission.info.models.append("adapter")
    admission.changed.set()

    async def listed():
        return "adapter" in (await caller.client.status())[0].aliases

    await until(listed)
    assert await batch() == await batch("--name", "m") == ["m"] * 5
    with pytest.raises(UsageError, match="another model or other flags"):
        await batch("--name", "adapter")


def test_a_format_is_not_taken_for_the_output_files_name():
    with pytest.raises(UsageError, match=r"write \./json"):
        parse(["batch", "in", "-o", "json"])
    assert parse(["batch", "in", "-o", "./json"]).output.name == "json"
