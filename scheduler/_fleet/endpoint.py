"""One replica in the scheduler's books: its last heartbeat, and the requests that it has been given."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dpmesh._lifecycle import LOADING, READY
from dpmesh.scheduler._fleet.slots import AdapterSlots
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._prefix.cache import Cache
from dpmesh.scheduler._request import Ticket
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.lease_pb2 import Lease
from dpmesh.v1.scheduler_pb2 import Assignment, FirstToken, HeartbeatRequest

RESOURCES = (fleet.RESOURCE_SEQUENCES, fleet.RESOURCE_KV_CACHE, fleet.RESOURCE_PREFILL)
_PACE_STEPS = 128
_UNREPORTED_ENDS = 64  # requests that may have left the engine while their answers are still being sent


class Heard(NamedTuple):
    """What a heartbeat changed."""

    acknowledged: list[int]
    begun: list[Ticket]
    finished: list[Ticket]  # without those that never began
    gained_room: bool


class Endpoint:
    def __init__(self, info: fleet.ReplicaInfo) -> None:
        self.adapters: AdapterSlots | None = None
        self.describe(info)
        self.other_ranks: Sequence[Endpoint] = ()  # of its expert-parallel group
        self.state = LOADING
        self.sequence = 0
        self.heard_at = 0.0
        self.last_turn = 0  # which assignment it got last; the oldest wins a tie
        self.reported = fleet.Load()
        self.speed = Speed()
        self.cache = Cache(info.id)
        self.outlook: LatencyPredictor | None = None  # worked out when needed, and dropped at each heartbeat
        self.step_began_at = 0.0
        self.step_tokens = 0  # prompt tokens that were there when the step in progress began
        self.coasted_s = 0.0  # since then, with no prompt to compute, as far as its leases show
        self.pace_s = 0.0  # its mean step lately

        # Each ticket is in one of these, and each is in order of arrival.
        self.leased: dict[int, Ticket] = {}  # not yet in a heartbeat
        self.prefilling: dict[int, Ticket] = {}
        self.decoding: dict[int, Ticket] = {}
        self._leased_tokens = self._leased_sequences = 0
        self._context_at_step_zero = self._decoding_sequences = 0

    def describe(self, info: fleet.ReplicaInfo) -> None:
        self.info, self.id, self.models = info, info.id, tuple(dict.fromkeys(info.models))
        capacity = info.capacity
        self.max_sequences = capacity.max_num_seqs
        self.step_budget = max(1, capacity.max_num_batched_tokens)
        self.max_model_len = capacity.max_model_len
        self.kv_tokens = capacity.kv_tokens
        self.block_tokens = max(1, capacity.kv_tokens // max(1, capacity.total_blocks))
        if info.adapters or self.adapters:
            self.adapters = AdapterSlots(info.adapters, capacity.max_loras, self.adapters)
        self.blank_assignment = Assignment(
            lease=Lease(replica_id=info.id, incarnation=info.incarnation, address=info.address)
        )

    @property
    def ready(self) -> bool:
        return self.state == READY

    @property
    def sequences(self) -> int:
        return self.reported.running + self.reported.waiting + self._leased_sequences

    @property
    def queued_tokens(self) -> int:
        return self.reported.queued_tokens + self._leased_tokens

    @property
    def seq_headroom(self) -> int:
        return max(0, self.reported.seq_headroom - self._leased_sequences)

    @property
    def free_tokens(self) -> int:
        return self.reported.free_blocks * self.block_tokens

    @property
    def context_tokens(self) -> int:
        """What a decoding step reads. A shared prefix counts for each request, but takes room only once."""
        known = self._context_at_step_zero + self._decoding_sequences * self.reported.steps
        if self.reported.running <= len(self.decoding) + len(self.prefilling):
            return known
        return max(known, self.kv_tokens - self.free_tokens)

    def lease(self, ticket: Ticket, now: float) -> None:
        if self.outlook is None or not self.outlook.sequences:
            self.outlook = None
            if not self.sequences:
                self.step_began_at, self.step_tokens, self.coasted_s = now, ticket.tokens, 0.0
        elif now > self.outlook.free_at:
            self.coasted_s += now - self.outlook.free_at
        self.leased[ticket.id] = ticket
        self._count_lease(ticket, 1)
        if self.outlook:
            self.outlook.add(ticket)
        if ticket.leaf:
            self.cache.use(ticket, ticket.leaf)
        if self.adapters:
            self.adapters.take(ticket.model)

    def cancel(self, ticket: Ticket, now: float) -> None:
        """For a lease that the replica has not seen."""
        self._count_lease(self.leased.pop(ticket.id), -1)
        self.outlook = None
        self._close(ticket, now, computed=False)

    def forget(self, now: float) -> None:
        """The replica has gone. Its leases are still cancelled one by one."""
        for ticket in self.leased.values():
            ticket.lost = True
        for ticket in (*self.prefilling.values(), *self.decoding.values()):
            ticket.lost = True
            self._close(ticket, now, computed=False)
        self.prefilling.clear()
        self.decoding.clear()
        self.outlook = None
        self.cache.shrink(-math.inf)

    def hear(self, heartbeat: HeartbeatRequest, now: float) -> Heard:
        self.sequence, self.heard_at, self.outlook = heartbeat.sequence, now, None
        before, load = self.reported, heartbeat.load
        gained_room = (
            load.queued_tokens < before.queued_tokens
            or load.free_blocks > before.free_blocks
            or load.seq_headroom > before.seq_headroom
        )
        acknowledged, ended = heartbeat.acknowledged[:], heartbeat.ended[:]
        heard = Heard([], [], [], gained_room or bool(acknowledged or ended))
        for key in acknowledged:
            if ticket := self.leased.pop(key, None):
                self._count_lease(ticket, -1)
                if key in self.prefilling or key in self.decoding:  # an id that is used again
                    self._end(key, heard)
                self.prefilling[key] = ticket
                heard.acknowledged.append(key)
        stepped = load.steps > before.steps
        if stepped and self.ready:
            self._learn_speed(before, load)
        self.state, self.reported = heartbeat.state, load
        for report in heartbeat.first_tokens[:]:
            self._begin(report, heard)
        for key in ended:
            self._end(key, heard)
        sequences = load.running + load.waiting
        while len(self.decoding) + len(self.prefilling) > (sequences and sequences + _UNREPORTED_ENDS):
            self._end(next(iter(self.decoding or self.prefilling)), heard)
        if stepped or (sequences and not before.running + before.waiting):
            self.step_began_at, self.step_tokens, self.coasted_s = now, load.queued_tokens, 0.0
        self.cache.shrink(self.free_tokens)
        return heard

    def _count_lease(self, ticket: Ticket, sign: int) -> None:
        self._leased_tokens += sign * (ticket.tokens - ticket.cached_tokens)
        self._leased_sequences += sign * ticket.sequences

    def _learn_speed(self, before: fleet.Load, load: fleet.Load) -> None:
        """An engine prefills in order of arrival, which tells where in their prompts the new tokens lay."""
        left = tokens = max(0, load.prefilled_tokens - before.prefilled_tokens)
        pairs = 0.0
        for ticket in self.prefilling.values():
            if not left:
                break
            chunk = min(left, ticket.tokens - ticket.computed_tokens)
            pairs += chunk * (ticket.computed_tokens + chunk / 2) / max(1, ticket.sequences)
            ticket.computed_tokens += chunk
            left -= chunk
        steps, busy_s = load.steps - before.steps, load.busy_s - before.busy_s
        if 1e-9 < busy_s < 1e9:
            decoded = max(0, load.decoded_tokens - before.decoded_tokens)
            self.speed.observe(busy_s, steps, tokens, pairs, decoded, steps * self.context_tokens)
            self.pace_s += min(1, steps / _PACE_STEPS) * (busy_s / steps - self.pace_s)

    def _begin(self, report: FirstToken, heard: Heard) -> None:
        ticket = self.prefilling.pop(report.lease_id, None)
        if ticket is None:
            return
        ticket.found_tokens = report.cached_tokens
        if ticket.sequences == 1 or ticket.leaf:
            ticket.tokens = report.prompt_tokens
        if ticket.leaf:
            ticket.leaf.spread(ticket.tokens, ticket.prompt_tokens, measured=True)
            self.cache.check(ticket, ticket.found_tokens, self.block_tokens)
        ticket.first_token_at, ticket.first_token_step = self.heard_at, self.reported.steps
        self.decoding[ticket.id] = ticket
        self._count_decode(ticket, 1)
        heard.begun.append(ticket)

    def _end(self, key: int, heard: Heard) -> None:
        if ticket := self.decoding.pop(key, None):
            self._count_decode(ticket, -1)
            ticket.output_tokens = max(1, self.reported.steps - ticket.first_token_step + 1)
            heard.finished.append(ticket)
            self._close(ticket, self.heard_at, computed=True)
        elif ticket := self.prefilling.pop(key, None):
            self._close(ticket, self.heard_at, computed=False)

    def _close(self, ticket: Ticket, now: float, *, computed: bool) -> None:
        if ticket.leaf:
            self.cache.release(ticket, ticket.leaf, computed=computed)
        if self.adapters:
            self.adapters.give_back(ticket.model)
        ticket.close(now)

    def _count_decode(self, ticket: Ticket, sign: int) -> None:
        self._context_at_step_zero += sign * (ticket.tokens - ticket.sequences * ticket.first_token_step)
        self._decoding_sequences += sign * ticket.sequences

    def shares(self) -> tuple[float, float, float]:
        """How much of each of RESOURCES is in use, from 0 to 1."""
        if not self.max_sequences:
            return 0.0, 0.0, 0.0
        blocks = self.info.capacity.total_blocks
        return (
            1 - self.seq_headroom / self.max_sequences,
            1 - self.reported.free_blocks / blocks if blocks else 0.0,
            min(1.0, self.queued_tokens / self.step_budget),
        )

    def status(self) -> fleet.ReplicaStatus:
        status = fleet.ReplicaStatus(
            info=self.info,
            state=self.state,
            load=self.reported,
            utilization=round(100 * max(self.shares()), 1),
        )
        status.load.queued_tokens = self.queued_tokens
        status.load.seq_headroom = self.seq_headroom
        status.load.waiting += self._leased_sequences
        return status
