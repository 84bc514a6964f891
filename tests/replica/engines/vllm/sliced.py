"""A split request's answer equals vLLM's to the whole. One engine stands for two, to save a start."""

import json
from collections import defaultdict
from unittest.mock import patch

from dpmesh._bodies import to_json
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.split import SplitCall, spread
from dpmesh.client._calls.starts import http_start
from tests.support.caller import CHAT, COMPLETIONS, HELLO

SEEDED = {"model": "m", "seed": 7, "temperature": 2, "max_tokens": 4, "return_token_ids": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
WIDE = [
    (CHAT, {"messages": HELLO, "n": 4}),
    (COMPLETIONS, {"prompt": ["Once", "Why is the"], "n": 2}),
    (COMPLETIONS, {"prompt": ["Once", "Why is the", "A"], "n": 4, "max_tokens": 2}),
]


async def answer(router, path, body, replicas):
    """With a stream's tokens gathered by index, since an engine groups them as its timing falls."""
    model, start = http_start(path, to_json(body), {})
    with patch.object(router.directory, "routes", return_value=router.directory.routes("m") * replicas):
        either = spread(router, model, start, calling(router, model, start))
    assert isinstance(either, SplitCall) == (replicas > 1)
    async with either as call:
        whole = b"".join([part async for part in call])
    assert call.status == 200, whole
    if not body.get("stream"):
        return json.loads(whole) | {"id": 0, "created": 0}, call.usage
    *events, done, _ = whole.split(b"\n\n")
    *chunks, last = [json.loads(event.removeprefix(b"data: ")) for event in events]
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, last]}) == 1
    tokens = defaultdict(list)
    for (choice,) in (chunk["choices"] for chunk in chunks):
        tokens[choice["index"]] += choice.get("token_ids") or ()
    return tokens, last | {"id": 0, "created": 0}, done, call.usage


async def check_slices(caller):
    """Returns the first request's choices."""
    await (router := caller.client._router).open()
    found = []
    for path, body in WIDE:
        for options in (SEEDED | body, SEEDED | body | STREAMED):
            found.append(await answer(router, path, options, replicas=2))
            assert found[-1] == await answer(router, path, options, replicas=1)
    return found[0][0]["choices"]
