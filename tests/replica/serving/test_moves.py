"""When a replica advises a hand-over."""

import asyncio

import pytest

from dpmesh._net.outbox import Outbox
from dpmesh.replica._engines.journal import Journal
from dpmesh.replica._serving.lifecycle import Lifecycle
from dpmesh.replica._serving.moves import Moves
from dpmesh.replica._serving.reply import Reply
from dpmesh.v1 import replica_pb2 as pb
from dpmesh.v1.inference_pb2 import GenerateResponse


async def events_of(send_token, *, faithful=True, is_streamed=True):
    """The token is journalled well after the engine has reported it, as on a busy host."""
    outbox, moves = Outbox(pb.ReplicaFrame), Moves(Lifecycle(asyncio.Event(), is_rank=False))
    reply = Reply(outbox, 1, Journal(pb.Journal()))
    reply.journal.begin(faithful=faithful)
    if not is_streamed:
        reply.journal.sources.append(lambda: None)
    moves.replies[reply] = 1
    moves.hand_over(reply)
    await asyncio.sleep(0.02)
    reply.journal.record([7])
    send_token(moves, reply)
    outbox.close()
    events = [event async for frame in outbox for event in frame.events]
    return ["move" if event.move else event.journal.token_ids for event in events]


@pytest.mark.parametrize(
    ("send_token", "is_streamed"),
    [
        (lambda _, reply: reply.write(b"data: {}", last=False), True),
        (lambda _, reply: reply.respond(GenerateResponse()), True),
        (lambda moves, _: moves._tend(), False),
    ],
    ids=["HTTP", "typed", "unstreamed"],
)
async def test_the_advice_follows_the_first_token(send_token, is_streamed):
    assert await events_of(send_token, is_streamed=is_streamed) == [[7], "move"]


async def test_an_answer_that_could_only_start_again_stays():
    assert await events_of(lambda moves, _: moves._tend(), faithful=False, is_streamed=False) == []
