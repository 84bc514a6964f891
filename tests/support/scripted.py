"""An engine whose HTTP replies a test dictates, and which keeps the requests that it got."""

import asyncio
from contextlib import nullcontext

from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.inference_pb2 import GenerateResponse


class ScriptedEngine:
    def __init__(self, answer):
        """`answer(request, reply)` is a coroutine function."""
        self.models, self.weights, self.adapters = ["m"], 1, {}
        self.capacity = Capacity(max_num_seqs=64, max_num_batched_tokens=8192, max_model_len=8192)
        self.requests = []
        self.broken = False
        self._answer = answer

    def open(self, spec, on_step):
        return nullcontext(self)

    def load(self):
        return Load()

    async def generate(self, request, work):
        """Only the replica's own probes come here."""
        if self.broken:
            raise RuntimeError("broken")
        yield GenerateResponse(usage={})

    async def http(self, request, work, reply):
        self.requests.append(request)
        await self._answer(request, reply)

    def can_check(self, request):
        return False

    async def explain_silence(self):
        return ""

    async def wait_dead(self):
        await asyncio.Future()
