"""Models vLLM's scheduler lightly: chunked prefill, prefix caching and preemption. It has no clock.

A step costs the same however many sequences decode in it, since they all advance with the step counter.
"""

import collections.abc
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from dpmesh.replica._engines.engine import NOTHING_FETCHED, Fetched
from dpmesh.replica._engines.holdings import Holdings, Tier
from dpmesh.replica._engines.sim.hardware import Hardware, blocks_for
from dpmesh.replica._engines.sim.host import HostMemory
from dpmesh.replica._engines.sim.kv import KvCache, Piece
from dpmesh.v1.fleet_pb2 import Load
from dpmesh.v1.lease_pb2 import KvFetch


@dataclass(eq=False, slots=True)
class Sequence:
    """One prompt and its output in the batcher. Together they must fit in the KV cache."""

    prompt_tokens: int
    max_tokens: int
    pieces: collections.abc.Sequence[Piece] = ()
    cached_tokens: int | None = None  # known once it is admitted
    found_tokens: int = 0  # the same, for its latest admission
    generated: int = 0  # not kept up while it decodes
    uncomputed: int = 0  # of its prefill
    last_step: int = 0  # in which it will get its last token
    holding_id: int = 0
    fetched: Fetched = NOTHING_FETCHED
    fetched_end: int = 0  # the leading tokens that need no computing when it is next admitted


