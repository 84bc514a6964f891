"""Finds out quickly what this shim can know: the scheduler's word, and whether a replica answers."""

import asyncio
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from dpmesh._errors import MeshError
from dpmesh._lifecycle import READY
from dpmesh._net import transport
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._control import Control
from dpmesh.client._health import Sight
from dpmesh.client._shim.admission import ShimAdmission
from dpmesh.v1.monitor_pb2 import Overview

SHARED_FOR_S = 1.0  # however many are watching, the scheduler is asked no more often
PROBE_LIMIT_S = 0.5  # only replicas that are all frozen or cut off take it up
SILENCE_LIMIT_S = 3.0  # after which a scheduler is out of date, and replicas are out of reach
_HEAD_START_S = 0.05  # for the replica that answered last
_DIALS_AT_ONCE = 64


class Lookout:
    """Those who look at the same time share one question to the scheduler, and one round of the replicas."""

    def __init__(self, control: Control, admission: ShimAdmission) -> None:
        self._control, self._admission = control, admission
        self._overview: Overview | None = None
        self._asked_at = -math.inf  # for that overview
        self._asking, self._probing = asyncio.Lock(), asyncio.Lock()
        self._reaches: bool | None = None
        self._probed_at = -math.inf
        self._silent_since = math.inf
        self._favourite = ""

    async def look(self, limit_s: float, *, afresh: bool = False) -> Sight:
        """It waits `limit_s` for the scheduler. Without `afresh`, an answer of a moment ago will do."""
        directory = self._admission.router.directory
        unheard = await self._ask(limit_s, afresh or not directory.routes())
        addresses = {route.address for route in directory.routes()}
        if self._overview and not unheard:
            statuses = (activity.status for activity in self._overview.replicas)
            addresses.update(status.info.address for status in statuses if status.state == READY)
        # With no scheduler to vouch for them, replicas that are merely slow must not be taken for dead.
        reaches = await self._probe(list(addresses), PROBE_LIMIT_S * (3 if unheard else 1))
        if reaches is False and addresses and not unheard:  # they may have gone since the scheduler spoke
            unheard = await self._ask(limit_s, afresh=True)
        return Sight(self._overview, unheard, not self._admission.is_open, reaches)

    async def _ask(self, limit_s: float, afresh: bool) -> str:
        """Returns why the overview is out of date, if it is."""
        if error := self._admission.router.directory.error:
            return error.message
        oldest = time.monotonic() - (0 if afresh else SHARED_FOR_S)
        try:
            async with asyncio.timeout(limit_s), self._asking:
                if self._asked_at < oldest:
                    asked_at = time.monotonic()
                    self._overview, self._asked_at = await self._control.overview(), asked_at
        except MeshError as failure:
            return failure.message
        except TimeoutError:
            if afresh or time.monotonic() - self._asked_at > SILENCE_LIMIT_S:
                return "the scheduler does not answer"
        return ""

    async def _probe(self, addresses: list[str], limit_s: float) -> bool | None:
        called_at = time.monotonic()
        try:
            async with asyncio.timeout(limit_s), self._probing:
                if self._probed_at < called_at:
                    began_at = time.monotonic()
                    self._reaches, self._probed_at = await self._any_serves(addresses), began_at
                    self._silent_since = math.inf
        except TimeoutError:
            self._silent_since = min(self._silent_since, called_at)
            return False if time.monotonic() - self._silent_since > SILENCE_LIMIT_S else None
        return self._reaches

    async def _any_serves(self, addresses: Sequence[str]) -> bool:
        turn = asyncio.Semaphore(_DIALS_AT_ONCE)

        async def serves(address: str) -> bool:
            async with turn, transport.channel(address, self._admission.gate.credentials) as channel:
                with suppress(grpc.aio.AioRpcError):
                    answer = await HealthStub(channel).Check(HealthCheckRequest())  # type: ignore[attr-defined]
                    if answer.status == HealthCheckResponse.SERVING:
                        self._favourite = address
                        return True
            return False

        order = sorted(random.sample(addresses, len(addresses)), key=lambda each: each != self._favourite)
        tasks = [asyncio.create_task(serves(address)) for address in order[:1]]
        try:
            if tasks and any(task.result() for task in (await asyncio.wait(tasks, timeout=_HEAD_START_S))[0]):
                return True
            tasks += [asyncio.create_task(serves(address)) for address in order[1:]]
            pending = set(tasks)
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                if any(task.result() for task in done):
                    return True
            return False
        finally:
            await cancel_and_wait(*tasks)
