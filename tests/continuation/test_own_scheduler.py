"""Continuing works on top of a user's --scheduler-cls, and does what it can with one of another kind."""

import json

import openai
import pytest

from tests.continuation.cutting import check_cuts
from tests.continuation.shapes import MARK_ID
from tests.support.caller import COMPLETIONS
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import starting_up

pytestmark = [pytest.mark.vllm, pytest.mark.extra]
POINTS = [(3, 2)]


def with_scheduler(name):
    flags = ["--name", "m", *TIMED_FLAGS, "--scheduler-cls", f"own_schedulers.{name}"]
    env = {**TIMED_ENV, "TIMED_SPEED": "0.15", "TIMED_SCRIPT_MARK": str(MARK_ID)}
    return starting_up(MODEL, *flags, bin=timed_bin(), env=env)


def warnings(up):
    findings = json.loads(up.dpctl("doctor", "-o", "json").stdout)
    return [each["detail"] for each in findings if each["check"] == "continuation"]


async def test_a_derived_scheduler_keeps_its_own_behaviour_and_gains_ours():
    with with_scheduler("Derived") as up:
        async with up.wait_ready(BOOT_LIMIT_S).calling() as caller:
            whole = await caller.json(COMPLETIONS, prompt="Once", max_tokens=200)
        assert whole["usage"]["completion_tokens"] == 100
        assert await check_cuts(up.scheduler, "json_schema", POINTS, hows=["kill"])
        assert not warnings(up)


async def test_any_other_continues_plain_answers_and_says_that_it_cannot_do_more():
    with with_scheduler("Wrapping") as up:
        up.wait_ready(BOOT_LIMIT_S)
        for shape in ("n=3 with logprobs and stops", "prompt list, n=2", "messages", "unstreamed chat"):
            assert await check_cuts(up.scheduler, shape, POINTS, hows=["kill"])
        with pytest.raises(openai.APIError, match="cannot be continued"):
            await check_cuts(up.scheduler, "json_schema", POINTS, hows=["kill"])
        (warning,) = warnings(up)
        assert "grammar" in warning