class Batcher:
    """Runs sequences in steps. Call `plan`, let the time that it returns pass, and then call `finish`."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.holdings = Holdings()
        self.kv = KvCache(hardware.kv_tokens, self.holdings)
        self.host = HostMemory(hardware.sharing, self.holdings) if hardware.sharing.tokens else None
        self.fetching: set[Sequence] = set()  # these take no part in steps
        self.waiting: deque[Sequence] = deque()
        self.prefilling: dict[Sequence, int] = {}  # with the tokens granted in this step
        self.decoding: dict[Sequence, None] = {}  # in order of admission
        self.steps = 0
        self.on_preempt: Callable[[Any], None] = lambda seq: None
        self.on_resume: Callable[[Any], None] = lambda seq: None  # one that had output has a new token
        self._ending: dict[int, list[Sequence]] = {}  # by step
        self._context = 0  # tokens in the decoding sequences
        self._waiting_tokens = 0
        self._step_s = self._busy_s = 0.0
        self._prefilled = self._decoded = self._cached = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.prefilling) + len(self.decoding)

    def fetch(self, seq: Sequence, plan: KvFetch | None, now: float, peer: "Batcher | None" = None) -> float:
        """Begins to bring the KV that the GPU lacks. `add` the sequence after the time that this returns."""
        seq.fetched, seq.fetched_end = NOTHING_FETCHED, 0
        if not self.host or (plan and plan.skip_host):
            return 0.0
        gpu = self.kv.lookup(seq.pieces)[0]
        most = seq.prompt_tokens + seq.generated - 1  # the last token is always computed
        own = max(gpu, min(most, self.host.lookup(seq.pieces)))
        pulled = min(plan.peer_tokens, most) if plan and plan.peer_address else 0
        seq.fetched = self.host.transfer(own - gpu, max(0, pulled - own), now, peer.host if peer else None)
        if seq.fetched.fetch_s:
            seq.fetched_end = own + seq.fetched.peer_tokens
            self.fetching.add(seq)
            self._waiting_tokens += seq.prompt_tokens + seq.generated
        return seq.fetched.fetch_s

    def add(self, seq: Sequence) -> None:
        self.waiting.append(seq)
        if seq in self.fetching:
            self.fetching.remove(seq)
        else:
            self._waiting_tokens += seq.prompt_tokens + seq.generated

    def load(self) -> Load:
        started = sum([seq.uncomputed for seq in self.prefilling]) if self.prefilling else 0
        kv_tokens = self.hardware.kv_tokens
        return Load(
            queued_tokens=self._waiting_tokens + started,
            free_blocks=blocks_for(kv_tokens) - blocks_for(max(0, kv_tokens - self.kv.free_tokens - started)),
            running=len(self.prefilling) + len(self.decoding),
            waiting=len(self.waiting) + len(self.fetching),
            steps=self.steps,
            busy_s=self._busy_s,
            prefilled_tokens=self._prefilled,
            decoded_tokens=self._decoded,
            cached_tokens=self._cached,
        )

    def generated(self, seq: Sequence) -> int:
        return seq.max_tokens - (seq.last_step - self.steps) if seq in self.decoding else seq.generated

    def remove(self, seq: Sequence) -> None:
        if seq in self.decoding or seq in self.prefilling:
            self._evict(seq)
        elif seq in self.fetching or seq in self.waiting:
            (self.fetching if seq in self.fetching else self.waiting).remove(seq)
            self._waiting_tokens -= seq.prompt_tokens + seq.generated

    def plan(self, hidden: int = 0) -> float:
        """`hidden` is how many of the newest waiting sequences came too late for this step."""
        preempted = False
        while len(self.decoding) > self.kv.free_tokens:
            self._preempt_newest()
            preempted = True
        cost, decodes = self.hardware.step_time, len(self.decoding)
        self.kv.grow(decodes)
        step_us = cost.base_us + cost.decode_us * decodes + cost.decode_context_us * self._context
        if self.prefilling or self.waiting:
            budget = self.hardware.max_num_batched_tokens - decodes
            unfinished = list(self.prefilling)
            while budget > 0:
                if unfinished:
                    seq = unfinished.pop()
                elif preempted or len(self.waiting) <= hidden or not self._admit(seq := self.waiting[0]):
                    break
                tokens = self.prefilling[seq] = min(seq.uncomputed, budget)
                before = seq.prompt_tokens + seq.generated - seq.uncomputed
                step_us += cost.prefill_us(before, tokens)
                budget -= tokens
        self._step_s = step_us / 1e6 / self.hardware.speed
        return self._step_s

    def finish(self) -> tuple[list[Sequence], list[Sequence]]:
        """The sequences that got their first token, and those that got their last and have left."""
        self.steps += 1
        self._busy_s += self._step_s
        self._step_s = 0.0
        self._context += len(self.decoding)
        self._decoded += len(self.decoding)
        begun = []
        for seq, tokens in list(self.prefilling.items()) if self.prefilling else ():
            self._prefilled += tokens
            seq.uncomputed -= tokens
            self.prefilling[seq] = 0
            if not seq.uncomputed:
                if seq.generated:
                    self.on_resume(seq)
                else:
                    begun.append(seq)
                    self._cached += seq.cached_tokens or 0
                self._note_computed(seq)
                del self.prefilling[seq]
                self.decoding[seq] = None
                self._decoded += 1
                self._context += seq.prompt_tokens + seq.generated
                seq.last_step = self.steps + seq.max_tokens - seq.generated - 1
                self._ending.setdefault(seq.last_step, []).append(seq)
        ended = self._ending.pop(self.steps, [])
        for seq in ended:
            self._evict(seq)
        return begun, ended

    def clear_cache(self) -> None:
        """Running sequences will be computed again. Call it between steps."""
        while self.prefilling or self.decoding:
            self._preempt_newest()
        for seq in (*self.waiting, *self.fetching):
            seq.fetched, seq.fetched_end = NOTHING_FETCHED, 0
        self.kv = KvCache(self.hardware.kv_tokens, self.holdings)
        if self.host:
            self.host.clear()
        self.holdings.cleared()

    def _note_computed(self, seq: Sequence) -> None:
        if self.host:
            self.host.store(seq.pieces)
        if seq.holding_id and seq.pieces:
            keys, lengths = zip(*seq.pieces, strict=True)
            self.holdings.follow(seq.holding_id, keys, tuple(accumulate(lengths)))
            self.holdings.stored(Tier.GPU, keys)

    def _preempt_newest(self) -> None:
        seq = next(reversed(self.prefilling or self.decoding))
        self.on_preempt(seq)
        self._evict(seq)
        if self.host:  # from which it is loaded again while it waits
            seq.fetched_end = seq.prompt_tokens + seq.generated - seq.uncomputed
        self.waiting.appendleft(seq)
        self._waiting_tokens += seq.prompt_tokens + seq.generated

    def _admit(self, seq: Sequence) -> bool:
        """Room for the whole prompt is set aside at once."""
        tokens = seq.prompt_tokens + seq.generated
        if len(self.prefilling) + len(self.decoding) >= self.hardware.max_num_seqs:
            return False
        found, held = self.kv.lookup(seq.pieces)
        if tokens - held > self.kv.free_tokens:
            return False
        self.waiting.popleft()
        self._waiting_tokens -= tokens
        self.kv.hold(seq.pieces, tokens - _length(seq.pieces))
        seq.uncomputed = max(1, tokens - max(found, seq.fetched_end))
        seq.found_tokens = tokens - seq.uncomputed
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.found_tokens
        return True

    def _evict(self, seq: Sequence) -> None:
        if seq in self.prefilling:
            del self.prefilling[seq]
            held = seq.prompt_tokens + seq.generated
        else:
            seq.generated = self.generated(seq)
            del self.decoding[seq]
            if peers := self._ending.get(seq.last_step):
                peers.remove(seq)
                if not peers:
                    del self._ending[seq.last_step]
            held = seq.prompt_tokens + seq.generated - 1
            self._context -= held
            held += self._step_s > 0  # a step in progress has taken room for one more token
        unnamed = held - _length(seq.pieces)
        self.kv.release(seq.pieces, unnamed, held - seq.uncomputed)
        if self.host and not seq.uncomputed:
            self.host.store([*seq.pieces, (object(), unnamed)])


def _length(pieces: collections.abc.Sequence[Piece]) -> int:
    return sum([tokens for _, tokens in pieces])
