"""Replays traffic in real time against an OpenAI-compatible port."""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import aiohttp

from dpmesh._simulator.replay import Scenario
from dpmesh._simulator.traffic import Arrival
from dpmesh._slo import GRACE_TOKENS

# Each is one token, with its space, in the model that the benchmark uses.
WORDS = [f" {word}" for word in "the of and to in on by with over under near far old new small great".split()]  # noqa: SIM905
_IDS = dict(
    zip(
        WORDS,
        [260, 282, 284, 288, 281, 335, 411, 351, 690, 656, 2141, 1869, 1573, 725, 1165, 1109],
        strict=True,
    )
)


@dataclass(frozen=True)
class Outcome:
    request: Arrival
    first_token_s: float
    rest_s: float
    cached_tokens: int
    expected_cached_tokens: int | None  # dpmesh says it in a header, unless a comment had to go out first


def tpot_s(outcome: Outcome) -> float:
    return outcome.rest_s / max(GRACE_TOKENS, outcome.request.output_tokens)


def meets(outcome: Outcome | None, setup: Scenario) -> bool:
    if outcome is None:
        return False
    return (
        outcome.first_token_s <= setup.ttft_limit_s(outcome.request) and tpot_s(outcome) <= setup.slo.tpot_s
    )


@lru_cache(maxsize=10_000)
def _piece(key: int, tokens: int, salt: str) -> list[str]:
    return random.Random(f"{key} {salt}").choices(WORDS, k=tokens)


def answer_key(pieces: Sequence[tuple[int, int]]) -> int:
    """Of the piece that a timed engine is told to give as its answer to these."""
    return -pieces[-1][0]


def _body(request: Arrival, index: int, salt: str, dictates: bool) -> bytes:
    words = [word for key, tokens in request.pieces for word in _piece(key, tokens, salt)]
    words += _piece(index, request.prompt_tokens - len(words), salt)
    fields = {
        "model": "m",
        "prompt": "".join(words),
        "max_tokens": request.output_tokens,
        # dpmesh reads this field first and vLLM ignores it, so the scheduler does not learn the true length.
        "max_output_tokens": 2**31 - 1,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if dictates:
        answer = _piece(answer_key(request.pieces), request.output_tokens, salt)
        fields["vllm_xargs"] = {"script": [_IDS[word] for word in answer]}
    return json.dumps(fields).encode()


async def _ask(
    http: aiohttp.ClientSession, url: str, request: Arrival, body: bytes, session: str
) -> Outcome | None:
    headers = {"content-type": "application/json", "x-session-id": session}
    began = time.monotonic()
    async with http.post(f"{url}/v1/completions", data=body, headers=headers) as response:
        if response.status != 200:
            return None
        tail = b""
        while b"data: " not in tail and (chunk := await response.content.readany()):
            tail += chunk  # a long wait brings comments first
        first = time.monotonic()
        async for chunk in response.content.iter_any():
            tail = tail[-2000:] + chunk
    usage = json.loads(tail.split(b"data: ")[-2])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        request.prompt_tokens,
        request.output_tokens,
    )
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    said = response.headers.get("x-dpmesh-expected-cached-tokens")
    expected = None if said is None else int(said)
    return Outcome(request, first - began, time.monotonic() - first, cached, expected)


async def replay(
    url: str, requests: Sequence[Arrival], sessions: Sequence[str], salt: str, *, dictates: bool = False
) -> list[Outcome | None]:
    """None stands for a refused request. A new `salt` gives prompts that no cache holds."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=900)) as http:
        bodies = [_body(request, index, salt, dictates) for index, request in enumerate(requests)]
        began, asks = time.monotonic(), []
        for request, body, session in zip(requests, bodies, sessions, strict=True):
            await asyncio.sleep(began + request.at_s - time.monotonic())
            asks.append(asyncio.create_task(_ask(http, url, request, body, f"{salt}-{session}")))
        return await asyncio.gather(*asks)
