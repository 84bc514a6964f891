"""Every shape of request is cut by a loss and by a move, between two replicas of each build of vLLM."""

import asyncio
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.continuation.cutting import approximately, check_cuts
from tests.continuation.shapes import LONG_SHAPES, MARK_ID, SHAPES, answer
from tests.replica.engines.vllm import tiny
from tests.support import engines
from tests.support.processes import starting_up
from tests.support.waiting import until

pytestmark = [pytest.mark.vllm, pytest.mark.extra]

FLAGS = ["--name", "m", "--replicas", 2, "--max-model-len", 2048, "--max-num-seqs", 64, "--enable-scale-out"]
FLAGS += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
FLAGS += ["--default-chat-template-kwargs", '{"enable_thinking": false}']
FLAGS += ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
LORA = ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "o_proj"]
POINTS = {
    "timed": [
        (first, second) for first, second in zip((1, 2, 3, 4, 6, 9, 13, 20), (1, 3, 2) * 3, strict=False)
    ],
    "real": [(2, 3), (6, 2), (13, 4)],
}


@pytest.fixture(scope="module", params=["timed", "real"])
def up(request, tmp_path_factory):
    folder, is_real = tmp_path_factory.mktemp("tokenizer"), request.param == "real"
    python = (bin := engines.real_bin() if is_real else engines.timed_bin()) / "python"
    subprocess.run(
        [python, "-P", Path(__file__).with_name("tokenizer.py"), engines.MODEL, folder], check=True
    )
    flags = [*engines.REAL_FLAGS, *LORA] if is_real else engines.TIMED_FLAGS
    timed = {**engines.TIMED_ENV, "TIMED_SPEED": "0.12", "TIMED_SCRIPT_MARK": str(MARK_ID)}
    env = engines.REAL_ENV if is_real else timed
    with starting_up(engines.MODEL, "--tokenizer", folder, *FLAGS, *flags, bin=bin, env=env) as up:
        up.wait_ready(engines.BOOT_LIMIT_S)
        assert up.dpctl("wait", "--ready", 2, limit_s=engines.BOOT_LIMIT_S).returncode == 0
        up.build = request.param
        if is_real:
            added = up.dpctl("lora", "add", "sql", tiny.adapter(folder / "sql", seed=1, spread=0.1))
            assert added.returncode == 0, added.stderr
        yield up


def shapes_of(build):
    lacks = () if build == "real" else ("adapter", "weights")
    return {name: shape for name, shape in SHAPES.items() if shape.needs not in lacks}


@pytest.mark.parametrize("name", shapes_of("timed"))
async def test_a_shape_is_unchanged_by_two_cuts(up, name):
    parsed = await check_cuts(up.scheduler, name, POINTS[up.build])
    assert parsed or up.build == "real"  # whose model may go on until it is out of tokens


async def test_so_are_the_shapes_that_only_this_build_can_answer(up):
    if up.build == "real":
        for name in SHAPES.keys() - shapes_of("timed"):
            assert await check_cuts(up.scheduler, name, POINTS["real"])
    else:  # it can be made to say a lot, so that a replay joins deltas
        for name in LONG_SHAPES:
            assert await check_cuts(up.scheduler, name, [(150, 120), (230, 40)])


async def test_all_shapes_at_once_outlive_a_quick_drain(up):
    await check_all_at_once(up, "drain --now")


async def test_all_shapes_at_once_outlive_a_killed_replica(up):
    await check_all_at_once(up, "SIGKILL")


async def check_all_at_once(up, fault):
    # vLLM's CPU build gives wrong answers when a step mixes prompts with and without an adapter.
    shapes = {name: shape for name, shape in shapes_of(up.build).items() if shape.needs != "adapter"}
    async with up.calling() as caller:

        async def answers():
            return dict(
                zip(shapes, await asyncio.gather(*(answer(caller, s) for s in shapes.values())), strict=True)
            )

        async def under_way():
            return (await caller.ready())[0].load.decoded_tokens > doomed.load.decoded_tokens + 4 * len(
                shapes
            )

        unbroken = await answers()
        await caller.until_idle()
        doomed, other = await caller.ready()
        await caller.client.drain(other.info.id)
        broken = asyncio.ensure_future(answers())
        await until(under_way, limit_s=engines.BOOT_LIMIT_S)
        await caller.client.drain(other.info.id, undo=True)
        if fault == "SIGKILL":
            os.kill(doomed.info.pid, signal.SIGKILL)
        else:
            await caller.client.drain(doomed.info.id, now=True)
        assert [
            name for name, final in (await broken).items() if final != approximately(unbroken[name])
        ] == []
        (after,) = [each for each in await caller.ready() if each.info.id == other.info.id]
        assert after.load.served - other.load.served > len(shapes) / 2
        if fault != "SIGKILL":
            await caller.client.drain(doomed.info.id, undo=True)
