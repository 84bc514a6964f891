"""Watches the open requests on one timer, so that the many which never wait pay for none."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from dpmesh._errors import MeshError
from dpmesh.client._calls.direct import HttpAnswer, ask
from dpmesh.client._calls.router import Router
from dpmesh.client._shim.http.relay import Relay
from dpmesh.v1.replica_pb2 import Start

TICK_S = 0.5
CHECKS_AT_ONCE = 4  # each renders and tokenizes a prompt on a replica that is already busy
_CHECK_LIMIT_S = 10.0


@dataclass(eq=False, slots=True)
class Watched:
    """An open request. If a replica says that it would refuse it, its handler is cancelled to tell so."""

    relay: Relay
    model: str
    unchecked: Start | None
    handler: "asyncio.Task[Any] | None"
    refusal: HttpAnswer | None = None
    was_seen: bool = False


class RequestWatch:
    """Keeps silent streams alive, and has a replica look over each request that stays in the queue."""

    def __init__(self, router: Router) -> None:
        self.open: set[Watched] = set()
        self._router = router
        self._checks = asyncio.Semaphore(CHECKS_AT_ONCE)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            slept_at = loop.time()
            await asyncio.sleep(TICK_S)
            self._tick(loop.time() - slept_at)

    def _tick(self, elapsed_s: float) -> None:
        routes = cache(self._router.directory.routes)
        for each in self.open:
            each.relay.tick(elapsed_s if each.was_seen else 0)
            if each.was_seen and each.unchecked:
                if each.unchecked.HasField("lease"):
                    each.unchecked = None
                elif routes(each.model):  # otherwise, once there is a replica to ask
                    each.relay.help(self._check(each, each.unchecked))
                    each.unchecked = None
            each.was_seen = True

    async def _check(self, watched: Watched, start: Start) -> None:
        async with self._checks:
            if start.HasField("lease") or not (replicas := self._router.directory.routes(watched.model)):
                return
            with suppress(MeshError):  # the request itself will meet whatever is wrong
                question = Start(request_id=start.request_id, check=start.http)
                longest = max(replicas, key=lambda each: (each.max_model_len, random.random()))
                answer = await ask(self._router, longest, question, _CHECK_LIMIT_S)
                if answer.status and watched.handler and not start.HasField("lease"):
                    watched.refusal = answer
                    watched.handler.cancel()
