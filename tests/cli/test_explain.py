"""`dpctl explain` tells what became of a request, in words and as JSON."""

import json

import pytest

from tests.support.caller import COMPLETIONS
from tests.support.processes import error_line, sim_up


@pytest.mark.slow
async def test_it_finds_a_request_by_each_id_that_its_caller_has():
    with sim_up("--replicas", 2, "--sim-speed", 20) as up:
        async with up.calling() as caller:
            body = {"prompt": "word " * 400, "max_tokens": 5}
            first = await caller.json(COMPLETIONS, **body)
            await caller.until_idle()
            headers = {"x-request-id": "order-1", "x-dpmesh-tenant": "[b]team"}
            async with caller.http.post(up.url + COMPLETIONS, json=body, headers=headers) as response:
                replica, usage = response.headers["x-dpmesh-replica"], (await response.json())["usage"]
            await caller.until_idle()

        (attempt,) = json.loads(up.dpctl("explain", "order-1", "-o", "json").stdout)
        assert (attempt["outcome"], attempt["prompt_tokens"]) == ("ended", usage["prompt_tokens"])
        assert attempt["cached_tokens"] > 0.8 * attempt["prompt_tokens"]
        chosen, runner_up = attempt["candidates"]
        assert (chosen["replica_id"], runner_up["cached_tokens"]) == (replica, 0)

        text = up.dpctl("explain", "order-1").stdout
        assert "tenant [b]team" in text
        assert (attempt["choice"], "lowest cost plus harm" in text) == ("lowest_score", True)
        assert f"chosen  {replica}" in text
        assert "with 0 of" in up.dpctl("explain", first["id"]).stdout
        assert "remembers no request 'other'" in error_line(up.dpctl("explain", "other"))
