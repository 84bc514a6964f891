"""Checks on a mesh of one vLLM replica that its holdings reach the scheduler."""

from tests.replica.engines.contract import ids
from tests.support.caller import COMPLETIONS


async def check_holdings(up, caller):
    """The scheduler makes no estimate for a replica that follows events, and expects what it hears."""
    assert "following the engine's KV events" in up.logs()
    expected = []
    for _ in range(2):
        await caller.until_idle()
        async with caller.post(COMPLETIONS, prompt=ids(300, 71), max_tokens=1) as response:
            await response.read()
            expected.append(response.headers["x-dpmesh-expected-cached-tokens"])
    assert expected == ["0", "256"], expected
