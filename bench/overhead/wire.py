"""An HTTP load generator that costs less than what it measures: it counts events, and parses nothing."""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"
_USAGE = re.compile(rb'"completion_tokens": ?(\d+)')
_STREAM_END = b"\r\n0\r\n\r\n"


@dataclass
class Counts:
    events: int = 0
    answers: int = 0
    completion_tokens: int = 0  # by the usage of streams that asked for it
    served_connections: int = 0


def post(key: str, path: str, **fields: object) -> bytes:
    body = json.dumps({"model": "m", **fields}).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {key}\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def chat(key: str, text: str, max_tokens: int, *, stream: bool, **fields: object) -> bytes:
    messages = [{"role": "user", "content": text}]
    return post(key, CHAT, max_tokens=max_tokens, stream=stream, **fields, messages=messages)


class Connection(asyncio.Protocol):
    """One request at a time. Any status but 200, or an answer cut short, is an error."""

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._served = False
        self._answered: asyncio.Future | None = None

    @classmethod
    async def open(cls, url: str, counts: Counts) -> "Connection":
        target, loop = urlsplit(url), asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(counts), target.hostname, target.port))[1]

    def connection_made(self, transport) -> None:
        self.transport = transport

    def ask(self, request: bytes, *, until_first_event: bool = False) -> asyncio.Future:
        """The result is the seconds to the first event, if there was one."""
        self._head, self._left, self._tail = b"", None, b""
        self.first_event_s, self._until_first_event = None, until_first_event
        self._answered, self._asked_at = asyncio.get_running_loop().create_future(), time.perf_counter()
        self.transport.write(request)
        return self._answered

    def data_received(self, data: bytes) -> None:
        if self._answered.done():
            return
        if self._head is not None:
            head, whole, data = (self._head + data).partition(b"\r\n\r\n")
            self._head = None if whole else head
            if not whole:
                return
            if not head.startswith(b"HTTP/1.1 200"):
                return self._answered.set_exception(RuntimeError(f"{head[:40]} {data[:300]}"))
            if length := head.lower().partition(b"content-length:")[2]:
                self._left = int(length.split()[0])
        if data and not self._served:
            self._served = True
            self._counts.served_connections += 1
        if self._left is not None:
            self._left -= len(data)
            over = not self._left
        else:
            if b"event: error" in data:
                return self._answered.set_exception(RuntimeError(data[-300:]))
            events = data.count(b"}\n\n")
            self._counts.events += events
            if events and self.first_event_s is None:
                self.first_event_s = time.perf_counter() - self._asked_at
            self._tail = self._tail[-1000:] + data
            over = self._tail.endswith(_STREAM_END) or (events and self._until_first_event)
        if over:
            self._counts.answers += 1
            self._counts.completion_tokens += sum(map(int, _USAGE.findall(self._tail)[-1:]))
            self._answered.set_result(self.first_event_s)

    def connection_lost(self, error: Exception | None) -> None:
        if self._answered and not self._answered.done():
            self._answered.set_exception(ConnectionError("the server closed the connection"))


async def keep_asking(url: str, counts: Counts, next_request) -> None:
    """Until it is cancelled, or `next_request` returns None."""
    connection = await Connection.open(url, counts)
    try:
        while request := next_request():
            await connection.ask(request)
    finally:
        connection.transport.abort()
