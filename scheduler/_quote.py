"""What one request would take on one replica, and whether it fits there now."""

import math
from dataclasses import dataclass

from dpmesh.scheduler._member import Member
from dpmesh.scheduler._outlook import Outlook
from dpmesh.scheduler._pool import Pool
from dpmesh.scheduler._ticket import Ticket

_COMMON_FORKS = 5  # a prefix that so many prompts branch from is worth having on every replica


@dataclass(slots=True)
class Quote:
    member: Member
    outlook: Outlook
    tokens: int  # in the engine's count
    cached_tokens: int
    common_tokens: int  # the part of those that belongs to everyone, as a system prompt does
    unheld_tokens: int  # new KV room
    prefill_s: float
    queued_s: float  # until the prefill ahead of it ends
    full_s: float  # a guess at the wait for a sequence slot or KV room; zero if it has both
    fits: bool  # it could start in the replica's next step

    # The policy's verdict.
    cost: float = 0.0
    harm: float = 0.0
    bearable_harm: float = math.inf
    in_time: bool = True
    go: bool = False
    reserves: bool = False  # no later request may have this replica first

    def weigh_harm(self, now: float, enough: float) -> float:
        """Stops counting once it is over `enough`."""
        self.harm = self.outlook.harm(self.prefill_s, self.tokens - self.cached_tokens, now, enough)
        return self.harm


def quote(ticket: Ticket, member: Member, pool: Pool, now: float) -> Quote:
    ahead, index = pool.outlook(member), member.prefixes
    found, piece = index.match(ticket.hashes)
    rest = ticket.prompt_tokens - (ticket.ends[found - 1] if found else 0)
    # An estimate may be far too high, and must not hold the queue until a replica is empty.
    tokens = min(piece.end + round(rest * pool.history.token_scale), member.max_model_len * ticket.sequences)
    cached, unheld = 0, tokens
    if found and tokens:
        cached = min(round(piece.end * index.trust), tokens - 1, member.max_model_len)
        unheld -= min(cached, index.held_tokens(ticket.hashes, found))

    full_s, fits = 0.0, True
    if ahead.sequences and ticket.sequences:
        must_end = (min(ticket.sequences, member.max_sequences) - ahead.headroom) / ahead.sequences
        if member.kv_tokens:
            must_end = max(
                must_end, (min(unheld, member.kv_tokens // 2) - ahead.free_tokens) / member.kv_tokens
            )
        if must_end > 0:
            life_s = ticket.usual_output_tokens * max(ahead.step_s, member.pace_s)
            full_s = max(must_end, 1 / ahead.sequences) * life_s
        fits = not (full_s or ahead.fed)
    common = cached if piece.forks >= _COMMON_FORKS else 0
    queued_s = ahead.free_at - now if ahead.free_at > now else 0.0
    prefill_s = member.speed.prefill_s(cached, tokens)
    return Quote(member, ahead, tokens, cached, common, unheld, prefill_s, queued_s, full_s, fits)
