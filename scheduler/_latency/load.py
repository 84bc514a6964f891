"""Counts one replica's load: its last heartbeat, plus the leases that the heartbeat did not yet show."""

from itertools import chain, repeat
from typing import NamedTuple

from dpmesh.scheduler._latency.pacing import Lag
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.scheduler._request import LeasedRequest
from dpmesh.v1.fleet_pb2 import Capacity, Load
from dpmesh.v1.scheduler_pb2 import FirstToken, HeartbeatRequest

_PACE_STEPS = 128
_REMEMBERED_STEPS = 2000  # of ended requests, from which the tokens in a step are learned
_SPECULATES_ABOVE = 1.1  # tokens in a step; less is the error of counting steps between heartbeats
_UNREPORTED_ENDS = 64  # requests that may have left the engine while their answers are still being sent


class Heard(NamedTuple):
    """What one heartbeat changed."""

    acknowledged: list[int]
    begun: list[LeasedRequest]
    ended: list[LeasedRequest]
    gained_room: bool


class ReplicaLoad:
    """All that the latency predictor knows of a replica: its capacity, its speed and its requests."""

    def __init__(self) -> None:
        self.reported = Load()
        self.speed = Speed()
        self.lag = Lag()
        self.step_began_at = 0.0
        self.step_tokens = 0  # prompt tokens that were there when the step in progress began
        self.coasted_s = 0.0  # since then, with no prompt to compute, as far as its leases show
        self.pace_s = 0.0  # its mean step lately
        self.tokens_per_step = 1.0  # for each sequence; more under speculative decoding
        self._ended_tokens = self._ended_steps = _REMEMBERED_STEPS / 20

        # Each request is in one of these, and each is in order of arrival.
        self.leased: dict[int, LeasedRequest] = {}  # not yet in a heartbeat
        self.prefilling: dict[int, LeasedRequest] = {}
        self.decoding: dict[int, LeasedRequest] = {}
        self._leased_tokens = self._leased_sequences = 0
        self._decoding_prompt_tokens = self._decoding_sequences = self._first_token_steps = 0  # sums

    def resize(self, capacity: Capacity) -> None:
        """Copies the sizes, since a proto's fields are slow to read."""
        self.max_sequences, self.max_model_len = capacity.max_num_seqs, capacity.max_model_len
        self.kv_tokens, self.blocks = capacity.kv_tokens, capacity.total_blocks
        self.step_budget = max(1, capacity.max_num_batched_tokens)
        self.block_tokens = max(1, self.kv_tokens // max(1, self.blocks))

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
        steps = self._decoding_sequences * self.reported.steps - self._first_token_steps
        known = self._decoding_prompt_tokens + int(steps * self.tokens_per_step)
        if self.reported.running <= len(self.decoding) + len(self.prefilling):
            return known
        return max(known, self.kv_tokens - self.free_tokens)

    def generated(self, leased: LeasedRequest) -> int:
        """By each sequence of a decoding request, here."""
        return 1 + int((self.reported.steps - leased.first_token_step) * self.tokens_per_step)

    def find(self, lease_id: int) -> LeasedRequest | None:
        return self.decoding.get(lease_id) or self.prefilling.get(lease_id) or self.leased.get(lease_id)

    def shares(self) -> tuple[float, float, float]:
        """How much is in use, from 0 to 1, of its sequence slots, its KV cache and one step's prefill."""
        if not self.max_sequences:
            return 0.0, 0.0, 0.0
        kv = 1 - self.reported.free_blocks / self.blocks if self.blocks else 0.0
        return 1 - self.seq_headroom / self.max_sequences, kv, min(1.0, self.queued_tokens / self.step_budget)

    def begin_step(self, tokens: int, now: float) -> None:
        self.step_began_at, self.step_tokens, self.coasted_s = now, tokens, 0.0

    def lease(self, leased: LeasedRequest) -> None:
        self.leased[leased.request.id] = leased
        self._count_lease(leased, 1)

    def cancel(self, leased: LeasedRequest, now: float) -> None:
        """Takes back a lease that the replica has not seen."""
        self._count_lease(self.leased.pop(leased.request.id), -1)
        leased.ended_at = now

    def lose(self, now: float) -> list[LeasedRequest]:
        """Ends the requests that a lost replica had. Its unseen leases are still cancelled one by one."""
        ended = [*self.prefilling.values(), *self.decoding.values()]
        for leased in self.leased.values():
            leased.lost = True
        for leased in ended:
            leased.lost, leased.ended_at = True, now
        self.prefilling, self.decoding = {}, {}
        return ended

    def hear(self, heartbeat: HeartbeatRequest, now: float, *, learn: bool) -> Heard:
        before, load = self.reported, heartbeat.load
        gained_room = (
            load.queued_tokens < before.queued_tokens
            or load.free_blocks > before.free_blocks
            or load.seq_headroom > before.seq_headroom
        )
        acknowledged, ended = heartbeat.acknowledged[:], heartbeat.ended[:]
        heard = Heard([], [], [], gained_room or bool(acknowledged or ended))
        for key in acknowledged:
            if leased := self.leased.pop(key, None):
                self._count_lease(leased, -1)
                if key in self.prefilling or key in self.decoding:  # an id that is used again
                    self._end(key, heard, now)
                self.prefilling[key] = leased
                heard.acknowledged.append(key)
        stepped = load.steps > before.steps
        if stepped and learn:
            self._learn_speed(before, load)
        self.reported = load
        for report in heartbeat.first_tokens[:]:
            self._begin(report, heard, now)
        for key, output_tokens in zip(ended, chain(heartbeat.output_tokens, repeat(0)), strict=False):
            self._end(key, heard, now, output_tokens)
        sequences = load.running + load.waiting
        while len(self.decoding) + len(self.prefilling) > (sequences and sequences + _UNREPORTED_ENDS):
            self._end(next(iter(self.decoding or self.prefilling)), heard, now)
        if stepped or (sequences and not before.running + before.waiting):
            self.begin_step(load.queued_tokens, now)
        return heard

    def _learn_speed(self, before: Load, load: Load) -> None:
        """An engine prefills in order of arrival, which tells where in their prompts the new tokens lay."""
        left = tokens = max(0, load.prefilled_tokens - before.prefilled_tokens)
        pairs = 0.0
        for leased in self.prefilling.values():
            if not left:
                break
            chunk = min(left, leased.tokens - leased.computed_tokens)
            pairs += chunk * (leased.computed_tokens + chunk / 2) / max(1, leased.request.sequences)
            leased.computed_tokens += chunk
            left -= chunk
        steps, busy_s = load.steps - before.steps, load.busy_s - before.busy_s
        if 1e-9 < busy_s < 1e9:
            decoded = max(0, load.decoded_tokens - before.decoded_tokens) / self.tokens_per_step
            self.speed.observe(busy_s, steps, tokens, pairs, decoded, steps * self.context_tokens)
            self.pace_s += min(1, steps / _PACE_STEPS) * (busy_s / steps - self.pace_s)

    def _begin(self, report: FirstToken, heard: Heard, now: float) -> None:
        if leased := self.prefilling.pop(report.lease_id, None):
            leased.found_tokens = report.cached_tokens
            if report.fetch_s:
                leased.fetched = report.host_tokens, report.peer_tokens, report.fetch_s
            if leased.request.sequences == 1 or leased.request.prompt:
                leased.tokens = report.prompt_tokens
            leased.first_token_at, leased.first_token_step = now, self.reported.steps
            self.decoding[leased.request.id] = leased
            self._count_decode(leased, 1)
            heard.begun.append(leased)

    def _end(self, key: int, heard: Heard, now: float, output_tokens: int = 0) -> None:
        """Without the replica's count of the output, the steps that the request took tell its length."""
        if leased := self.decoding.pop(key, None):
            self._count_decode(leased, -1)
            steps = max(1, self.reported.steps - leased.first_token_step + 1)
            each_tokens = round(output_tokens / max(1, leased.request.sequences))
            leased.output_tokens = each_tokens or round(steps * self.tokens_per_step)
            if output_tokens and steps > 1 and leased.request.sequences == 1:
                self._learn_tokens_per_step(output_tokens, steps)
        if leased := leased or self.prefilling.pop(key, None):
            leased.ended_at = now
            heard.ended.append(leased)

    def _learn_tokens_per_step(self, tokens: int, steps: int) -> None:
        kept = _REMEMBERED_STEPS / (_REMEMBERED_STEPS + steps)
        self._ended_tokens = kept * (self._ended_tokens + tokens)
        self._ended_steps = kept * (self._ended_steps + steps)
        ratio = self._ended_tokens / self._ended_steps
        self.tokens_per_step = ratio if ratio > _SPECULATES_ABOVE else 1.0

    def _count_lease(self, leased: LeasedRequest, sign: int) -> None:
        self._leased_tokens += sign * (leased.tokens - leased.cached_tokens)
        self._leased_sequences += sign * leased.request.sequences

    def _count_decode(self, leased: LeasedRequest, sign: int) -> None:
        sequences = leased.request.sequences
        self._decoding_prompt_tokens += sign * leased.tokens
        self._first_token_steps += sign * sequences * leased.first_token_step
        self._decoding_sequences += sign * sequences
