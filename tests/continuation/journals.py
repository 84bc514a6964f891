"""Hands a replica journals that a test has written, as a client would after a loss."""

import json

import pytest

from dpmesh import MeshError
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.starts import http_start
from dpmesh.v1.replica_pb2 import Journal
from tests.support.caller import COMPLETIONS

GREEDY = {"model": "m", "temperature": 0, "ignore_eos": True, "return_token_ids": True}


async def continued(caller, body, token_ids, **journal):
    """The tokens of a streamed completion that come after those, and the request's id."""
    model, start = http_start(COMPLETIONS, json.dumps({**GREEDY, "stream": True, **body}).encode(), {})
    count = len(token_ids)
    start.journal.CopyFrom(
        Journal(token_ids=token_ids, delta_sizes=[1] * count, delivered=count, can_continue=True, **journal)
    )
    async with calling(caller.client._router, model, start) as call:
        events = [json.loads(part[6:]) async for part in call if b"[DONE]" not in part]
    if errors := [event["error"]["message"] for event in events if "error" in event]:
        raise MeshError(0, errors[0])
    return [token for event in events for token in event["choices"][0]["token_ids"]], start.request_id


async def check_hit_past_the_prompt(caller):
    """The output completes a block of 64 or 128 tokens, which the unbroken answer leaves in the cache."""
    body = {"prompt": list(range(3000, 3120)), "max_tokens": 20}
    whole = (await caller.json(COMPLETIONS, **GREEDY, **body))["choices"][0]["token_ids"]
    rest, request_id = await continued(caller, body, whole[:15])
    await caller.until_idle()
    (attempt,) = await caller.client.explain(request_id)
    assert (rest, attempt.prompt_tokens, attempt.cached_tokens) == (whole[15:], 135, 128)


async def check_bad_journals(caller):
    before, body = await caller.ready(), {"prompt": "Once", "max_tokens": 8}
    digits = {**body, "ignore_eos": False, "structured_outputs": {"regex": "[0-9]{40}"}}
    for cause, asked, token_ids, journal in [
        ("a token that this model lacks", body, [10**6], {}),
        ("longer than", body, [1000] * 8, {}),
        ("longer than", {"prompt": [1000] * 2040, "max_tokens": None}, [1000] * 8, {}),
        ("another kind", body, [1000], {"details": [{"index": 1}]}),
        ("another kind", body, [1000], {"details": [{"notes": b"junk"}]}),
        ("grammar|engine failed", digits, [1000], {}),
    ]:
        with pytest.raises(MeshError, match=cause):
            await continued(caller, asked, token_ids, **journal)
    async with caller.post(COMPLETIONS, **body, vllm_xargs={"dpmesh_output": "abcd"}) as response:
        assert (response.status, "dpmesh's own" in await response.text()) == (400, True)
    assert await caller.text("Once", max_tokens=1)
    assert [each.info.incarnation for each in await caller.ready()] == [
        each.info.incarnation for each in before
    ]
