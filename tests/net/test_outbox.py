"""Two sides that pace each other's frames, in any order of writes, sends and reads."""

import asyncio
from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from dpmesh._net.outbox import WINDOW_FRAMES, PacedOutbox
from dpmesh._tasks import background
from dpmesh.v1.replica_pb2 import ClientFrame


class Side:
    def __init__(self, leads=False):
        self.outbox, self.wire = PacedOutbox(ClientFrame, leads=leads), deque()
        self.written, self.got = 0, []

    async def send(self):
        async for frame in self.outbox:
            self.wire.append(frame)

    async def write(self):
        self.outbox.frame(8).cancels.append(self.written)
        self.written += 1
        await asyncio.sleep(0)

    async def read(self, other):
        if other.wire:
            frame = other.wire.popleft()
            self.outbox.heard(frame.frames_read)
            self.got += frame.cancels
        await asyncio.sleep(0)


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), st.integers(1, 80)), max_size=12))
async def test_everything_arrives_in_order_and_the_reports_die_down(moves):
    sides = Side(leads=True), Side()
    async with background(sides[0].send()), background(sides[1].send()):
        for who, writes, times in moves:
            for _ in range(times):
                await (sides[who].write() if writes else sides[who].read(sides[1 - who]))
        for _ in range(2000):
            for who in (0, 1):
                await sides[who].read(sides[1 - who])
            if not sides[0].wire and not sides[1].wire:
                break
        for who in (0, 1):
            assert not sides[who].wire
            assert sides[who].got == list(range(sides[1 - who].written))


async def test_a_reader_that_lags_gets_fuller_frames_and_one_that_never_reports_is_not_held():
    for frames_read, ahead in ((1, 1 + WINDOW_FRAMES), (0, 100)):
        side = Side()
        async with background(side.send()) as sending:
            side.outbox.heard(frames_read)
            for _ in range(100):
                await side.write()
            await asyncio.sleep(0)
            assert len(side.wire) == ahead
            side.outbox.close()
            await sending
        assert [number for frame in side.wire for number in frame.cancels] == list(range(100))
        assert len(side.wire) <= ahead + 1
