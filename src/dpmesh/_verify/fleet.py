"""Looks at the private mesh's replicas, and acts on them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import cycle, islice

import psutil

from dpmesh._lifecycle import FAILED, READY
from dpmesh._verify.answers import PROMPTS
from dpmesh._verify.check import CannotRun, Failed
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of
from dpmesh.client._client import Client
from dpmesh.v1.fleet_pb2 import Load, ReplicaStatus

_POLL_INTERVAL_S = 0.02
_FAULT_TOKENS = 96


class Fleet:
    """The replicas of one model, and the shim in front of them. No wait for them is over `limit_s`."""

    def __init__(self, client: Client, shim: Completions, limit_s: float) -> None:
        self._client, self.shim, self._limit_s = client, shim, limit_s

    async def until(self, what: str, holds: Callable[[ReplicaStatus], bool]) -> list[ReplicaStatus]:
        """Waits until that is true of each replica."""
        deadline = time.monotonic() + self._limit_s
        while True:
            await asyncio.sleep(_POLL_INTERVAL_S)
            replicas = await self._client.replicas()
            if replicas and all(map(holds, replicas)):
                return replicas
            for each in replicas:
                if each.state == FAILED:
                    raise Failed(f"replica {each.info.id} cannot start: {each.last_error.splitlines()[0]}")
            if time.monotonic() > deadline:
                raise Failed(f"a replica was not {what} within {self._limit_s:.0f} s")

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

    async def through_fault(self, strike: Callable[[psutil.Process], None]) -> list[GreedyAnswer]:
        """Streams from each replica, and strikes the one whose stream is first under way."""
        pids = {each.info.id: each.info.pid for each in await self.ready()}
        struck: list[GreedyAnswer] = []

        def strike_once(answer: GreedyAnswer) -> None:
            if not struck and len(answer.tokens) > 2:
                struck.append(answer)
                strike(psutil.Process(pids[answer.replica_id]))

        answers = [GreedyAnswer(prompt, _FAULT_TOKENS) for prompt in islice(cycle(PROMPTS), 2 * len(pids))]
        try:
            async with asyncio.timeout(self._limit_s):
                await all_of(self.shim.stream(answer, strike_once) for answer in answers)
        except TimeoutError:
            raise Failed(f"a stream had not ended {self._limit_s:.0f} s after the fault") from None
        if len(await self._client.explain(struck[0].request_id)) < 2:
            raise CannotRun("the stream had ended before the fault could reach it")
        return answers


def freeze(replica: psutil.Process) -> None:
    """Stops the process that holds the model, as a hung GPU would, and leaves its front end running."""
    sizes = {}
    for process in replica.children(recursive=True):
        with suppress(psutil.Error):
            if process.num_threads() > 1:  # not a helper that only watches or tidies
                sizes[process] = process.memory_info().rss
    max(sizes, key=sizes.__getitem__, default=replica).suspend()
