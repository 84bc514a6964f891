"""The replica's RPCs: each request is admitted, run on the engine, and struck from the ledger."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial

from opentelemetry import trace

from dpmesh import _errors, _requests, _telemetry
from dpmesh._errors import MeshError
from dpmesh._outbox import Outbox
from dpmesh._tasks import background, cancel_and_wait
from dpmesh._transport import MAX_REPLY_BYTES, Context
from dpmesh.replica._engine import Engine, Work
from dpmesh.replica._ledger import Ledger
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.inference_pb2 import GenerateRequest, GenerateResponse
from dpmesh.v1.lease_pb2 import Demand, Lease
from dpmesh.v1.replica_pb2 import ClientFrame, Event, HttpHead, ReplicaFrame, Start

_log = logging.getLogger(__name__)
_UNSENT_LIMIT_BYTES = 2 * MAX_REPLY_BYTES  # on one stream, whose client has stopped reading


@dataclass(slots=True)
class _Job:
    engine: Engine
    work: Work
    served: bool = False


class _Reply:
    """One call's view of the shared stream."""

    def __init__(self, outbox: Outbox[ReplicaFrame], call_id: int) -> None:
        self._outbox = outbox
        self._call_id = call_id
        self._head: HttpHead | None = None
        self.status = 0

    def event(self, size_bytes: int) -> Event:
        if size_bytes > MAX_REPLY_BYTES:
            raise MeshError(reasons.TOO_LARGE, f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        if self._outbox.unsent_bytes > _UNSENT_LIMIT_BYTES:
            raise MeshError(reasons.READER_TOO_SLOW, "the client has stopped reading from the replica")
        return self._outbox.frame(size_bytes + 16).events.add(call_id=self._call_id)

    def fail(self, error: MeshError) -> None:
        self._outbox.frame().events.add(call_id=self._call_id, error=_errors.to_proto(error))

    def start(self, status: int, content_type: str) -> None:
        self.status = status
        self._head = HttpHead(status=status, content_type=content_type)

    def write(self, body: bytes, *, last: bool) -> None:
        event = self.event(len(body))
        event.body, event.end = body, last
        if self._head is not None:
            event.head.CopyFrom(self._head)
            self._head = None


class ReplicaService:
    def __init__(self, ledger: Ledger, tracer: trace.Tracer) -> None:
        self._ledger = ledger
        self._tracer = tracer
        self._outboxes: set[Outbox[ReplicaFrame]] = set()

    def stop(self) -> None:
        """Ends each shared stream once what it holds has been sent."""
        for outbox in self._outboxes:
            outbox.close()

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        parent = _telemetry.text_metadata(context.invocation_metadata())
        try:
            demand = _requests.generate_demand(request)
            with self._job(_requests.new_request_id(), request.lease, demand, parent) as job:
                async with aclosing(self._generate(request, job)) as responses:
                    async for response in responses:
                        await context.write(response)
        except MeshError as error:
            await _errors.abort(context, error)

    async def Exchange(self, frames: AsyncIterator[ClientFrame], context: Context) -> None:
        outbox = Outbox(ReplicaFrame)
        calls: dict[int, asyncio.Task[None]] = {}

        async def read() -> None:
            async for frame in frames:
                for start in frame.starts:
                    calls[start.call_id] = asyncio.create_task(
                        self._call(start, _Reply(outbox, start.call_id))
                    )
                    calls[start.call_id].add_done_callback(partial(calls.pop, start.call_id))
                if frame.starts and frame.cancels:
                    await asyncio.sleep(0)  # a task cancelled before it runs never acknowledges its lease
                for call_id in frame.cancels:
                    if call := calls.get(call_id):
                        call.cancel()
            if calls:
                await asyncio.wait(calls.values())
            outbox.close()

        self._outboxes.add(outbox)
        try:
            async with background(read()):
                async for frame in outbox:
                    await context.write(frame)
        finally:
            self._outboxes.remove(outbox)
            await cancel_and_wait(*calls.values())

    async def _call(self, start: Start, reply: _Reply) -> None:
        try:
            if start.http.path == _requests.METRICS_ROUTE and (engine := self._ledger.engine):
                return await engine.http(start.http, Work(start.request_id, {}), reply)
            with self._job(start.request_id, start.lease, start.demand, start.trace_context) as job:
                if start.HasField("generate"):
                    async with aclosing(self._generate(start.generate, job)) as responses:
                        async for response in responses:
                            event = reply.event(response.ByteSize())
                            event.generate.CopyFrom(response)
                            event.end = response.HasField("usage")
                elif start.http.path in _requests.ENGINE_ROUTES + _requests.TOKENIZER_ROUTES:
                    await job.engine.http(start.http, job.work, reply)
                    job.served = reply.status < 400
                else:
                    raise MeshError(reasons.INVALID_REQUEST, f"{start.http.path!r} is not an inference route")
        except MeshError as error:
            reply.fail(error)

    async def _generate(self, request: GenerateRequest, job: _Job) -> AsyncGenerator[GenerateResponse, None]:
        if request.model and request.model not in job.engine.models:
            message = (
                f"model {request.model[:100]!r} does not exist; this replica serves {job.engine.models[0]!r}"
            )
            raise MeshError(reasons.MODEL_NOT_FOUND, message)
        first = True
        async with aclosing(job.engine.generate(request, job.work)) as responses:
            async for response in responses:
                if first:
                    response.request_id, response.replica_id = job.work.request_id, self._ledger.info.id
                    first = False
                job.served = response.HasField("usage")
                yield response

    @contextmanager
    def _job(
        self, request_id: str, lease: Lease, demand: Demand, parent: Mapping[str, str]
    ) -> Iterator[_Job]:
        ledger = self._ledger
        entry = ledger.admit(lease, demand)
        assert ledger.engine is not None
        attributes = {"dpmesh.request.id": request_id, "dpmesh.replica.id": ledger.info.id}
        span = _telemetry.start_span(self._tracer, "replica generate", parent, attributes)
        work = Work(request_id, _telemetry.trace_context(span), partial(ledger.submitted, entry))
        job = _Job(ledger.engine, work)
        try:
            yield job
        except MeshError as error:
            _telemetry.record_error(span, error)
            raise
        except Exception as error:
            # The exception's own text stays out of the log, since it can quote the prompt.
            stack = "".join(traceback.format_tb(error.__traceback__))
            _log.error("request %r failed with %s\n%s", request_id, type(error).__name__, stack)
            internal = MeshError(reasons.INTERNAL, f"replica {ledger.info.id} failed: {error!r}")
            _telemetry.record_error(span, internal)
            raise internal from error
        finally:
            ledger.close(entry, served=job.served)
            span.end()
