"""Runs sim engines on a virtual clock."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, cast

from dpmesh._simulator.stalls import LongSteps, Stalls
from dpmesh._simulator.traffic import Arrival
from dpmesh.replica._engines.engine import NOTHING_FETCHED, Fetched
from dpmesh.replica._engines.sim.batcher import Batcher, Sequence
from dpmesh.replica._engines.sim.hardware import Hardware
from dpmesh.v1.lease_pb2 import KvFetch, Lease

NEVER = float("inf")


class Clock:
    """Virtual time, which jumps from one scheduled action to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._serial = count()

    def after(self, delay_s: float, action: Callable[..., None], *args: object) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._serial), action, args))

    def run_until(self, time_s: float) -> None:
        events = self._events
        while events and events[0][0] <= time_s:
            self.now, _, action, args = heapq.heappop(events)
            action(*args)
        self.now = time_s


@dataclass(eq=False, slots=True)
class SimRequest(Sequence):
    """One simulated request and the times in its life."""

    id: int = 0
    arrived_at: float = 0.0
    first_token_at: float = NEVER
    ended_at: float = NEVER
    refused_at: float = NEVER
    lease: Lease | None = None
    stalls: Stalls = field(default_factory=Stalls)
    moves: int = 0
    first_fetched: Fetched = NOTHING_FETCHED  # before any move

    @classmethod
    def of(cls, arrival: Arrival, request_id: int) -> "SimRequest":
        sizes = arrival.prompt_tokens, arrival.output_tokens
        return cls(*sizes, arrival.pieces, id=request_id, arrived_at=arrival.at_s)

    @property
    def lease_id(self) -> int:
        return self.lease.id if self.lease else self.id

    @property
    def refused(self) -> bool:
        return self.refused_at < NEVER

    @property
    def settled(self) -> bool:
        return self.refused or self.ended_at < NEVER


@dataclass(frozen=True)
class FrontTime:
    """Microseconds that a request spends outside the engine's steps, such as in being tokenized."""

    request_us: float = 0
    request_token_us: float = 0

    def delay_s(self, request: SimRequest) -> float:
        return (self.request_us + self.request_token_us * request.prompt_tokens) / 1e6


class ClockedEngine:
    """A batcher that steps in virtual time. If it `plans_ahead`, a request must come a step early to join."""

    def __init__(
        self, clock: Clock, hardware: Hardware, plans_ahead: bool, front: FrontTime | None = None
    ) -> None:
        self._front = front or FrontTime()
        self.batcher = Batcher(hardware)
        self.on_step: Callable[..., None] | None = None  # gets those with their first token, and their last
        self.on_resume: Callable[[SimRequest], None] = lambda request: None
        self.batcher.on_preempt, self.batcher.on_resume = self._interrupt, self._resume
        self._long_steps = LongSteps()
        self._clock = clock
        self._plans_ahead = plans_ahead
        self._stepping = False
        self._unplanned = 0

    def submit(
        self, request: SimRequest, plan: KvFetch | None = None, peer: "ClockedEngine | None" = None
    ) -> None:
        if plan and peer and not request.generated:  # a plan may be stale, unless the request has just left
            plan.peer_tokens = peer.in_host_memory(request)
        if fetch_s := self.batcher.fetch(request, plan, self._clock.now, peer.batcher if peer else None):
            self._clock.after(fetch_s, self._enter, request)
        else:
            self._enter(request)
        if not request.generated:
            request.first_fetched = request.fetched

    def in_host_memory(self, request: SimRequest) -> int:
        return self.batcher.host.lookup(request.pieces) if self.batcher.host else 0

    def _enter(self, request: SimRequest) -> None:
        self.batcher.add(request)
        if self._stepping:
            self._unplanned += self._plans_ahead
        else:
            self._stepping = True
            self._clock.after(0, self._begin_step)

    def withdraw(self, request: SimRequest) -> None:
        self._interrupt(request)
        self.batcher.remove(request)

    def _interrupt(self, request: SimRequest) -> None:
        if request in self.batcher.decoding:
            self._long_steps.end_run(request.stalls)

    def _resume(self, request: SimRequest) -> None:
        stalls, now = request.stalls, self._clock.now
        stalls.longest_s, stalls.token_at = max(stalls.longest_s, now - stalls.token_at), now
        self.on_resume(request)

    def _begin_step(self) -> None:
        batcher = self.batcher
        hidden, self._unplanned = self._unplanned, 0
        step_s = batcher.plan(hidden if hidden < len(batcher) else 0)
        self._clock.after(step_s, self._end_step, step_s)

    def _end_step(self, step_s: float) -> None:
        self._long_steps.add(step_s, self._clock.now)
        begun, ended = cast("tuple[list[SimRequest], list[SimRequest]]", self.batcher.finish())
        for request in begun:
            request.first_token_at = self._clock.now + self._front.delay_s(request)
            request.stalls.token_at = self._clock.now
        for request in ended:
            self._long_steps.end_run(request.stalls)
            request.ended_at = self._clock.now + self._front.delay_s(request)
        if self.on_step:
            self.on_step(begun, ended)
        if self.batcher.decoding or self.batcher:
            self._begin_step()
        else:
            self._stepping = False
