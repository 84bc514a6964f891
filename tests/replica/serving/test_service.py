"""A replica checks what comes on its shared stream before the engine sees it."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from dpmesh import MeshError
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh.replica._serving.admission import Admission
from dpmesh.replica._serving.service import ReplicaService
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1.fleet_pb2 import ReplicaInfo
from dpmesh.v1.operations_pb2 import ApiKey
from dpmesh.v1.replica_pb2 import ClientFrame, Start
from tests.support.caller import COMPLETIONS
from tests.support.local import NO_TRACER
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

COMPLETION = {"path": COMPLETIONS, "body": b"{}"}


class Connection:
    """Stands for a caller who has an API key and speaks to the replica itself."""

    def __init__(self):
        self.events, self.lag = [], 0  # turns of the event loop that it takes to read a frame
        self.engine, self.gate = ScriptedEngine(self._answer), Gate(Credentials("token"))
        self.engine.adapters, self.adapter_in_use = {"x": 3}, 3
        self.gate.learn([ApiKey(digest=digest("key"))])
        admission = Admission(ReplicaInfo(id="r"))
        admission.loaded(self.engine)
        self._service = ReplicaService(admission, self.gate, NO_TRACER)

    async def exchange(self, frames):
        metadata = [("authorization", "Bearer key")]
        await self._service.Exchange(
            frames, SimpleNamespace(invocation_metadata=lambda: metadata, write=self._write)
        )

    async def _write(self, frame):
        for _ in range(self.lag):
            await asyncio.sleep(0)
        self.events += frame.events

    async def _answer(self, _request, reply):
        reply.journal.bind_adapter(self.adapter_in_use)
        reply.start(200, "application/json")
        for last in (False, True):
            reply.write(b"{}", last=last)


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        ({"http": {**COMPLETION, "path": "/sleep"}}, reasons.INVALID_REQUEST),
        ({"http": {**COMPLETION, "body": b"[]"}}, reasons.INVALID_REQUEST),
        ({"generate": {"model": "other", "text": "Once"}}, reasons.MODEL_NOT_FOUND),
        ({"http": COMPLETION, "journal": {"delivered": 1, "weights": 2}}, reasons.REPLICA_REFUSED),
        ({"http": COMPLETION, "journal": {"delivered": 1, "weights": 1, "adapter": 2}}, reasons.NO_REPLICA),
        ({"http": COMPLETION, "journal": {"delivered": 1, "weights": 1, "adapter": 3}}, 0),
    ],
    ids=["route", "body", "model", "other weights", "replaced adapter", "same weights and adapter"],
)
async def test_only_what_this_replica_can_serve_faithfully_reaches_its_engine(start, reason):
    async def frames():
        yield ClientFrame(starts=[Start(call_id=1, **start)])

    connection = Connection()
    await connection.exchange(frames())
    assert [event.error.reason for event in connection.events] == [reason]
    assert len(connection.engine.requests) == (not reason)


async def test_a_stream_is_not_continued_on_an_adapter_that_is_replaced_just_as_it_arrives():
    async def frames():
        journal = {"delivered": 1, "weights": 1, "adapter": 3}
        yield ClientFrame(starts=[Start(call_id=1, http=COMPLETION, journal=journal)])

    connection = Connection()
    connection.adapter_in_use = 4
    await connection.exchange(frames())
    (event,) = connection.events
    assert "its adapter has been replaced" in event.error.message


async def test_a_key_that_is_revoked_starts_nothing_more_on_its_open_connection():
    async def frames():
        yield ClientFrame(starts=[Start(call_id=1, http=COMPLETION)])
        await until(lambda: connection.events)
        connection.gate.learn([])
        yield ClientFrame(starts=[Start(call_id=2, http=COMPLETION)], frames_read=1)

    connection = Connection()
    with suppress(MeshError):
        await connection.exchange(frames())
    assert len(connection.engine.requests) == 1


async def test_a_caller_that_sends_far_faster_than_it_reads_is_cut_off(monkeypatch):
    async def frames():
        for call_id in range(1, 100):
            yield ClientFrame(starts=[Start(call_id=call_id, http=COMPLETION)])
            await asyncio.sleep(0)

    monkeypatch.setattr("dpmesh.replica._serving.service.UNSENT_LIMIT_BYTES", 100)
    connection = Connection()
    connection.lag = 1000
    await connection.exchange(frames())
    assert 0 < len(connection.engine.requests) < 20
