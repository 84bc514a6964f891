"""Talks to one running `vllm serve` over HTTP, with its API key."""

import io
import json
import os
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from yarl import URL

from dpmesh._errors import MeshError, StartError, one_line
from dpmesh._limits import MAX_MODEL_NAME_CHARS
from dpmesh._net.transport import MAX_REPLY_BYTES
from dpmesh.replica._engines.attached.readings import ServerReading, read_metrics
from dpmesh.v1.error_pb2 import TOO_LARGE

SILENCE_LIMIT_S = 10.0  # as long as the scheduler gives a replica
_KEEP_ALIVE_S = 2.0  # vLLM closes a connection that has been idle for 5
_MAX_PAGE_BYTES = 16 << 20
_LARGE_BYTES = 1 << 20  # a body above this is sent in pieces, between other work
_MAX_NAMES = 1024
_MAX_HEADER_BYTES = 64 << 10


class ServerAwayError(StartError):
    """The server does not answer, or says that it is unwell. That may pass."""


class ServerUnfitError(StartError):
    """What answers is not a server that can be attached, or it refuses the key."""


@dataclass(frozen=True)
class Served:
    """What a server's /v1/models says."""

    names: list[str]  # the model's own first
    adapters: list[str]
    source: str  # the name on the Hub, or the folder, that it loaded
    max_model_len: int


def base_url(text: str) -> str:
    """Takes the ways in which people write a server's address. No error quotes one with a password."""
    if "@" in text or "?" in text or "#" in text:
        raise ValueError("a server's URL cannot hold a password or a query; give its key with --api-key-file")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]{1,2000}", text):
        raise ValueError(f"{text[:100]!r} is not a URL such as http://host:8000")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


class Upstream:
    """The connections to one server. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._headers = [("authorization", f"Bearer {key}")] if key else []
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_LIMIT_S),
            cookie_jar=aiohttp.DummyCookieJar(),  # one caller's cookie must not go out with another's request
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def aclose(self) -> None:
        await self._http.close()

    def send(
        self, method: str, path: str, body: bytes, headers: Iterable[tuple[str, str]], query: bytes = b""
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, which makes the server abort the request."""
        target = self.url + quote(path) + (f"?{quote(query, safe='%&=+/:,;@?')}" if query else "")
        return self._http.request(
            method,
            URL(target, encoded=True),
            data=io.BytesIO(body) if len(body) > _LARGE_BYTES else body or None,
            headers=[*headers, *self._headers],
            allow_redirects=False,
        )

    async def check(self) -> Served:
        """Raises unless the server is well and takes the key."""
        await self._get("/health")
        page = await self._get("/v1/models")
        try:
            return _served(json.loads(page)["data"])
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ServerUnfitError(f"{self.url}/v1/models is not a vLLM server's list of models") from None

    async def reading(self) -> ServerReading:
        page = await self._get("/metrics")
        try:
            return read_metrics(page.decode())
        except ValueError as error:
            raise ServerUnfitError(f"{self.url}/metrics does not give vLLM's load: {error}") from None

    async def _get(self, path: str) -> bytes:
        limit = aiohttp.ClientTimeout(total=SILENCE_LIMIT_S)
        try:
            asking = self._http.get(
                self.url + path, headers=self._headers, timeout=limit, allow_redirects=False
            )
            async with asking as response:
                status, page = response.status, await whole_body(response, _MAX_PAGE_BYTES)
        except TimeoutError:
            raise ServerAwayError(f"{self.url} has not answered for {SILENCE_LIMIT_S:g} s") from None
        except (aiohttp.ClientSSLError, MeshError) as error:
            raise ServerUnfitError(f"{self.url}{path} cannot be read: {cause_of(error)}") from None
        except aiohttp.ClientError as error:
            raise ServerAwayError(f"{self.url} does not answer: {cause_of(error)}") from None
        if status in (401, 403):
            problem = "refuses the API key" if self._headers else "wants an API key"
            raise ServerUnfitError(f"{self.url} {problem}; give it with --api-key-file or VLLM_API_KEY")
        if status >= 500 or status == 429:
            raise ServerAwayError(f"{self.url}{path} answers with status {status}")
        if status != 200:
            raise ServerUnfitError(f"{self.url}{path} answers with status {status}; is it a `vllm serve`?")
        return page


def _served(models: list[dict[str, Any]]) -> Served:
    bases = [model for model in models if not model.get("parent")]
    names, adapters = [m["id"] for m in bases], [m["id"] for m in models if m.get("parent")]
    limit = bases[0]["max_model_len"]
    fit = all(0 < len(name.encode()) <= MAX_MODEL_NAME_CHARS for name in (*names, *adapters))
    if not (fit and len(models) <= _MAX_NAMES and isinstance(limit, int) and 0 < limit < 2**32):
        raise ValueError
    return Served(names, adapters, one_line(bases[0].get("root") or names[0]), limit)


def cause_of(error: BaseException) -> str:
    """A few words. Some of aiohttp's errors would print the request's headers, and with them the key."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"{error.certificate_error}; SSL_CERT_FILE names the authorities to trust"
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ClientConnectorDNSError):
        return str(error.os_error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not HTTP"
    return error.message if isinstance(error, MeshError) else "the connection broke"


async def whole_body(response: aiohttp.ClientResponse, limit_bytes: int = MAX_REPLY_BYTES) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        _check_size(body, limit_bytes)
    return bytes(body)


async def whole_events(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    """Each server-sent event with its blank line, however the network cut them."""
    rest = bytearray()
    async for chunk in response.content.iter_any():
        start, searched = 0, max(0, len(rest) - 1)
        rest += chunk
        while (end := rest.find(b"\n\n", searched)) >= 0:
            yield bytes(rest[start : (start := end + 2)])
            searched = start
        del rest[:start]
        _check_size(rest, MAX_REPLY_BYTES)
    if rest:
        yield bytes(rest)


def _check_size(body: bytearray, limit_bytes: int) -> None:
    if len(body) > limit_bytes:
        raise MeshError(TOO_LARGE, f"the reply is over the limit of {limit_bytes >> 20} MiB")
