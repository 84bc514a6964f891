"""The soak's requests: short ones, no two alike, that end in every way that a caller can end one."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

from bench.overhead import wire
from bench.overhead.fronts import KEY
from dpmesh.v1.inference_pb2 import GenerateRequest, SamplingParams
from tests.support.caller import Caller

_HTTP_CALLERS, _CLIENT_CALLERS = 256, 32
_ENDLESS = 100_000  # so a cancel that is lost leaves the engine busy
_HTTP_MIX = {"unstreamed": 74, "streamed": 20, "cut after a token": 3, "cut at once": 2, "refused": 1}


class Traffic:
    def __init__(self, caller: Caller) -> None:
        self.sent = Counter[str]()
        self._caller = caller
        self._rng = random.Random(0)

    async def send(self, requests: int, cancels: int) -> None:
        kinds = iter(self._rng.choices(list(_HTTP_MIX), list(_HTTP_MIX.values()), k=requests))
        ways = [self._break_out, self._break_out, self._break_out, self._cancel_early]
        calls = self._rng.choices(ways, k=cancels) + [self._cancel_stub] * (cancels // 10)
        self._rng.shuffle(calls)

        async def call_until_done() -> None:
            while calls:
                await calls.pop()()

        await asyncio.gather(
            *(self._over_http(kinds) for _ in range(_HTTP_CALLERS)),
            *(call_until_done() for _ in range(_CLIENT_CALLERS)),
        )

    def _prompt(self, kind: str) -> str:
        self.sent[kind] += 1
        return f"{self._rng.getrandbits(48):x} Why is the sky blue?"

    async def _over_http(self, kinds) -> None:
        counts, connection = wire.Counts(), None
        for kind in kinds:
            connection = connection or await wire.Connection.open(self._caller.url, counts)
            prompt, counts.events = self._prompt(f"HTTP, {kind}"), 0
            if kind == "unstreamed":
                await connection.ask(wire.chat(KEY, prompt, 1, stream=False))
                continue
            if kind == "streamed":
                await connection.ask(wire.chat(KEY, prompt, 3, stream=True))
                assert counts.events == 3, counts
                continue
            if kind == "refused":
                answer = connection.ask(wire.chat(KEY, prompt, 1, stream=False, model=prompt))
                (error,) = await asyncio.gather(answer, return_exceptions=True)
                assert " 404 " in str(error), error
            else:
                answer = connection.ask(wire.chat(KEY, prompt, _ENDLESS, stream=True), until_first_event=True)
                limit_s = self._rng.uniform(0, 0.02) if kind == "cut at once" else None
                with suppress(TimeoutError):
                    await asyncio.wait_for(answer, limit_s)
            connection.transport.abort()
            connection = None
        if connection:
            connection.transport.close()

    async def _read_one(self, prompt: str) -> None:
        async for _ in self._caller.client.generate(prompt, max_tokens=_ENDLESS):
            break

    async def _break_out(self) -> None:
        await self._read_one(self._prompt("Python client, `break` after a token"))

    async def _cancel_early(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rng.uniform(0, 0.02)):
                await self._read_one(self._prompt("Python client, cancelled at once"))

    async def _cancel_stub(self) -> None:
        prompt = self._prompt("gRPC stub, cancelled after a token")
        call = self._caller.stub.Generate(
            GenerateRequest(text=prompt, sampling=SamplingParams(max_tokens=_ENDLESS))
        )
        await call.read()
        call.cancel()
