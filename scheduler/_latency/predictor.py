"""Predicts when a replica's prefill ends, what room it has, and whose TPOT a new prompt would spoil."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, islice
from operator import itemgetter

from dpmesh._slo import GRACE_TOKENS
from dpmesh.scheduler._latency.load import ReplicaLoad
from dpmesh.scheduler._request import LeasedRequest

_GROWTH_TOKENS = 32  # KV room kept for each sequence's next tokens
_FUTURE_LOAD = 0.7  # later steps are expected to lie this far from a decode's time towards the TPOT objective
_HAND_OVER_STEPS = 4  # after which a request that is still there is taken to stay
_SAMPLED_REQUESTS = 16  # of each kind, decoding and prefilling, whatever the size of the batch

# Seconds of stall that it can bear, seconds behind the pace, tokens done, its limit, like outputs, weight.
_Exposed = tuple[float, float, float, int, Sequence[int], float]


class LatencyPredictor:
    """The forecast for one replica. It takes in each new lease, and is rebuilt after each heartbeat."""

    def __init__(self, load: ReplicaLoad, tpot_s: float, heartbeat_interval_s: float, *, paced: bool) -> None:
        self._load, self._tpot_s, self._heartbeat_interval_s = load, tpot_s, heartbeat_interval_s
        self._room_s = load.lag.room_s(load.reported, tpot_s * load.tokens_per_step) if paced else math.inf
        self._tokens = self._unheld_tokens = listed = 0
        self._context_tokens, self._prefill_s = load.context_tokens, 0.0
        for leased in load.prefilling.values():
            self._count(leased)
            started = leased.computed_tokens > leased.cached_tokens
            listed += leased.tokens - leased.computed_tokens if started else leased.tokens
        for leased in load.leased.values():
            self._count(leased)
        # Requests from before the scheduler's start or without a lease, and errors in the estimates.
        if (unlisted := load.reported.queued_tokens - listed) > 0:
            self._tokens += unlisted
            self._unheld_tokens += unlisted
            steps = max(1, unlisted / load.step_budget)
            self._prefill_s += steps * load.speed.prefill_s(0, unlisted / steps)
        self.sequences, self.headroom = load.sequences, load.seq_headroom
        self._free_tokens = load.free_tokens
        self._conclude()

    def add(self, leased: LeasedRequest) -> None:
        """Takes in a new lease, so that a burst does not count the earlier ones again for each."""
        self._count(leased)
        self.sequences += leased.request.sequences
        self.headroom = max(0, self.headroom - leased.request.sequences)
        self._conclude()

    def _count(self, leased: LeasedRequest) -> None:
        left = leased.tokens - leased.computed_tokens
        self._tokens += left
        self._unheld_tokens += left if leased.computed_tokens > leased.cached_tokens else leased.unheld_tokens
        self._prefill_s += self._load.speed.prefill_s(leased.computed_tokens, leased.tokens)
        self._context_tokens += leased.tokens

    def _conclude(self) -> None:
        load, sequences, tpot_s = self._load, self.sequences, self._tpot_s
        speed, budget = load.speed, load.step_budget
        self.free_tokens = self._free_tokens - self._unheld_tokens - _GROWTH_TOKENS * sequences
        step_s = self.step_s = speed.base_s + speed.decode_s(sequences, self._context_tokens)  # no prefill
        unplanned = self._tokens - min(self._tokens, load.step_tokens, budget)
        self.next_step_s = speed.prefill_s(0, unplanned % budget)  # prefill that more could join
        self._steps = 1 + unplanned // budget
        began_at = load.step_began_at + load.coasted_s
        self.free_at = began_at + self._prefill_s + self._steps * step_s if sequences else 0.0
        # It has work for the whole of its next step, and until it is next heard from.
        self.fed = unplanned >= budget and (
            not speed.samples or speed.prefill_s(0, 1) * unplanned >= self._heartbeat_interval_s
        )
        self.open = not sequences or (self.headroom > 0 and not self.fed)
        token_s = self.token_s = step_s / load.tokens_per_step
        self._pace_s = min(0.95 * tpot_s, token_s + _FUTURE_LOAD * (tpot_s - token_s))  # for each later token
        self._exposed: list[_Exposed] | None = None

    def harm(self, prefill_s: float, tokens: int, now: float, enough: float) -> float:
        """How many more of its requests are expected to violate TPOT, if this prefill holds them up."""
        decoded = (1 + tokens // self._load.step_budget) * self._load.tokens_per_step  # meanwhile, by each
        stall_s = prefill_s - decoded * (self._pace_s - self.token_s)
        out_of_reach = self._tpot_s * self._load.tokens_per_step < self._load.speed.base_s
        too_soon = self._prefill_s > self._room_s
        if out_of_reach or (stall_s <= 0 and not too_soon):
            return 0.0
        if self._exposed is None:
            self._exposed = self._expose(now)
            self._lost: dict[int, int] = {}  # by position: outputs that are too slow with no more stall
        harm = float(too_soon and bool(self._exposed))  # it would miss its own TPOT, if no other did
        if stall_s <= 0:
            return harm
        for position, (bearable_s, behind_s, done, limit, outputs, weight) in enumerate(self._exposed):
            if stall_s <= bearable_s or harm > enough:
                break
            if position not in self._lost:
                self._lost[position] = self._too_slow(behind_s, done, limit, outputs)
            harm += weight * (self._too_slow(behind_s + stall_s, done, limit, outputs) - self._lost[position])
        return max(0.0, harm)

    def _too_slow(self, behind_s: float, done: float, limit: int, outputs: Sequence[int]) -> int:
        """How many of these lengths are too long to end within the grace, and too short to catch up."""
        shortest = (GRACE_TOKENS * self._tpot_s - behind_s) / self._pace_s
        if shortest < done:
            shortest = done
        caught_up = behind_s / (self._tpot_s - self._pace_s)
        if caught_up <= shortest or 0 < limit < shortest:
            return 0
        shorter = len(outputs) if 0 < limit < caught_up else bisect_left(outputs, caught_up)
        return shorter - bisect_left(outputs, shortest)

    def _expose(self, now: float) -> list[_Exposed]:
        """Its interactive requests as they will stand after the queued prefill, the most fragile first."""
        load, gain_s = self._load, self._tpot_s - self._pace_s
        free_at, steps = max(now, self.free_at), load.reported.steps
        coming_steps = self._steps + int((load.coasted_s + free_at - self.free_at) / self.step_s)
        exposed: list[_Exposed] = []
        stride = 1 + len(load.decoding) // _SAMPLED_REQUESTS
        for leased in islice(reversed(load.decoding.values()), stride // 2, None, stride):
            is_leaving = leased.hands_over and steps - leased.first_token_step < _HAND_OVER_STEPS
            if not ((request := leased.request).batch or is_leaving):
                age, outputs = (steps - leased.first_token_step) * load.tokens_per_step, request.like_outputs
                done = age + coming_steps * load.tokens_per_step
                behind_s = free_at - leased.first_token_at - done * self._pace_s
                bearable_s = max(done, GRACE_TOKENS) * gain_s - behind_s
                weight = stride / (len(outputs) + 1 - bisect_left(outputs, age))
                exposed.append((bearable_s, behind_s, done, request.max_output_tokens, outputs, weight))
        stride = 1 + (len(load.prefilling) + len(load.leased)) // _SAMPLED_REQUESTS
        for leased in islice(chain(load.prefilling.values(), load.leased.values()), 0, None, stride):
            if not ((request := leased.request).batch or leased.hands_over):
                limit, outputs = request.max_output_tokens, request.like_outputs
                exposed.append((GRACE_TOKENS * gain_s, 0, 1, limit, outputs, stride / len(outputs)))
        exposed.sort(key=itemgetter(0))
        return exposed
