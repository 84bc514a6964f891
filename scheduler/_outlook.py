"""What lies ahead of one replica: when its prefill ends, what room it has, and whom a stall would hurt."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import TYPE_CHECKING

from dpmesh.scheduler._target import GRACE_TOKENS

if TYPE_CHECKING:
    from dpmesh.scheduler._member import Member

_GROWTH_TOKENS = 32  # KV room kept for each sequence's next tokens
_FUTURE_LOAD = 0.6  # later steps are expected to lie this far from a decode's time towards the target
_SAMPLED_REQUESTS = 16  # of each kind, decoding and prefilling, whatever the size of the batch

# Seconds of stall that it can bear, seconds behind the pace, tokens done, its limit, like outputs, weight.
_Exposed = tuple[float, float, int, int, Sequence[int], float]


class Outlook:
    """Holds until the replica's books next change."""

    def __init__(self, member: "Member", token_s: float, heartbeat_interval_s: float) -> None:
        speed, context = member.speed, member.context_tokens
        tokens = unheld = listed = 0
        prefill_s = 0.0
        for ticket in chain(member.prefilling.values(), member.leased.values()):
            left = ticket.tokens - ticket.computed_tokens
            started = ticket.computed_tokens > ticket.cached_tokens
            if ticket.id in member.prefilling:
                listed += left if started else ticket.tokens
            tokens += left
            unheld += left if started else ticket.unheld_tokens
            prefill_s += speed.prefill_s(ticket.computed_tokens, ticket.tokens)
            context += ticket.tokens
        # Requests from before the scheduler's start or without a lease, and errors in the estimates.
        unlisted = max(0, member.reported.queued_tokens - listed)
        tokens += unlisted
        prefill_s += speed.prefill_s(0, min(unlisted, member.step_budget)) * max(
            1, unlisted / member.step_budget
        )

        self.sequences = member.sequences
        self.headroom = member.seq_headroom
        self.free_tokens = member.free_tokens - unheld - unlisted - _GROWTH_TOKENS * self.sequences
        self.step_s = speed.base_s + speed.decode_s(self.sequences, context)  # without prefill
        unplanned = tokens - min(tokens, member.step_tokens, member.step_budget)
        self.next_step_s = speed.prefill_s(0, unplanned % member.step_budget)  # prefill that more could join
        self._steps = 1 + unplanned // member.step_budget
        self.free_at = member.step_began_at + prefill_s + self._steps * self.step_s if self.sequences else 0.0
        # It has work for the whole of its next step, and until it is next heard from.
        self.fed = unplanned >= member.step_budget and (
            not speed.samples or speed.prefill_s(0, 1) * unplanned >= heartbeat_interval_s
        )
        self.open = not self.sequences or (self.headroom > 0 and not self.fed)

        self._member, self._token_s = member, token_s
        self._pace_s = min(0.95 * token_s, self.step_s + _FUTURE_LOAD * (token_s - self.step_s))
        self._exposed: list[_Exposed] | None = None
        self._lost: dict[
            int, int
        ] = {}  # by position in _exposed: outputs that are too slow with no more stall

    def harm(self, prefill_s: float, tokens: int, now: float, enough: float) -> float:
        """How many more of its requests are expected to miss the pace, if this prefill holds them up."""
        if self._exposed is None:
            self._exposed = self._expose(now)
        stall_s = prefill_s - (1 + tokens // self._member.step_budget) * (self._pace_s - self.step_s)
        harm = 0.0
        for position, (bearable_s, behind_s, done, limit, outputs, weight) in enumerate(self._exposed):
            if stall_s <= bearable_s or harm > enough:
                break
            if position not in self._lost:
                self._lost[position] = self._too_slow(behind_s, done, limit, outputs)
            harm += weight * (self._too_slow(behind_s + stall_s, done, limit, outputs) - self._lost[position])
        return max(0.0, harm)

    def _too_slow(self, behind_s: float, done: int, limit: int, outputs: Sequence[int]) -> int:
        """How many of these lengths are too long to end within the grace, and too short to catch up."""
        shortest = (GRACE_TOKENS * self._token_s - behind_s) / self._pace_s
        if shortest < done:
            shortest = done
        caught_up = behind_s / (self._token_s - self._pace_s)
        if caught_up <= shortest or 0 < limit < shortest:
            return 0
        shorter = len(outputs) if 0 < limit < caught_up else bisect_left(outputs, caught_up)
        return shorter - bisect_left(outputs, shortest)

    def _expose(self, now: float) -> list[_Exposed]:
        """Its interactive requests as they will stand after the queued prefill, the most fragile first."""
        member, gain_s = self._member, self._token_s - self._pace_s
        free_at, steps = max(now, self.free_at), member.reported.steps
        exposed: list[_Exposed] = []
        stride = 1 + len(member.decoding) // _SAMPLED_REQUESTS
        for ticket in islice(reversed(member.decoding.values()), stride // 2, None, stride):
            if not ticket.batch:
                age, outputs = steps - ticket.first_token_step, ticket.like_outputs
                done = age + self._steps
                behind_s = free_at - ticket.first_token_at - done * self._pace_s
                bearable_s = max(done, GRACE_TOKENS) * gain_s - behind_s
                weight = stride / (len(outputs) + 1 - bisect_left(outputs, age))
                exposed.append((bearable_s, behind_s, done, ticket.max_output_tokens, outputs, weight))
        stride = 1 + (len(member.prefilling) + len(member.leased)) // _SAMPLED_REQUESTS
        for ticket in islice(chain(member.prefilling.values(), member.leased.values()), 0, None, stride):
            if not ticket.batch:
                outputs = ticket.like_outputs
                exposed.append(
                    (GRACE_TOKENS * gain_s, 0, 1, ticket.max_output_tokens, outputs, stride / len(outputs))
                )
        exposed.sort(key=itemgetter(0))
        return exposed
