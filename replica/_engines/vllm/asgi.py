"""Calls vLLM's HTTP app in this process, as uvicorn would."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from dpmesh._errors import MeshError
from dpmesh.replica._engines.engine import HttpReply
from dpmesh.v1.error_pb2 import REPLICA_REFUSED
from dpmesh.v1.replica_pb2 import HttpRequest

# A middleware takes an address for granted. Loopback would pass its list of allowed ones.
_UNKNOWN_CALLER = "0.0.0.0"


def spec_version_for(*, has_middleware: bool) -> str:
    """From 2.4, Starlette streams with no task group, which saves 0.3 ms, and ignores http.disconnect.

    A stream is then cancelled once its head is seen, and a middleware may hold that back until the end.
    """
    return "2.3" if has_middleware else "2.4"


async def call(
    app: Any,
    spec_version: str,
    request: HttpRequest,
    headers: Mapping[str, str],
    reply: HttpReply,
    check_alive: Callable[[], None],
) -> None:
    """`headers` are added to the request's own, unless it has them."""
    sent = [(header.name, header.value) for header in request.headers]
    added = {**headers, "content-type": request.content_type, "content-length": str(len(request.body))}
    given = dict(sent)
    sent += [
        (key, text.encode()) for name, text in added.items() if text and (key := name.encode()) not in given
    ]
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": spec_version},
        "http_version": "1.1",
        "method": request.method or "POST",
        "scheme": "https" if request.https else "http",
        "path": request.path,
        "raw_path": quote(request.path).encode(),
        "root_path": request.root_path,
        "query_string": request.query,
        "headers": sent,
        "client": (request.client or _UNKNOWN_CALLER, 0),
        "server": ("replica", 80),
    }
    unread = [{"type": "http.request", "body": request.body}]
    disconnected = asyncio.Event()
    status = 0
    answered = False
    failure: MeshError | None = None

    async def receive() -> Mapping[str, Any]:
        if unread:
            return unread.pop()
        await disconnected.wait()
        return {"type": "http.disconnect"}

    def disconnect() -> None:
        """Only this event stops a handler, which has a task of its own, and only a cancel stops a stream."""
        disconnected.set()
        if status and not answered:
            running.cancel()

    async def send(message: Mapping[str, Any]) -> None:
        nonlocal status, answered, failure
        status = message.get("status", status)
        if disconnected.is_set():
            return disconnect()
        try:
            check_alive()
            if message["type"] == "http.response.start":
                head = list(message.get("headers", ()))
                reply.start(status, dict(head).get(b"content-type", b"").decode(), head)
            elif status == 503:  # one of vLLM's own queue limits; another replica may have room
                raise MeshError(REPLICA_REFUSED, message.get("body", b"").decode(errors="replace"))
            else:
                answered = not message.get("more_body")
                reply.write(message.get("body", b""), last=answered)
        except MeshError as error:
            failure = error
            disconnect()

    running = asyncio.create_task(app(scope, receive, send))
    try:
        await asyncio.wait([running])
    finally:
        disconnect()
        (outcome,) = await asyncio.gather(running, return_exceptions=True)
    if failure:
        raise failure
    # Starlette also raises some errors after it has answered them.
    if not answered or (outcome and status >= 500):
        check_alive()
        raise outcome or RuntimeError("vLLM's app returned without a whole reply")
