"""Writes a call's answer to its caller, and looks after the caller while there is nothing to write."""

import asyncio
import json
import re
from collections.abc import Coroutine
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from dpmesh import _errors
from dpmesh._errors import MeshError
from dpmesh._headers import Headers
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._calls.call import Call
from dpmesh.client._calls.split import SplitCall
from dpmesh.client._shim.http.chunks import UNSENT_LIMIT_BYTES, Chunks

SILENCE_LIMIT_S = 13.0  # proxies cut a silent connection after 30 or 60 s
_EVENTS = "text/event-stream"
_COMMENT = b": keep-alive\n\n"
_NOT_HEADER_TEXT = re.compile(r"[^\x20-\x7e]")


class _EventStream(web.StreamResponse):
    """A streamed response that holds its headers back, to save a write."""

    _send_headers_immediately = False  # but with the first part, which is already here


class Relay:
    """One request's HTTP reply. Leave its block before the handler returns.

    A stream's status waits for the replica's, unless the silence lasts so long that a comment must go out.
    After that, a failure can only be an event, on which OpenAI's and Anthropic's SDKs both raise.
    """

    def __init__(self, request: web.Request, path: str, headers: CIMultiDict[str], *, streams: bool) -> None:
        self._request = request
        self._path = path
        self._headers = headers
        self._streams = streams
        self._call: Call | SplitCall | None = None
        self._stream: _EventStream | None = None
        self._progress = 0
        self._silent_s = 0.0
        self._helpers: list[asyncio.Task[None]] = []

    @property
    def has_begun(self) -> bool:
        return self._stream is not None

    def help(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Runs it beside the handler, until the answer begins or the handler ends."""
        self._helpers = [*(task for task in self._helpers if not task.done()), asyncio.create_task(coroutine)]

    async def dismiss_helpers(self) -> None:
        if self._helpers:
            await cancel_and_wait(*self._helpers)

    def tick(self, elapsed_s: float) -> None:
        progress = self._call.progress if self._call else 0
        self._silent_s = self._silent_s + elapsed_s if progress == self._progress else 0
        self._progress = progress
        if self._streams and self._silent_s >= SILENCE_LIMIT_S:
            self._silent_s = 0
            self.help(self._comment())

    async def _comment(self) -> None:
        transport = self._request.transport
        if transport and not transport.is_closing() and not transport.get_write_buffer_size():
            stream = (
                self._stream
                if self._stream is not None
                else await self._begin_stream(200, f"{_EVENTS}; charset=utf-8")
            )
            await stream.write(_COMMENT)

    async def _begin_stream(self, status: int, content_type: str) -> _EventStream:
        self._headers["content-type"] = content_type
        self._headers.setdefault("cache-control", "no-cache")
        self._stream = _EventStream(status=status, headers=self._headers)
        await self._stream.prepare(self._request)
        return self._stream

    async def answer(self, call: Call | SplitCall, chunks: Chunks) -> web.StreamResponse:
        self._call, self._streams = call, call.content_type.startswith(_EVENTS)
        await self.dismiss_helpers()
        self._headers["x-dpmesh-replica"] = header_text(call.replica_id)
        self._headers["x-dpmesh-expected-cached-tokens"] = str(call.expected_cached_tokens)
        if not self._streams:
            body = b"".join([part async for part in call])
            return await self.whole(call.status, call.content_type, call.headers, body)
        self._add(call.headers)
        stream = (
            self._stream
            if self._stream is not None
            else await self._begin_stream(call.status, call.content_type)
        )
        chunked = stream.headers.get("transfer-encoding") == "chunked"  # not in HTTP/1.0
        sink = chunks.to(self._request.transport) if chunked and self._request.transport else None
        async for part in call:
            await stream.write(part)
            call.sink = sink
        return stream

    async def whole(
        self, status: int, content_type: str, headers: Headers, body: bytes
    ) -> web.StreamResponse:
        self._streams = False
        if self._stream is not None:
            return await self._fail(self._stream, body)
        self._add(headers)
        if content_type:
            self._headers["content-type"] = content_type
        response = web.Response(status=status, body=body or None, headers=self._headers)
        if len(body) > UNSENT_LIMIT_BYTES:  # it must count as open, for drains and limits, until it is read
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def fail(self, error: MeshError) -> web.StreamResponse:
        """For an answer that `has_begun`."""
        assert self._stream is not None
        return await self._fail(self._stream, json.dumps(_errors.http_body_of(error, self._path)).encode())

    async def _fail(self, stream: _EventStream, body: bytes) -> web.StreamResponse:
        await stream.write(b"event: error\ndata: %s\n\n" % b" ".join(body.splitlines()))
        return stream

    def _add(self, headers: Headers) -> None:
        for name, value in headers:
            self._headers.add(header_text(name.decode("latin-1")), header_text(value.decode("latin-1")))


def header_text(text: str) -> str:
    return text if text.isascii() and text.isprintable() else _NOT_HEADER_TEXT.sub("?", text)
