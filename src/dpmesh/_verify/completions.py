"""Calls /v1/completions in the same way on the mesh and on plain vLLM."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from dpmesh._tasks import cancel_and_wait
from dpmesh._verify.check import CannotRun, Failed

T = TypeVar("T")
_SILENCE_LIMIT_S = 1800.0
_WORDS = (
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "for",
    "it",
    "with",
    "as",
    "on",
    "be",
    "at",
    "by",
    "or",
)
# A model's own defaults may have a penalty, which its log-probabilities would not show.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}


def unseen_prompt(words: int) -> str:
    """No cache holds it, and each word is one token to most tokenizers."""
    return " ".join(random.choices(_WORDS, k=words))


@dataclass
class GreedyAnswer:
    """One greedy answer, which fills in as it streams."""

    prompt: str
    max_tokens: int
    replica_id: str = ""
    request_id: str = ""
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    ttft_s: float = 0.0
    longest_pause_s: float = 0.0


class Completions:
    """A caller of one server. A refusal means that a check cannot run, and any other error that it fails."""

    def __init__(self, http: aiohttp.ClientSession, model: str) -> None:
        self._http, self._model = http, model

    @classmethod
    @asynccontextmanager
    async def at(cls, address: str, key: str, model: str) -> AsyncIterator["Completions"]:
        async with aiohttp.ClientSession(
            f"http://{address}",
            headers={"authorization": f"Bearer {key}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_LIMIT_S),
        ) as http:
            yield cls(http, model)

    async def is_up(self) -> bool:
        try:
            async with self._http.get("/health") as response:
                return response.ok
        except aiohttp.ClientError:
            return False

    @asynccontextmanager
    async def _post(self, **body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        body |= {"model": self._model, "return_token_ids": True, **_GREEDY}
        try:
            async with self._http.post("/v1/completions", json=body) as response:
                if not response.ok:
                    kind = CannotRun if response.status in (400, 404) else Failed
                    raise kind(f"/v1/completions answered {response.status}: {await response.text():.300}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Failed(f"a request broke off: {error!r}") from error

    async def stream(
        self, answer: GreedyAnswer, on_tokens: Callable[[GreedyAnswer], None] | None = None
    ) -> GreedyAnswer:
        last_at = time.monotonic()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        async with self._post(prompt=answer.prompt, max_tokens=answer.max_tokens, **options) as response:
            answer.replica_id = response.headers.get("x-dpmesh-replica", "")
            answer.request_id = response.headers.get("x-request-id", "")
            unread = b""
            async for data in response.content.iter_any():  # a line may hold a whole prompt's ids
                *lines, unread = (unread + data).split(b"\n")
                for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
                    if "error" in event:
                        raise Failed(f"a stream ended with {json.dumps(event['error']):.300}")
                    answer.prompt_tokens = (event.get("usage") or {}).get("prompt_tokens", 0)
                    if tokens := event["choices"] and event["choices"][0].get("token_ids"):
                        pause_s, last_at = time.monotonic() - last_at, time.monotonic()
                        answer.ttft_s = answer.ttft_s or pause_s
                        answer.longest_pause_s = max(answer.longest_pause_s, pause_s)
                        answer.tokens += tokens
                        if on_tokens:
                            on_tokens(answer)
        if len(answer.tokens) != answer.max_tokens:
            raise Failed(f"a stream had {len(answer.tokens)} tokens of {answer.max_tokens}")
        return answer

    async def with_odds(self, prompt: str | Sequence[int], max_tokens: int, top: int) -> dict[str, Any]:
        """The reply's one choice, with the log-probabilities of the likeliest tokens at each position."""
        options = {"logprobs": top, "return_tokens_as_token_ids": True}
        async with self._post(prompt=prompt, max_tokens=max_tokens, **options) as response:
            return dict((await response.json())["choices"][0])


async def all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them together. The first error cancels the others."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*(task for task in tasks if not task.done()))
