"""Keeps a replica's answers ready to go elsewhere, and tells their clients when they should."""

import asyncio
from collections.abc import Iterable

from dpmesh.replica._serving.lifecycle import Lifecycle
from dpmesh.replica._serving.reply import Reply
from dpmesh.v1.lease_pb2 import (
    MOVE_REASON_DRAIN,
    MOVE_REASON_UNSPECIFIED,
    Move,
    MoveReason,
)

CHECKPOINT_INTERVAL_S = 1.0  # so much of an unstreamed answer's work is lost with its replica


class Moves:
    """The answers that are under way. A move is only advice: the client finds the room, and then cancels."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.replies: dict[Reply, int] = {}  # each with its lease's id
        self.is_stranded = False  # its engine is stopped for want of the new weights
        self._handed_over: set[Reply] = set()
        self._lifecycle = lifecycle
        self._emptying, self._drains = MOVE_REASON_UNSPECIFIED, 0

    def advise(self, moves: Iterable[Move]) -> None:
        reasons = {move.lease_id: move.reason for move in moves}
        for reply, lease_id in self.replies.items():
            if lease_id in reasons:
                reply.advise_move(reasons[lease_id])

    def hand_over(self, reply: Reply) -> None:
        """Advises an answer that has just got its first token to move, and again until it has."""
        if reply in self.replies and reply not in self._handed_over:
            self._handed_over.add(reply)
            asyncio.get_running_loop().call_soon(self._advise, reply)

    def forget(self, reply: Reply) -> None:
        self.replies.pop(reply, None)
        self._handed_over.discard(reply)

    def empty(self, reason: MoveReason.ValueType) -> None:
        """Advises every answer to move, now and again and again while the drain lasts."""
        self._emptying, self._drains = reason, self._lifecycle.drains
        self._tend()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECKPOINT_INTERVAL_S)
            self._tend()

    def _tend(self) -> None:
        if self._drains != self._lifecycle.drains and not self._lifecycle.stopping:  # it was undone
            self._emptying = MOVE_REASON_UNSPECIFIED
        for reply in self.replies:
            self._advise(reply)

    def _advise(self, reply: Reply) -> None:
        if reply not in self.replies:
            return
        if reason := MOVE_REASON_DRAIN if self.is_stranded else self._emptying:
            reply.advise_move(reason)
            return
        reply.checkpoint()
        if reply in self._handed_over:
            reply.advise_hand_over()
