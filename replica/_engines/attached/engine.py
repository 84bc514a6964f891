"""Forwards requests to an attached server, and follows its load and its health."""

import asyncio
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from json import dumps, loads
from typing import NoReturn

import aiohttp

from dpmesh._config.engine import ServerLimits
from dpmesh._errors import MeshError, StartError, invalid
from dpmesh._requests import estimate_tokens
from dpmesh._routes import RouteKind, not_served, route_of
from dpmesh._tasks import vital
from dpmesh.replica._engines.attached import typed
from dpmesh.replica._engines.attached.ledger import Flight, Ledger
from dpmesh.replica._engines.attached.readings import ServerReading
from dpmesh.replica._engines.attached.server import Served, Upstream, cause_of, whole_body, whole_events
from dpmesh.replica._engines.engine import AdapterError, HttpReply, LoadedAdapter, Work
from dpmesh.replica._engines.fingerprint import fingerprint
from dpmesh.v1.error_pb2 import INTERNAL, REPLICA_LOST, REPLICA_REFUSED
from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.replica_pb2 import HttpRequest

# Between readings. Each takes about 10 ms of the server's front end.
SHORTEST_PAUSE_S, BUSY_PAUSE_S, IDLE_PAUSE_S = 0.1, 0.25, 1.0
# A signal makes vLLM abort its requests, and it passes the cut answers off as whole ones.
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')
# The replies of other routes can repeat a caller's own JSON, which must not put a server out of use.
_TELL_OF_ABORTS = ("/v1/completions", "/v1/chat/completions", "/v1/chat/completions/batch", "/invocations")
_FAULT = re.compile(rb'data: \{"error".*"code": ?50[03]\b')
_STREAMED = re.compile(rb'"stream"\s*:\s*true')
_NOT_FORWARDED = (b"authorization", b"x-api-key", b"host")  # the first two hold the caller's key to the mesh
_HEADER_TEXT = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")


@dataclass(slots=True)
class _Exchange:
    """One request to the server, whose reply has begun."""

    path: str
    response: aiohttp.ClientResponse
    flight: Flight
    work: Work


