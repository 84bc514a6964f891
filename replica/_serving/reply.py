"""Writes one call's answer to the stream that it shares with the client's other calls."""

import re

from dpmesh import _errors, _headers
from dpmesh._errors import MeshError
from dpmesh._net.outbox import Outbox
from dpmesh._net.transport import MAX_REPLY_BYTES
from dpmesh.replica._engines.engine import Work
from dpmesh.replica._engines.journal import Journal
from dpmesh.replica._serving import usage
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import replica_pb2
from dpmesh.v1.inference_pb2 import GenerateResponse, Usage
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER, MoveReason
from dpmesh.v1.replica_pb2 import Event, HttpHead, ReplicaFrame

UNSENT_LIMIT_BYTES = 2 * MAX_REPLY_BYTES  # on one stream, whose client has stopped reading
# The first match is the envelope's, ahead of any text.
_CREATED = re.compile(rb'("created(?:_at)?":)(\d{1,18})')
_FAULT = re.compile(rb'"code": ?500\b')  # vLLM reports one within a stream as an event, and then [DONE]


class Reply:
    """One call's answer. It leaves out the events that another replica has already delivered."""

    def __init__(self, outbox: Outbox[ReplicaFrame], call_id: int, journal: Journal) -> None:
        self.journal = journal
        self.status = 0
        self.runs_on_engine = True  # if not, a 500 is an answer, and says nothing about the engine's health
        self.work: Work | None = None  # once the engine has the request
        self._outbox = outbox
        self._call_id = call_id
        self._head: HttpHead | None = None
        self._with_usage = b""  # the latest part that states the usage
        self._created = rb"\g<1>%d" % journal.earlier.created if journal.earlier.created else None
        self._wants_created = not self._created
        self._owes_hand_over = False

    def fail(self, error: MeshError, suspects: int) -> None:
        event = self._outbox.frame(1024).events.add(call_id=self._call_id, error=_errors.to_proto(error))
        event.error.suspects = suspects

    def checkpoint(self) -> None:
        """Sends the tokens that an unstreamed answer has gained."""
        if self._outbox.unsent_bytes < UNSENT_LIMIT_BYTES and self.journal.gather():
            self.journal.flush(gained := replica_pb2.Journal())
            self._outbox.frame(gained.ByteSize() + 32).events.add(call_id=self._call_id, journal=gained)

    def advise_move(self, reason: MoveReason.ValueType) -> None:
        if self.journal.can_move:
            self.checkpoint()
            self._outbox.frame().events.add(call_id=self._call_id, move=reason)

    def advise_hand_over(self) -> None:
        """The advice waits until the client has a token to continue from, or the work here would be lost."""
        self._owes_hand_over = not self.journal.has_sent_tokens
        if self.journal.has_sent_tokens and self.journal.can_continue:
            self.advise_move(MOVE_REASON_HAND_OVER)

    def respond(self, response: GenerateResponse) -> None:
        if event := self._event(response.ByteSize(), last=response.HasField("usage")):
            event.generate.CopyFrom(response)
            if event.end:
                event.usage.CopyFrom(response.usage)
            elif self._owes_hand_over:
                self.advise_hand_over()

    def end(self) -> None:
        """Ends an answer that has no content."""
        self._add(0).end = True

    def start(self, status: int, content_type: str, headers: _headers.Headers = ()) -> None:
        self.status = status
        self._head = HttpHead(status=status, content_type=content_type, headers=_headers.of_reply(headers))

    def write(self, body: bytes, *, last: bool) -> None:
        is_fault = self.status == 500 or (body.startswith(b'data: {"error"') and _FAULT.search(body))
        if is_fault and self.runs_on_engine:
            text = body.decode(errors="replace")
            raise self.journal.refusal or MeshError(reasons.INTERNAL, f"the engine failed: {text}")
        if self._created:
            body = _CREATED.sub(self._created, body, count=1)
        if body.startswith(b":"):  # a keep-alive comment, whose timing differs from one replica to the next
            event: Event | None = self._add(len(body))
        else:
            if self._wants_created:
                self._wants_created = False
                if not last and (found := _CREATED.search(body)):
                    self.journal.note(created=int(found[2]))
            event = self._event(len(body), last=last)
        if usage.MARK in body:
            self._with_usage = body
        if event:
            event.body = body
            if last and self.work:
                event.usage.CopyFrom(self._usage(self.work))
            elif self._owes_hand_over and not last:
                self.advise_hand_over()

    def _usage(self, work: Work) -> Usage:
        counted = Usage(
            prompt_tokens=work.prompt_tokens,
            cached_tokens=work.cached_tokens,
            completion_tokens=work.output_tokens + len(self.journal.earlier.token_ids),
        )
        return usage.stated_usage(self._with_usage, counted) if self._with_usage else counted

    def _event(self, size_bytes: int, *, last: bool) -> Event | None:
        if not self.journal.count_event():
            if last:
                raise self.journal.refuse(f"it ended early, with HTTP status {self.status}")
            return None
        event = self._add(size_bytes)
        if last:
            event.end = True
        else:
            self.journal.flush(event.journal)
        return event

    def _add(self, size_bytes: int) -> Event:
        if size_bytes > MAX_REPLY_BYTES:
            raise MeshError(reasons.TOO_LARGE, f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        if self._outbox.unsent_bytes > UNSENT_LIMIT_BYTES:
            raise MeshError(reasons.READER_TOO_SLOW, "the client has stopped reading from the replica")
        if self._head and self.runs_on_engine and (versions := self.journal.weight_versions):
            self._head.headers.add(name=_headers.WEIGHT_VERSION, value=b",".join(b"%d" % v for v in versions))
        event = self._outbox.frame(size_bytes + 32).events.add(call_id=self._call_id, head=self._head)
        self._head = None
        return event
