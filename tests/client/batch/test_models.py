"""Which model a batch on a running mesh uses, and what a resume may change about it."""

import hashlib
import json

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import batch as command
from dpmesh._errors import StartError, UsageError
from dpmesh.client._batch.dispatch import BatchReply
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


async def test_rows_for_a_hosted_model_stop_the_batch_until_a_flag_overrides_them(mesh, batch, tmp_path):
    row = {"url": "/v1/completions", "body": {"model": "gpt-4o-mini", "prompt": "Hello"}}
    (tmp_path / "in").write_text(json.dumps(row))
    await mesh.start(*FAST)
    for flags in ([], ["--name", "m"], ["--model", "m"]):  # the last would fail to load, if it tried
        with pytest.raises(UsageError, match=r"'gpt-4o-mini', but the mesh serves 'm'; --override-model m "):
            await batch(*flags)
    with pytest.raises(UsageError, match="give one of those to --override-model"):
        await batch("--override-model", "other")
    assert not (tmp_path / "out").exists()
    assert await batch("--override-model", "m") == ["m"]


def test_a_format_is_not_taken_for_the_output_files_name():
    with pytest.raises(UsageError, match=r"write \./json"):
        parse(["batch", "in", "-o", "json"])
    assert parse(["batch", "in", "-o", "./json"]).output.name == "json"
    assert parse(["batch", "in", "-o", "./-"]).output != parse(["batch", "in", "-o", "-"]).output


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Runs a batch of two rows with replicas of its own, of which each run answers only one."""
    (tmp_path / "in").write_text('{"prompt": "Hello"}\n' * 2)

    async def answer_one(config, source, output):
        output.write(next(source.outlines(output.is_done)).key, BatchReply("id", 200, b"{}"))
        raise InterruptedError(0, "one row is done")

    async def resume(flags):
        words = f"batch {tmp_path}/in -o {tmp_path}/out --model m --engine sim {flags}"
        with pytest.raises(StartError, match="one row is done"):
            await command.batch(parse(words.split()))
        return [json.loads(line)["id"] for line in (tmp_path / "out").read_text().splitlines()]

    monkeypatch.setattr(command, "_run_on_own_replicas", answer_one)
    return resume


@pytest.mark.parametrize(
    ("first", "second"), [("-ep", "--enable-expert-parallel"), ("-ep", ""), ("--quantization=x", "-q x")]
)
async def test_a_resume_may_spell_a_flag_another_way(resume, first, second):
    await resume(first)
    assert len(await resume(second)) == 2


async def test_an_output_that_hashed_short_flags_as_typed_resumes(resume, tmp_path):
    (own_id,) = await resume("-ep -q x -tp 2")
    typed = b'{"engine": "sim", "flags": {"ep": [], "q": ["x"]}, "model": "m"}'
    old_hash, output = hashlib.sha256(typed).hexdigest()[:12], tmp_path / "out"
    output.write_text(output.read_text().replace(own_id.split("-")[2], old_hash))
    hashes = [row_id.split("-")[2] for row_id in await resume("-ep -q x -tp 2")]
    assert hashes == [old_hash, own_id.split("-")[2]]
