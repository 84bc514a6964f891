"""Reads a request's body within the shim's limits, and the fields of it that routing needs."""

import asyncio
from typing import Any

from aiohttp import BodyPartReader, MultipartReader, StreamReader, web
from aiohttp.http import HttpProcessingError

from dpmesh import _bodies
from dpmesh._errors import invalid
from dpmesh.client._calls.starts import too_large
from dpmesh.client._shim.admission import AdmittedRequest

BODY_GRACE_S = 30.0  # a body gets this long, and more for each byte that arrives
SLOWEST_BODY_BYTES_PER_S = 16 << 10
MAX_FORM_FIELDS = 1000  # as in vLLM's app


async def read_body(request: web.Request, admitted: AdmittedRequest, limit_bytes: int) -> bytes:
    if (request.content_length or 0) > limit_bytes:
        raise too_large(limit_bytes)
    body = bytearray()
    try:
        if request.content.is_eof():  # it came with its headers, as most do, and needs no timer
            whole = request.content.read_nowait()
            admitted.hold(len(whole))
            return whole
        async with asyncio.timeout(BODY_GRACE_S) as limit:
            async for chunk in request.content.iter_any():
                body += chunk
                admitted.hold(len(chunk))
                if not request.content.at_eof():
                    limit.reschedule((limit.when() or 0) + len(chunk) / SLOWEST_BODY_BYTES_PER_S)
    except TimeoutError:
        raise web.HTTPRequestTimeout(reason="The body arrives too slowly") from None
    except web.RequestPayloadError:
        raise invalid("the body does not match its length or encoding") from None
    return bytes(body)


async def form_fields(request: web.Request, body: bytes) -> dict[str, Any]:
    """A multipart form's `model`, `stream` and `file`. vLLM refuses any other body in its own words."""
    fields: dict[str, Any] = {}
    if request.content_type != "multipart/form-data":
        return fields
    stream = StreamReader(request.protocol, limit=len(body) + 1, loop=asyncio.get_running_loop())
    stream.feed_data(body)
    stream.feed_eof()
    try:
        parts = MultipartReader(request.headers, stream)
        for _ in range(MAX_FORM_FIELDS + 1):
            if (part := await parts.next()) is None:
                return fields | {"stream": fields.get("stream", "").lower() in ("true", "1")}
            if isinstance(part, BodyPartReader) and part.name in ("model", "stream"):
                fields[part.name] = (await part.read()).decode()
            elif isinstance(part, BodyPartReader) and part.name == "file":
                fields[part.name] = await part.read()
            elif isinstance(part, BodyPartReader) and part.name == "vllm_xargs":
                _bodies.refuse_transfers({part.name: _bodies.parse(bytes(await part.read()))})
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError):
        raise invalid("the body is not a valid multipart form") from None
    raise invalid(f"the form is over the limit of {MAX_FORM_FIELDS} fields")
