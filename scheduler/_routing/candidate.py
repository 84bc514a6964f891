"""What one request would take on one replica, and whether it fits there now."""

import math
from dataclasses import dataclass

from dpmesh.scheduler._fleet.endpoint import Endpoint
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.predictor import LatencyPredictor
from dpmesh.scheduler._prefix.cache import IN_USE
from dpmesh.scheduler._request import Choice, Ticket

_SAMPLED_RANKS = 4


@dataclass(slots=True, eq=False)
class Candidate:
    endpoint: Endpoint
    outlook: LatencyPredictor
    tokens: int  # in the engine's count
    cached_tokens: int
    unheld_tokens: int  # new KV room
    prefill_s: float
    queued_s: float  # until the prefill ahead of it ends
    full_s: float  # a guess at the wait for a sequence slot, an adapter's slot or KV room; zero without one
    fits: bool  # it could start in the replica's next step

    # The policy's verdict.
    cost: float = 0.0
    harm: float | None = None  # until it is weighed
    bearable_harm: float = math.inf
    in_time: bool = True
    go: bool = False
    waits_by_choice: bool = False  # for the replica that has its prefix, though another has room
    reserves: bool = False  # no later request may have this replica first

    @property
    def idle(self) -> bool:
        """No request there, or on the ranks that step with it, would notice this one."""
        return not self.outlook.sequences and not any(rank.sequences for rank in self.endpoint.other_ranks)

    def as_choice(self) -> Choice:
        endpoint, sequences = self.endpoint, self.outlook.sequences
        return endpoint.id, self.cost, self.harm, self.cached_tokens, self.queued_s, self.prefill_s, sequences

    def weigh_harm(self, pool: Pool, now: float, enough: float) -> float:
        """Stops counting once it is over `enough`."""
        tokens, ranks = self.tokens - self.cached_tokens, self.endpoint.other_ranks
        if not ranks:
            self.harm = self.outlook.harm(self.prefill_s, tokens, now, enough)
            return self.harm
        # A group's step lasts as long as its slowest rank's. So a prefill stalls every rank, but for the
        # part that runs beside a longer one.
        outlooks = [pool.outlook(rank) for rank in ranks]
        beside_s = max(0.0, max(each.free_at for each in outlooks) - now - self.queued_s)
        stall_s, sample = max(0.0, self.prefill_s - beside_s), outlooks[:_SAMPLED_RANKS]
        others = sum(each.harm(stall_s, tokens, now, enough) for each in sample) * len(ranks) / len(sample)
        self.harm = self.outlook.harm(stall_s, tokens, now, enough) + others
        return self.harm


def quote(ticket: Ticket, endpoint: Endpoint, pool: Pool, now: float) -> Candidate:
    """The ticket must have been surveyed since the tree last changed."""
    ahead, cache = endpoint.outlook or pool.outlook(endpoint), endpoint.cache
    # An estimate may be far too high, and must not hold the queue until a replica is empty.
    unheld = tokens = min(ticket.tokens, endpoint.max_model_len * ticket.sequences)
    cached, node = 0, ticket.home
    while node and cache not in node.holders:
        node = node.parent
    if node and tokens:
        cached = min(round(node.end * cache.trust), tokens - 1, endpoint.max_model_len)
        while node and node.holders.get(cache, 0) < IN_USE:
            node = node.parent
        if node:  # other requests are using this much, so it takes no more room
            unheld -= min(cached, node.end)

    full_s, fits = 0.0, True
    if ahead.sequences and ticket.sequences:
        if ticket.sequences > ahead.headroom or unheld > ahead.free_tokens or endpoint.adapters:
            full_s = _wait_for_room_s(ticket, endpoint, ahead, unheld)
        fits = not (full_s or ahead.fed)
    queued_s = ahead.free_at - now if ahead.free_at > now else 0.0
    prefill_s = endpoint.speed.prefill_s(cached, tokens)
    return Candidate(endpoint, ahead, tokens, cached, unheld, prefill_s, queued_s, full_s, fits)


def _wait_for_room_s(
    ticket: Ticket, endpoint: Endpoint, ahead: LatencyPredictor, unheld_tokens: int
) -> float:
    must_end = (min(ticket.sequences, endpoint.max_sequences) - ahead.headroom) / ahead.sequences
    if kv_tokens := endpoint.kv_tokens:
        must_end = max(must_end, (min(unheld_tokens, kv_tokens // 2) - ahead.free_tokens) / kv_tokens)
    if endpoint.adapters and not endpoint.adapters.has_slot_for(ticket.model):
        must_end = 1
    if must_end <= 0:
        return 0.0
    life_s = ticket.usual_output_tokens * max(ahead.step_s, endpoint.pace_s)
    return max(must_end, 1 / ahead.sequences) * life_s
