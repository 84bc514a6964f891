"""Looks at the private mesh's replicas, and acts on them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import cycle, islice

import psutil

from dpmesh._lifecycle import FAILED, READY
from dpmesh._verify.answers import PROMPTS
from dpmesh._verify.check import CannotRun, Failed, time_limit
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of
from dpmesh.client._client import Client
from dpmesh.v1.fleet_pb2 import Load, ReplicaStatus

_POLL_INTERVAL_S = 0.02
Aim = Callable[[psutil.Process], Callable[[], None]]


class Fleet:
    """The replicas of one model, and the shim in front of them. No wait for them is over `limit_s`."""

    def __init__(self, client: Client, shim: Completions, limit_s: float) -> None:
        self._client, self.shim, self._limit_s = client, shim, limit_s

    async def until(self, what: str, holds: Callable[[ReplicaStatus], bool]) -> list[ReplicaStatus]:
        """Waits until that is true of each replica."""
        async with time_limit(self._limit_s, f"a replica was not {what}"):
            while True:
                await asyncio.sleep(_POLL_INTERVAL_S)
                replicas = await self._client.replicas()
                if replicas and all(map(holds, replicas)):
                    return replicas
                for each in (each for each in replicas if each.state == FAILED):
                    cause = each.last_error.partition("\n")[0]
                    raise Failed(f"replica {each.info.id} cannot start: {cause}")

    async def ready(self) -> list[ReplicaStatus]:
        return await self.until("ready", lambda each: each.state == READY)

    async def idle_load(self, replica_id: str) -> Load:
        replicas = await self.until("idle", lambda each: not each.load.running + each.load.waiting)
        return next(each.load for each in replicas if each.info.id == replica_id)

    @asynccontextmanager
    async def only(self, replica_id: str) -> AsyncIterator[None]:
        """Sends every request of the block to this replica."""
        replicas = await self.ready()
        if any(each.info.HasField("rank") for each in replicas):
            raise CannotRun("a rank of an expert-parallel group cannot be tried alone")
        others = [each.info.id for each in replicas if each.info.id != replica_id]
        await all_of(self._client.drain(other) for other in others)
        try:
            yield
        finally:
            await all_of(self._client.drain(other, undo=True) for other in others)

    async def through_fault(self, aim: Aim, tokens: int) -> list[GreedyAnswer]:
        """Streams from each replica, and strikes the one whose stream is first under way."""
        strikes = {each.info.id: aim(psutil.Process(each.info.pid)) for each in await self.ready()}
        struck: list[GreedyAnswer] = []

        def strike_once(answer: GreedyAnswer) -> None:
            if not struck:
                struck.append(answer)
                strikes[answer.replica_id]()

        answers = [GreedyAnswer(prompt, tokens) for prompt in islice(cycle(PROMPTS), 2 * len(strikes))]
        async with time_limit(self._limit_s, "a stream had not ended"):
            await all_of(self.shim.stream(answer, strike_once) for answer in answers)
        if len(await self._client.explain(struck[0].request_id)) < 2:
            raise CannotRun("the stream had ended before the fault could reach it")
        return answers


def engine_of(replica: psutil.Process) -> psutil.Process:
    """The process that holds the model. To stop it is like a hung GPU, since the front end runs on."""
    sizes = {}
    for process in replica.children(recursive=True):
        with suppress(psutil.Error):
            if process.num_threads() > 1:  # not a helper that only watches or tidies
                sizes[process] = process.memory_info().rss
    return max(sizes, key=sizes.__getitem__, default=replica)
