"""The scheduler's lease stream, as a stub in any language uses it."""

from itertools import count

import grpc

from dpmesh._net.outbox import WINDOW_FRAMES
from dpmesh.v1.scheduler_pb2 import AssignFrame, AssignRequest
from dpmesh.v1.scheduler_pb2_grpc import SchedulerStub

IDS = count(1)


def frame_of(requests):
    return AssignFrame(requests=[AssignRequest(id=next(IDS), model="absent") for _ in range(requests)])


async def test_a_stub_that_never_counts_frames_is_never_held_back_and_gets_no_empty_one(mesh):
    await mesh.start(replicas=0)
    async with grpc.aio.insecure_channel(str(mesh.scheduler)) as channel:
        call = SchedulerStub(channel).AssignStream()
        for number in range(2 * WINDOW_FRAMES):
            for _ in range(WINDOW_FRAMES if number == 1 else 0):
                await call.write(AssignFrame(releases=[next(IDS)]))
            await call.write(asked := frame_of(1))
            assert [each.id for each in (await call.read()).assignments] == [asked.requests[0].id]


async def test_a_long_frame_lets_the_event_loop_turn_and_is_answered_in_order(mesh):
    await mesh.start(replicas=0)
    async with grpc.aio.insecure_channel(str(mesh.scheduler)) as channel:
        call, answered = SchedulerStub(channel).AssignStream(), []
        await call.write(asked := frame_of(2000))
        while len(answered) < 2000:
            answer = await call.read()
            assert answered or len(answer.assignments) < 200
            answered += [each.id for each in answer.assignments]
    assert answered == [each.id for each in asked.requests]
