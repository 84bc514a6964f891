"""Replicas of an engine that costs almost nothing, so that what stands in front of it can be measured.

Each is served twice: by dpmesh's replica server, journal included, and on an HTTP port as by `vllm serve`.
So every front gets the same bytes at the same pace. The events have the shape of vLLM's chat chunks.
"""

import argparse
import asyncio
import json
import re
import signal
import time
from contextlib import AsyncExitStack, asynccontextmanager

import uvloop
from aiohttp import web
from opentelemetry.trace import NoOpTracer

from dpmesh._net.address import Address, listening_socket
from dpmesh._net.credentials import Credentials, default_token
from dpmesh._requests import new_request_id
from dpmesh._tasks import vital
from dpmesh.replica._engines.engine import EngineSpec, Work
from dpmesh.replica._server import ReplicaSettings, serve_replica
from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.inference_pb2 import GenerateResponse
from dpmesh.v1.replica_pb2 import HttpRequest

FLOOD = "flood"  # a prompt that gets events of 64 kB
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_STREAM = re.compile(rb'"stream": ?true')
_ENVELOPE = (
    b'{"id":"chatcmpl-%s","object":"chat.completion%s","created":%d,"model":"m","choices":[{"index":0,'
)
_DELTA = b'"delta":{"content":" word"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
_MESSAGE = (
    b'"message":{"role":"assistant","content":"%s"},"logprobs":null,"finish_reason":"length"}],'
    b'"usage":{"prompt_tokens":20,"total_tokens":36,"completion_tokens":16}}'
)
_ANY_PORT = Address("127.0.0.1", 0)


class PacedEngine:
    """Each step gives every stream one token, and ends every unstreamed request."""

    def __init__(self, step_s: float, phase: float) -> None:
        self.models, self.adapters, self.weights = ["m"], {}, 1
        self.capacity = Capacity(max_num_seqs=4096, max_num_batched_tokens=1 << 20, max_model_len=1 << 20)
        self._step_s, self._phase = step_s, phase
        self._stepping: dict = {}  # a function for each request that says if it is over, and its future
        self._counters = Load()

    @asynccontextmanager
    async def open(self, spec, on_step):
        async with vital(self._run(on_step)):
            yield self

    async def _run(self, on_step) -> None:
        while True:
            await asyncio.sleep(self._step_s - (time.monotonic() - self._phase * self._step_s) % self._step_s)
            if self._stepping:
                self._counters.steps += 1
                self._counters.busy_s += self._step_s
                self._counters.decoded_tokens += len(self._stepping)
                for step, over in self._stepping.items():
                    if not over.done() and step():
                        over.set_result(None)
                on_step()
            await asyncio.sleep(0.001)  # timers have a grain of 1 ms, and can fire early

    def load(self) -> Load:
        load = Load(running=len(self._stepping))
        load.MergeFrom(self._counters)
        return load

    async def generate(self, request, work):
        """Only the replica's own probes come here."""
        yield GenerateResponse(usage={})

    async def http(self, request, work, reply) -> None:
        body, journal = request.body, work.journal
        left, streamed = int(_MAX_TOKENS.search(body)[1]), _STREAM.search(body)
        envelope = _ENVELOPE % (work.request_id.encode(), b".chunk" if streamed else b"", time.time())
        event = b"data: " + envelope + _DELTA
        if streamed and FLOOD.encode() in body:
            event = event.replace(b" word", b" word" * 12_800)

        def step() -> bool:
            nonlocal left
            if not streamed:
                reply.write(envelope + _MESSAGE % (b" word" * left), last=True)
                return True
            left -= 1
            journal.record([1000 + left % 50_000])
            reply.write(event, last=False)
            if not left:
                reply.write(b"data: [DONE]\n\n", last=True)
            return not left

        journal.begin(faithful=bool(streamed))
        reply.start(200, "text/event-stream; charset=utf-8" if streamed else "application/json")
        self._stepping[step] = asyncio.get_running_loop().create_future()
        self._counters.prefilled_tokens += len(body) // 4
        work.on_submit()
        work.on_first_token(len(body) // 4, 0)
        try:
            await self._stepping[step]
        finally:
            del self._stepping[step]

    async def explain_silence(self) -> str:
        return ""

    async def wait_dead(self) -> str:
        return await asyncio.Future()


class _HttpReply:
    """Writes each event as a chunk of its own, as uvicorn does."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.Response()
        self._request = request

    def start(self, status: int, content_type: str) -> None:
        pass

    def write(self, body: bytes, *, last: bool) -> None:
        if not self.response.prepared:
            self.response = web.Response(body=body, content_type="application/json")
        elif (transport := self._request.transport) and not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(body), body))


async def _serve_http(engine: PacedEngine, stack: AsyncExitStack) -> str:
    async def answer(request: web.Request) -> web.StreamResponse:
        if request.method == "GET":
            models = {"object": "list", "data": [{"id": "m", "object": "model", "owned_by": "vllm"}]}
            known = {"/health": {}, "/v1/models": models, "/version": {"version": "0.35.0"}}
            return web.json_response(known.get(request.path), status=200 if request.path in known else 404)
        body, reply = await request.read(), _HttpReply(request)
        if _STREAM.search(body):
            reply.response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
            try:
                await reply.response.prepare(request)
            except ConnectionError:
                return reply.response
        await engine.http(HttpRequest(body=body), Work(new_request_id(), {}), reply)
        return reply.response

    runner = web.ServerRunner(
        web.Server(answer, access_log=None, handler_cancellation=True), shutdown_timeout=1
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    listener = listening_socket(_ANY_PORT)
    await web.SockSite(runner, listener, backlog=4096).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", type=Address.parse)
    parser.add_argument("replicas", type=int)
    parser.add_argument("step_s", type=float)
    args, stop, urls = parser.parse_args(), asyncio.Event(), []
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop.set)
    credentials = Credentials(default_token(str(args.scheduler)))
    async with AsyncExitStack() as stack:
        for index in range(args.replicas):
            engine = PacedEngine(args.step_s, phase=index / args.replicas)  # GPUs do not step together
            settings = ReplicaSettings(
                EngineSpec("sim", "m"), args.scheduler, _ANY_PORT, None, f"r{index}", credentials
            )
            await stack.enter_async_context(serve_replica(settings, NoOpTracer(), engine.open))
            urls.append(await _serve_http(engine, stack))
        print("serving", json.dumps(urls), flush=True)
        await stop.wait()


if __name__ == "__main__":
    uvloop.run(main())
