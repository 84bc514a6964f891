"""One gRPC call in memory, as its client and its handler each see it."""

import asyncio
from collections import deque

import grpc

from dpmesh import _errors
from dpmesh._errors import MeshError

_END = object()


def _copy(message):
    return type(message).FromString(message.SerializeToString())


class _Inbox:
    """Messages, and then the end or an exception, which stays."""

    def __init__(self):
        self._items, self._arrival, self.ended = deque(), None, False

    def put(self, item):
        if not self.ended:
            self._items.append(item)
            self.ended = item is _END or isinstance(item, BaseException)
            if self._arrival and not self._arrival.done():
                self._arrival.set_result(None)

    def __aiter__(self):
        return self

    async def __anext__(self):
        while not self._items:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        if self.ended and len(self._items) == 1:
            raise StopAsyncIteration if self._items[0] is _END else self._items[0]
        return self._items.popleft()


def _error(code, details, trailers=()):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)


class Call:
    def __init__(self, channel, path, streams, request=None, *, timeout=None):
        self._path, self._streams, self._request = path, streams, request
        self._replies, self._connection, self._handler = _Inbox(), None, None
        self._begun = asyncio.Event()
        if timeout:
            channel.network.loop.call_later(timeout, self.fail, "too late", grpc.StatusCode.DEADLINE_EXCEEDED)
        channel.begin(self)

    def begin(self, connection):
        if self._replies.ended:
            return
        self._connection, connection.calls[self] = connection, None
        self._handler = handler = _Handler(connection, self)
        connection.dialler.send(handler.start, self._path, None if self._streams else _copy(self._request))
        if self._streams and self._request:
            for item in (*map(_copy, self._request), _END):
                connection.dialler.send(handler.requests.put, item)
        self._begun.set()

    def receive(self, item):
        self._replies.put(item)
        if self._replies.ended:
            self._begun.set()
            if self._connection:
                self._connection.calls.pop(self, None)

    def fail(self, details, code=grpc.StatusCode.UNAVAILABLE):
        self._end(_error(code, details))

    def cancel(self):
        self._end(asyncio.CancelledError())

    def _end(self, error):
        if self._connection and not self._replies.ended:
            self._connection.dialler.send(self._handler.cancel)
        self.receive(error)

    async def write(self, message):
        if not self._begun.is_set():
            await self._begun.wait()
        if self._replies.ended:
            raise asyncio.InvalidStateError("RPC already finished.")
        self._connection.dialler.send(self._handler.requests.put, _copy(message))

    async def done_writing(self):
        self._connection.dialler.send(self._handler.requests.put, _END)

    def __aiter__(self):
        return self._replies

    async def read(self):
        return await anext(self._replies, grpc.aio.EOF)

    def __await__(self):
        return self.read().__await__()


class _Handler:
    """It is also the handler's context."""

    def __init__(self, connection, call):
        self._connection, self._call, self.requests, self._task = connection, call, _Inbox(), None

    def start(self, path, request):
        _, name, method = path.split("/")
        server, self._connection.handlers[self] = self._connection.server, None
        self._task = server.process.spawn(self._run(getattr(server.services[name][1], method), request))

    async def _run(self, method, request):
        try:
            if (reply := await method(self.requests if request is None else request, self)) is not None:
                await self.write(reply)
            self._connection.listener.send(self._call.receive, _END)
        except MeshError as error:
            await _errors.abort(self, error)
        finally:
            self._connection.handlers.pop(self, None)

    def cancel(self):
        if self._task and self._connection.handlers.pop(self, True) is None:
            self._task.cancel()

    def invocation_metadata(self):
        return ()

    async def write(self, message):
        self._connection.listener.send(self._call.receive, _copy(message))

    async def abort(self, code, details, trailers):
        self._connection.listener.send(self._call.receive, _error(code, details, trailers))
