"""Serves the replica's RPCs: each request is admitted, run on the engine, and then closed."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from opentelemetry import trace

from dpmesh import _logs, _requests, _telemetry
from dpmesh._errors import MeshError
from dpmesh._net.gate import Gate, text_metadata
from dpmesh._net.outbox import Outbox, PacedOutbox
from dpmesh._net.transport import Context
from dpmesh._routes import METRICS, RouteKind, route_of
from dpmesh._tasks import background, cancel_and_wait, wait_up_to
from dpmesh.replica._engines.engine import Engine, Work
from dpmesh.replica._engines.journal import CannotContinueError, Journal
from dpmesh.replica._serving.admission import Admission, OpenRequest
from dpmesh.replica._serving.metrics import EngineMetrics
from dpmesh.replica._serving.moves import Moves
from dpmesh.replica._serving.peers import KvPeers
from dpmesh.replica._serving.reply import UNSENT_LIMIT_BYTES, Reply
from dpmesh.replica._serving.vetting import check, vetted
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.replica_pb2 import ClientFrame, ReplicaFrame, Start

_log = logging.getLogger(__name__)
_ABORT_LIMIT_S = 2.0


@dataclass(slots=True)
class _Running:
    """An admitted request while the engine runs it."""

    engine: Engine
    work: Work
    entry: OpenRequest
    served: bool = False
    on_first_token: Callable[[], None] = lambda: None


class ReplicaService:
    """The `dpmesh.v1.Inference` and `dpmesh.v1.Replica` services of one replica."""

    def __init__(self, admission: Admission, gate: Gate, tracer: trace.Tracer) -> None:
        self._admission = admission
        self._gate = gate
        self._tracer = tracer
        self._metrics = EngineMetrics(admission.info)
        self.moves = Moves(admission.lifecycle)
        self.peers = KvPeers(admission.info, admission.lifecycle, gate.credentials.token)
        self._outboxes: set[Outbox[ReplicaFrame]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ending: str | None = None

    async def stop(self, why: str) -> None:
        """Fails the open requests, and ends each shared stream once what it holds has been sent."""
        self._ending = f"replica {self._admission.info.id} {why}"
        self._admission.lifecycle.drain(True, for_good=True)
        for task in self._tasks:
            task.cancel()
        await wait_up_to(self._admission.empty, _ABORT_LIMIT_S)
        for outbox in self._outboxes:
            outbox.close()

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        start = Start(
            request_id=_requests.new_request_id(),
            lease=request.lease,
            demand=_requests.generate_demand(request),
            trace_context=text_metadata(context.invocation_metadata()),
            generate=request,
        )
        with self._admitted("dpmesh.v1.Inference/Generate", start, Journal()) as running:
            async with aclosing(self._generate(request, running)) as responses:
                async for response in responses:
                    await context.write(response)

    async def Exchange(self, frames: AsyncIterator[ClientFrame], context: Context) -> None:
        outbox = PacedOutbox(ReplicaFrame)
        calls: dict[int, asyncio.Task[None]] = {}
        trusted = self._gate.key_of(context) is None

        async def read() -> None:
            async for frame in frames:
                outbox.heard(frame.frames_read)
                if not trusted:
                    self._gate.key_of(context)  # it may have been revoked
                if outbox.unsent_bytes > 2 * UNSENT_LIMIT_BYTES:
                    return  # even the errors are not being read
                for start in frame.starts:
                    calls[start.call_id] = asyncio.create_task(self._call(start, outbox, trusted))
                    calls[start.call_id].add_done_callback(partial(calls.pop, start.call_id))
                if frame.starts and frame.cancels:
                    await asyncio.sleep(0)  # a task cancelled before it runs never acknowledges its lease
                for call_id in frame.cancels:
                    if call := calls.get(call_id):
                        call.cancel()
            if calls:
                await asyncio.wait(calls.values())

        self._outboxes.add(outbox)
        try:
            async with background(read()) as reading:
                reading.add_done_callback(lambda _: outbox.close())
                async for frame in outbox:
                    await context.write(frame)
        finally:
            self._outboxes.remove(outbox)
            await cancel_and_wait(*calls.values())

    async def _call(self, start: Start, outbox: Outbox[ReplicaFrame], trusted: bool) -> None:
        is_typed, route = start.HasField("generate"), route_of(start.http.path)
        reply = Reply(outbox, start.call_id, Journal(start.journal))
        running, engine = None, self._admission.engine
        try:
            if engine and start.HasField("check"):
                return await check(engine, vetted(start.check, trusted), start.request_id, reply)
            if engine and route is METRICS:
                return await self._metrics.answer(engine, start, reply)
            is_order = bool(route and route.kind is RouteKind.ADMIN)
            with self._admitted("dpmesh.v1.Replica/Exchange", start, reply.journal, is_order) as running:
                if start.isolate:
                    await self._admission.hold(running.entry)
                reply.journal.bind(self._admission.info.weights, running.engine.adapters.values())
                if running.entry.sequences:
                    self.moves.replies[reply] = start.lease.id
                    if start.lease.hand_over:
                        running.on_first_token = partial(self.moves.hand_over, reply)
                    reply.journal.run_on(self._admission.info.weight_version)
                if is_typed:
                    async with aclosing(self._generate(start.generate, running)) as responses:
                        async for response in responses:
                            reply.respond(response)
                else:
                    reply.work, reply.runs_on_engine = running.work, running.entry.sequences > 0
                    await running.engine.http(vetted(start.http, trusted), running.work, reply)
                    running.served = reply.status < 400
                    if is_order:
                        self._admission.note_order(start.http.path, succeeded=running.served)
        except MeshError as error:
            lost = running and error.reason == reasons.REPLICA_LOST
            reply.fail(error, self._admission.suspects_with(running.entry) if running and lost else 0)
        finally:
            self.moves.forget(reply)
            reply.journal.sources.clear()  # or they would make a cycle

    async def _generate(
        self, request: GenerateRequest, running: _Running
    ) -> AsyncGenerator[GenerateResponse, None]:
        if request.model and request.model not in (models := running.engine.models):
            message = f"model {request.model[:100]!r} does not exist; this replica serves {models[0]!r}"
            raise MeshError(reasons.MODEL_NOT_FOUND, message)
        first, info = True, self._admission.info
        async with aclosing(running.engine.generate(request, running.work)) as responses:
            async for response in responses:
                if first:
                    response.request_id = running.work.request_id
                    response.replica_id = info.id
                    first = False
                if version := info.weight_version:
                    response.weight_version = version
                running.served = response.HasField("usage")
                yield response

    @contextmanager
    def _admitted(
        self, method: str, start: Start, journal: Journal, is_order: bool = False
    ) -> Iterator[_Running]:
        admission, task = self._admission, asyncio.current_task()
        entry = admission.admit(start.lease, start.demand, isolate=start.isolate, is_order=is_order)
        assert admission.engine
        assert task
        attributes = {"dpmesh.request.id": start.request_id, "dpmesh.replica.id": admission.info.id}
        span = _telemetry.start_rpc_span(self._tracer, method, start.trace_context, attributes)

        def first_token(prompt_tokens: int, cached_tokens: int) -> None:
            self._metrics.note_first_token(work)
            if not journal.is_continued:
                work.prompt_tokens += prompt_tokens
                work.cached_tokens += cached_tokens
            admission.first_token(entry, prompt_tokens, cached_tokens, work.fetched)
            admission.holdings.computed(work.holding_id, prompt_tokens)
            running.on_first_token()

        submitted = partial(admission.submitted, entry)
        work = Work(
            start.request_id, _telemetry.trace_context(span), submitted, first_token, journal, start=start
        )
        if entry.sequences and admission.follower:
            work.holding_id = admission.holdings.expect(start.lease.id, start.demand)
        work.fetch = self.peers.fetch_of(start.lease)
        self.peers.watch(task, start.lease)
        running = _Running(admission.engine, work, entry)
        self._tasks.add(task)
        try:
            yield running
        except asyncio.CancelledError:
            if not self._ending:
                _telemetry.record_cancel(span)
                raise
            task.uncancel()
            raise _recorded(span, MeshError(reasons.REPLICA_LOST, self._ending)) from None
        except Exception as error:
            raise _recorded(span, self._judge(error, start, span)) from None
        finally:
            self._tasks.remove(task)
            work.on_first_token = lambda prompt_tokens, cached_tokens: None  # or the two would make a cycle
            admission.holdings.close(work.holding_id)
            admission.close(entry, served=running.served, output_tokens=work.output_tokens)
            if running.served and entry.sequences:
                self._metrics.note_answer(work)
            span.end()

    def _judge(self, error: Exception, start: Start, span: trace.Span) -> MeshError:
        """Turns a failure into a MeshError, and notes what it says about the engine's health."""
        if not isinstance(error, MeshError):
            # The exception's own text stays out of the log, since it can quote the prompt.
            stack = "".join(traceback.format_tb(error.__traceback__))
            about = _logs.about(start.request_id, span)
            _log.error("a request failed with %s\n%s", type(error).__name__, stack, extra=about)
            error = MeshError(reasons.INTERNAL, f"replica {self._admission.info.id} failed: {error!r}")
        if error.reason == reasons.REPLICA_LOST:
            self._admission.died()
        elif error.reason == reasons.INTERNAL and not isinstance(error, CannotContinueError):
            self._admission.failed(hash(start.http.body or start.generate.SerializeToString()))
        return error


def _recorded(span: trace.Span, error: MeshError) -> MeshError:
    _telemetry.record_error(span, error)
    return error
