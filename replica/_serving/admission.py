"""Decides which requests a replica takes, and adds up their load for its heartbeats."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from dpmesh._errors import FullError, MeshError
from dpmesh._lifecycle import RESTARTING, UNHEALTHY
from dpmesh._requests import check_sequences
from dpmesh.replica._engines.engine import NOTHING_FETCHED, Engine, Fetched, FollowsCache
from dpmesh.replica._serving.holdings import HoldingReports
from dpmesh.replica._serving.lifecycle import Lifecycle
from dpmesh.replica._serving.pace import NextHeartbeat
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.error_pb2 import REPLICA_REFUSED
from dpmesh.v1.lease_pb2 import Demand, Lease
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest

BACKLOG_LIMIT_REQUESTS = 64  # beyond max_num_seqs; the scheduler alone never gets near it
FAILURE_LIMIT = 3  # different requests in a row, after which the replica leaves rotation
ISOLATION_STEPS = 8  # after a suspect's first token
_ABORT_STEPS = 3  # by when an engine that plans ahead has freed an aborted request's KV blocks


@dataclass(eq=False, slots=True)
class OpenRequest:
    """A request that the replica has admitted and not yet closed."""

    lease_id: int
    prompt_tokens: int
    sequences: int
    has_output: bool = False
    isolated_until_step: float = 0
    is_held: bool = False  # a suspect that the engine has not been given yet


class Admission:
    """Admits or refuses each request, whatever its lease says, and counts it until it ends."""

    def __init__(self, info: fleet.ReplicaInfo) -> None:
        self.info = info
        self.engine: Engine | None = None
        self.changed = asyncio.Event()  # a heartbeat is due
        self.lifecycle = Lifecycle(self.changed, is_rank=info.HasField("rank"))
        self.empty = asyncio.Event()
        self.empty.set()
        self.failing = asyncio.Event()
        self.suspects: int | None = None  # requests that were open when the engine died
        self.is_stopped = False  # its engine takes no steps, on purpose
        self.is_asleep = False  # and its weights are not on the GPU
        self.has_dropped_weights = False  # in a deep sleep, and nothing has replaced them
        self.is_mid_transfer = False  # a trainer has begun to overwrite them
        self.has_trainers_weights = False  # that it has yet to give a version
        self.ejections = 0  # since a request last succeeded
        self.holdings = HoldingReports()
        self.follower: FollowsCache | None = None
        self._host_tokens = self._peer_tokens = 0
        self._next = NextHeartbeat()
        self._open: set[OpenRequest] = set()
        self._unsubmitted: set[OpenRequest] = set()  # the engine's own load lacks these
        self._isolated: OpenRequest | None = None
        self._culprit: OpenRequest | None = None
        self.served = 0
        self._progress = asyncio.Event()  # a request has had its first token, or has closed
        self._failures: set[int] = set()

    def loaded(self, engine: Engine) -> None:
        self.engine = engine
        self.follower = engine if isinstance(engine, FollowsCache) and engine.follows_cache else None
        self.info.models[:] = engine.models
        self.info.adapters[:] = engine.adapters
        self.info.weights = self.info.weights or engine.weights
        self.info.capacity.CopyFrom(engine.capacity)
        self.lifecycle.hold("load", None)

    def note_order(self, path: str, *, succeeded: bool) -> None:
        """The engine has answered one of vLLM's administrative routes."""
        if path == "/finish_weight_update":
            self.is_mid_transfer, self.has_trainers_weights = False, succeeded
        elif not succeeded:
            pass
        elif path == "/start_weight_update":
            self.is_mid_transfer = True
        elif path == "/collective_rpc":  # as in vLLM, whoever wakes only the weights loads them so
            self.has_dropped_weights &= self.is_asleep
        elif path == "/reset_prefix_cache":
            self.cache_cleared()
        elif path in ("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"):
            self.info.has_trainer = path.startswith("/init")
            self.changed.set()

    def cache_cleared(self) -> None:
        self._next.draft.cache_cleared = True
        self.changed.set()

    def watch_open(self) -> Callable[[], bool]:
        """Tells whether any request that is open now still is."""
        entries = set(self._open)
        return lambda: not entries.isdisjoint(self._open)

    def died(self, *, blameless: bool = False) -> None:
        if self.suspects is None:
            self.suspects, self._culprit = (0, None) if blameless else self._blame()
            self.lifecycle.hold("death", RESTARTING)

    def _blame(self) -> tuple[int, OpenRequest | None]:
        given, isolated = [entry for entry in self._open if not entry.is_held], self._in_isolation()
        return len(given), isolated if isolated in given else None

    def suspects_with(self, entry: OpenRequest) -> int:
        """Returns the `Error.suspects` for this request. One that ran in isolation takes the whole blame."""
        if entry.is_held:
            return 0
        return int(entry is self._culprit) if self._culprit else self.suspects or 0

    async def hold(self, suspect: OpenRequest) -> None:
        """Waits until the others have had a token, since one that has not may be about to kill the engine."""
        suspect.is_held = True
        while any(each.sequences and not (each.has_output or each is suspect) for each in self._open):
            self._progress.clear()
            await self._progress.wait()
        suspect.is_held = self.suspects is not None

    def _in_isolation(self) -> OpenRequest | None:
        if self._isolated and self.engine and self.engine.load().steps >= self._isolated.isolated_until_step:
            self._isolated = None
        return self._isolated

    def failed(self, request_hash: int) -> None:
        """Counts a fault of the engine's. A bad request is never one."""
        self._failures.add(request_hash)
        if len(self._failures) >= FAILURE_LIMIT and not self.failing.is_set():
            self.ejections += 1
            self.eject()

    def eject(self) -> None:
        self.failing.set()
        self.lifecycle.hold("failures", UNHEALTHY)

    def readmit(self) -> None:
        self._failures.clear()
        self.failing.clear()
        self.lifecycle.hold("failures", None)

    def admit(
        self, lease: Lease, demand: Demand, *, isolate: bool = False, is_order: bool = False
    ) -> OpenRequest:
        """Admits the request or raises. The caller must `close` the entry. An order needs only an engine."""
        sequences = check_sequences(demand.sequences if demand.HasField("sequences") else 1)
        entry = OpenRequest(lease.id, demand.prompt_tokens, sequences)
        self._note_arrival(entry)
        if lease.id:
            self._next.draft.acknowledged.append(lease.id)
        if (why := None if is_order and self.engine else self._objection(lease)) or self._is_full(
            lease, entry
        ):
            self._end_lease(entry)
            if why:
                raise MeshError(REPLICA_REFUSED, f"replica {self.info.id} {why}")
            raise FullError(
                REPLICA_REFUSED, f"replica {self.info.id} is full, with {len(self._open)} requests"
            )
        if isolate:
            self._isolated, entry.isolated_until_step = entry, math.inf
        self._open.add(entry)
        self._unsubmitted.add(entry)
        self.empty.clear()
        return entry

    def _objection(self, lease: Lease) -> str | None:
        if lease.id and lease.incarnation != self.info.incarnation:
            return "has restarted since the lease was given"
        if (held := self.lifecycle.held) and held.keys() != {"route"}:  # this request has reached it
            return "is draining" if "drain" in held else "is not ready"
        if self._in_isolation():
            return "is trying a request that may kill it"
        return None

    def _is_full(self, lease: Lease, entry: OpenRequest) -> bool:
        """An engine has no priorities, so a batch request that no scheduler placed must not wait in it."""
        capacity = self.info.capacity
        if not entry.sequences:
            return False
        if not lease.batch:
            return len(self._open) >= capacity.max_num_seqs + BACKLOG_LIMIT_REQUESTS
        load = self._load()
        no_slot = max(len(self._open), load.running + load.waiting) >= capacity.max_num_seqs
        return no_slot or load.queued_tokens >= capacity.max_num_batched_tokens

    def submitted(self, entry: OpenRequest) -> None:
        self._unsubmitted.discard(entry)
        self._note_arrival(entry)

    def _note_arrival(self, entry: OpenRequest) -> None:
        """The scheduler already counts a leased request, so news of one can wait for the next step."""
        self._next.report_steps(1)
        if not entry.lease_id:
            self.changed.set()

    def stepped(self) -> None:
        if self._next.step_is_news(time.monotonic()):
            self.changed.set()

    def first_token(
        self, entry: OpenRequest, prompt_tokens: int, cached_tokens: int, fetched: Fetched = NOTHING_FETCHED
    ) -> None:
        self._host_tokens += fetched.host_tokens
        self._peer_tokens += fetched.peer_tokens
        if entry.lease_id and not entry.has_output:
            self._next.first_token(entry.lease_id, prompt_tokens, cached_tokens, fetched)
        if entry is self._isolated and self.engine and not entry.has_output:
            entry.isolated_until_step = self.engine.load().steps + ISOLATION_STEPS
        entry.has_output = True
        self._progress.set()
        self.changed.set()

    def close(self, entry: OpenRequest, *, served: bool, output_tokens: int = 0) -> None:
        self._unsubmitted.discard(entry)
        self._end_lease(entry, output_tokens)
        self._open.remove(entry)
        self._progress.set()
        if entry is self._isolated:
            self._isolated = None
        if served:
            self.served += 1
        else:
            self._next.report_steps(_ABORT_STEPS)
        if served and entry.sequences:
            self._failures.clear()
            self.ejections = 0
        if not self._open:
            self.empty.set()

    def _end_lease(self, entry: OpenRequest, output_tokens: int = 0) -> None:
        if entry.lease_id:
            self._next.draft.ended.append(entry.lease_id)
            self._next.draft.output_tokens.append(output_tokens)
        self.changed.set()

    def heartbeat(self) -> HeartbeatRequest:
        """The state and the load now, and the news of leases since the last call."""
        state = self.lifecycle.state(busy=bool(self._open))
        if self.follower and self.holdings.write(self.follower.take_holdings(), self._next.draft):
            self.changed.set()
        return self._next.finish(state, self._load(), self.info.capacity.max_num_seqs, time.monotonic())

    def has_sequences(self) -> bool:
        load = self._load()
        return bool(load.running or load.waiting)

    def _load(self) -> fleet.Load:
        load = fleet.Load()
        if self.engine:
            load.CopyFrom(self.engine.load())
            load.queued_tokens += sum(entry.prompt_tokens for entry in self._unsubmitted)
            load.waiting += sum(entry.sequences for entry in self._unsubmitted)
            load.served = self.served
            load.host_tokens, load.peer_tokens = self._host_tokens, self._peer_tokens
        return load
