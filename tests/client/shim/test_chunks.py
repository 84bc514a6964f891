"""Parts that skip their stream's task keep their order among those that do not."""

import asyncio
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from dpmesh._errors import MeshError
from dpmesh.client._shim.http.chunks import UNSENT_LIMIT_BYTES, Chunks
from dpmesh.client._streams.link import Attempt
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.replica_pb2 import Event, Start


class Stream:
    """Stands for its own socket too."""

    def __init__(self, chunks):
        self.start, self.sent, self.written, self.unsent_bytes = Start(), 0, [], 0
        self.attempt = Attempt(SimpleNamespace(cancel=lambda call_id: True), self.start)
        self.reading = asyncio.create_task(self._read(chunks.to(self)))

    async def _read(self, sink):
        while True:
            await self.attempt.wait(sink)
            self.written.append(int(self.attempt.take()))

    def write(self, chunk):
        size, part, rest = chunk.split(b"\r\n")
        assert (int(size, 16), rest) == (len(part), b"")
        self.written.append(int(part))

    def get_write_buffer_size(self):
        return self.unsent_bytes

    def is_closing(self):
        return False

    def hear(self, congested):
        self.sent += 1
        self.unsent_bytes = congested * (UNSENT_LIMIT_BYTES + 1)
        journal = {"token_ids": [self.sent], "delta_sizes": [1], "delivered": self.sent}
        self.attempt.receive(Event(body=b"%d" % self.sent, journal=journal))


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=8), max_size=8))
async def test_what_was_written_when_a_replica_is_lost_is_what_the_journal_says(frames):
    chunks = Chunks()
    streams = [Stream(chunks) for _ in range(3)]
    for frame in frames:
        await asyncio.sleep(0)
        for index, congested in frame:
            streams[index].hear(congested)
    for stream in streams:
        stream.attempt.abort(MeshError(REPLICA_LOST, "lost"))
    await asyncio.wait([stream.reading for stream in streams])
    for stream in streams:
        journal = stream.start.journal
        assert stream.reading.exception().reason == REPLICA_LOST
        assert stream.written == journal.token_ids == list(range(1, stream.sent + 1))
        assert journal.delivered == sum(journal.delta_sizes) == stream.sent