class AttachedEngine:
    """The `Engine` behind `dpctl attach`. It lasts for one start of its server."""

    def __init__(
        self, server: Upstream, served: Served, reading: ServerReading, limits: ServerLimits
    ) -> None:
        self.capacity = Capacity(
            max_num_seqs=reading.engines * limits.max_num_seqs,
            max_num_batched_tokens=reading.engines * limits.max_num_batched_tokens,
            total_blocks=reading.total_blocks,
            kv_tokens=reading.kv_tokens,
            max_model_len=served.max_model_len,
            max_loras=len(served.adapters),
        )
        self.weights = fingerprint(
            "attached", served.source
        )  # never a native replica's: no stream moves here
        self.adapters = {name: fingerprint(name) for name in served.adapters}
        self.models = [*served.names, *served.adapters]
        self._server = server
        self._ledger = Ledger(reading, time.monotonic())
        self._works: dict[Flight, Work] = {}
        self._wanted = asyncio.Event()  # a reading, sooner than usual
        self._read = asyncio.Event()  # a new one takes its place after each reading
        self._dead = asyncio.Event()
        self.cause_of_death = ""
        self._checking = asyncio.Lock()
        self._token_texts: dict[int, str] = {}  # bounded by the vocabulary

    @asynccontextmanager
    async def serving(self, on_step: Callable[[], None]) -> AsyncIterator["AttachedEngine"]:
        async with vital(self._keep_reading(on_step)):
            yield self

    def load(self) -> Load:
        return self._ledger.load()

    def can_check(self, request: HttpRequest) -> bool:
        return False

    async def load_adapter(self, name: str, source: str) -> LoadedAdapter:
        raise AdapterError("an attached server has only the adapters that it had when it was attached")

    async def explain_silence(self) -> str:
        return ""

    async def wait_dead(self) -> str:
        await self._dead.wait()
        return self.cause_of_death

    async def http(self, request: HttpRequest, work: Work, reply: HttpReply) -> None:
        if (route := route_of(request.path)) and route.is_offline:
            raise invalid(not_served(request.path))
        async with self._sent(request, work) as exchange:
            response, flight = exchange.response, exchange.flight
            headers = [
                (name, value) for name, value in response.raw_headers if name.lower() != b"content-encoding"
            ]
            reply.start(response.status, response.headers.get("content-type", ""), headers)
            body = b""
            if response.content_type == "text/event-stream":
                async with aclosing(self._events(exchange)) as events:
                    async for event in events:
                        reply.write(event, last=False)
            else:
                body = await self._whole(exchange)
            if not flight.begun:  # for the tenant's usage, if the reply states none
                work.prompt_tokens = flight.prompt_tokens
            reply.write(body, last=True)

    async def generate(self, request: GenerateRequest, work: Work) -> AsyncGenerator[GenerateResponse, None]:
        last, ended = GenerateResponse(), 0
        async with self._sent(typed.as_http(request), work) as exchange:
            if exchange.response.status != 200:
                raise typed.refusal(exchange.response.status, await self._whole(exchange))
            async with aclosing(self._events(exchange)) as events:
                async for event in events:
                    response = typed.read_event(event, request.sampling.logprobs)
                    await self._name_tokens(response)
                    ended += sum(bool(output.finish_reason) for output in response.outputs)
                    if ended >= (request.sampling.n or 1):
                        last.MergeFrom(response)
                    elif response.outputs:
                        yield response
        if not last.HasField("usage"):
            raise MeshError(INTERNAL, f"{self._server.url} ended its answer without the usage")
        # vLLM states them only under --enable-prompt-tokens-details.
        last.usage.cached_tokens = last.usage.cached_tokens or exchange.flight.cached_tokens
        yield last

    @asynccontextmanager
    async def _sent(self, request: HttpRequest, work: Work) -> AsyncIterator[_Exchange]:
        """Enters when the reply has begun, and leaves when the scheduler has been told the prompt's size."""
        work.journal.begin(faithful=False)
        method, headers = request.method or "POST", _headers_of(request, work)
        with self._counted(request, work) as flight:
            try:
                self._refuse_if_dead()
                async with self._server.send(
                    method, request.path, request.body, headers, request.query
                ) as got:
                    if got.status == 401 or got.status >= 500:
                        await self._raise_if_unwell()
                    if got.status == 500:
                        typed.check_sendable(request.body)
                    if got.status == 503:  # one of vLLM's own queue limits; another replica may have room
                        raise MeshError(REPLICA_REFUSED, (await whole_body(got)).decode(errors="replace"))
                    yield _Exchange(request.path, got, flight, work)
            except (aiohttp.ClientError, TimeoutError) as error:
                await self._fail(error)
            work.answered_at = time.monotonic()
            self._ledger.answered(flight, work.answered_at)
            while flight.seen_at < math.inf and not flight.begun and not self._dead.is_set():
                await self._read.wait()

    @contextmanager
    def _counted(self, request: HttpRequest, work: Work) -> Iterator[Flight]:
        demand, route = work.start.demand, route_of(request.path)
        sequences = demand.sequences or 1 if route and route.kind is RouteKind.ENGINE else 0
        tokens = max(1, demand.prompt_tokens or estimate_tokens(len(request.body)))
        # Other routes' streams begin before the first token.
        shows_tokens = request.path.endswith("/completions") and bool(_STREAMED.search(request.body))
        flight = Flight(tokens, sequences, work.start.lease.cached_tokens, shows_tokens)
        if not sequences:  # it never reaches the server's engine
            flight.begun = flight.answered = True
            work.on_submit()
            yield flight
            return
        self._works[flight] = work
        self._ledger.open(flight, time.monotonic())
        work.on_submit()
        self._wanted.set()
        try:
            yield flight
        finally:
            del self._works[flight]
            self._ledger.close(flight, time.monotonic())

    async def _events(self, exchange: _Exchange) -> AsyncGenerator[bytes, None]:
        flight, work = exchange.flight, exchange.work
        async with aclosing(whole_events(exchange.response)) as events:
            async for event in events:
                if _FAULT.match(event):
                    await self._raise_if_unwell()
                elif not event.startswith((b":", b'data: {"error"')):
                    self._check_not_aborted(exchange, event)
                    work.output_tokens += typed.carries_token(event)
                    if flight.shows_tokens:
                        self._saw_token(exchange)
                yield event
        if not flight.shows_tokens:
            self._saw_token(exchange)

    async def _whole(self, exchange: _Exchange) -> bytes:
        body = await whole_body(exchange.response)
        if exchange.response.status == 200:
            self._check_not_aborted(exchange, body)
            self._saw_token(exchange)
        return body

    def _saw_token(self, exchange: _Exchange) -> None:
        if exchange.flight.seen_at == math.inf:
            exchange.flight.seen_at = exchange.work.first_token_at = time.monotonic()
            self._wanted.set()

    async def _name_tokens(self, response: GenerateResponse) -> None:
        """A reply gives each candidate's id or its text, and never both."""
        positions = (position for output in response.outputs for position in output.logprobs)
        for token in (token for position in positions for token in (position.sampled, *position.top)):
            if token.token_id not in self._token_texts:
                body, kind = (
                    dumps({"tokens": [token.token_id]}).encode(),
                    ("content-type", "application/json"),
                )
                async with self._server.send("POST", "/detokenize", body, [kind]) as got:
                    self._token_texts[token.token_id] = (
                        loads(await whole_body(got))["prompt"] if got.ok else ""
                    )
            token.text = self._token_texts[token.token_id]

    async def _keep_reading(self, on_step: Callable[[], None]) -> None:
        while not self._dead.is_set():
            await asyncio.sleep(SHORTEST_PAUSE_S)
            pause_s = BUSY_PAUSE_S if self._ledger.is_busy else IDLE_PAUSE_S
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s - SHORTEST_PAUSE_S):
                    while not self._ledger.awaits_reading:
                        self._wanted.clear()
                        await self._wanted.wait()
            asked_at = time.monotonic()
            try:
                reading = await self._server.reading()
            except StartError as error:
                return self._die(str(error))
            if not self._ledger.follows(reading):
                return self._die(f"{self._server.url} has restarted")
            for flight in self._ledger.hear(reading, asked_at, time.monotonic()):
                self._works[flight].on_first_token(flight.prompt_tokens, flight.cached_tokens)
            self._read.set()
            self._read = asyncio.Event()
            on_step()

    async def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            self._die(f"{self._server.url} does not answer: {cause_of(error)}")
            self._refuse_if_dead()  # the request never arrived, so it is no suspect
        await self._raise_if_unwell()
        raise MeshError(INTERNAL, f"a request to {self._server.url} failed: {cause_of(error)}") from None

    async def _raise_if_unwell(self) -> None:
        """Tells the fault of one request from the death of the server."""
        async with self._checking:
            try:
                if not self._dead.is_set():
                    await self._server.check()
            except StartError as error:
                self._die(str(error))
        if self._dead.is_set():
            raise MeshError(REPLICA_LOST, self.cause_of_death)

    def _check_not_aborted(self, exchange: _Exchange, body: bytes) -> None:
        if exchange.path in _TELL_OF_ABORTS and _ABORTED.search(body):
            self._die(f"{self._server.url} is aborting its requests")
            raise MeshError(REPLICA_LOST, self.cause_of_death)

    def _refuse_if_dead(self) -> None:
        if self._dead.is_set():
            raise MeshError(REPLICA_REFUSED, self.cause_of_death)

    def _die(self, cause: str) -> None:
        self.cause_of_death = self.cause_of_death or cause
        self._dead.set()
        self._read.set()


def _headers_of(request: HttpRequest, work: Work) -> list[tuple[str, str]]:
    added = {"x-request-id": work.request_id, "content-type": request.content_type, **work.trace_context}
    own = [(h.name.decode("latin-1"), h.value.decode(errors="replace")) for h in request.headers]
    if request.client:  # last, as a proxy adds it, or the server would believe whatever a caller wrote
        hops = [value for name, value in own if name == "x-forwarded-for"]
        own = [(name, value) for name, value in own if name != "x-forwarded-for"]
        added["x-forwarded-for"] = ", ".join([*filter(str.isprintable, hops), request.client])
        added["x-forwarded-proto"] = "https" if request.https else "http"
    headers = own + [(name, value) for name, value in added.items() if value and name not in dict(own)]
    return [(n, v) for n, v in headers if n.encode() not in _NOT_FORWARDED and _HEADER_TEXT.fullmatch(n + v)]
