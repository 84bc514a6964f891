"""Cancels calls to a streaming app, and prints whether each stream stopped. It needs vLLM's Starlette."""

import asyncio
import json
from types import SimpleNamespace

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from dpmesh.replica._engines.vllm import asgi
from dpmesh.v1.replica_pb2 import HttpRequest


async def outcome(has_middleware):
    app, began, stopped = FastAPI(), asyncio.Event(), asyncio.Event()

    async def endless():
        try:
            yield "first"
            began.set()
            await asyncio.Future()
        finally:
            stopped.set()

    @app.post("/")
    async def answer():
        return StreamingResponse(endless())

    async def read_whole(request, call_next):
        return StreamingResponse([part async for part in (await call_next(request)).body_iterator])

    if has_middleware:
        app.middleware("http")(read_whole)
    reply = SimpleNamespace(start=lambda *_: None, write=lambda *_, last: None)
    version = asgi.spec_version_for(has_middleware=has_middleware)
    calling = asyncio.create_task(asgi.call(app, version, HttpRequest(path="/"), {}, reply, lambda: None))
    await began.wait()
    calling.cancel()
    await asyncio.wait([calling], timeout=20)
    return stopped.is_set() and calling.cancelled()


print(json.dumps({"plain": asyncio.run(outcome(False)), "buffered": asyncio.run(outcome(True))}))
