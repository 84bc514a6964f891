"""A replica with a short context never has the last word on a request that a longer one could serve."""

import pytest

from dpmesh._errors import MeshError
from dpmesh.scheduler._fleet.names import ServedName
from tests.client.calls.known import until_known
from tests.support.caller import COMPLETIONS

pytestmark = pytest.mark.slow


@pytest.fixture
async def caller(mesh):
    caller = await mesh.start("--max-model-len", 4096)
    await mesh.add_replica("--max-model-len", 512)
    return await until_known(caller, 2)


async def test_a_long_prompt_is_served_even_if_the_scheduler_takes_it_for_short(caller, monkeypatch):
    monkeypatch.setattr(ServedName, "context_tokens", lambda *_: 0)
    for turn in range(4):  # idle replicas take turns
        answer = await caller.json(COMPLETIONS, prompt=[turn] * 1500, max_tokens=2)
        assert answer["usage"]["prompt_tokens"] == 1500
    for letter in "abcd":
        assert await caller.text(f"{letter}{letter}{letter} " * 1500, max_tokens=2)
    await caller.until_idle()


async def test_a_prompt_that_fits_nowhere_is_refused_with_the_longest_limit(caller, monkeypatch):
    monkeypatch.setattr(ServedName, "context_tokens", lambda *_: 0)
    for letter in "abcd":
        with pytest.raises(MeshError, match="4096"):
            await caller.text(f"{letter}{letter}{letter} " * 9000, max_tokens=2)


async def test_no_prompts_with_many_choices_is_the_engines_own_refusal(caller):
    async with caller.http.post(caller.url + COMPLETIONS, json={"prompt": [], "n": 8}) as reply:
        assert reply.status == 400
