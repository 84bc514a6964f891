"""A light model of vLLM's scheduler: chunked prefill, paged KV and preemption. It has no clock."""

from collections import deque
from dataclasses import dataclass, field

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class StepTime:
    """Microseconds for one step: a blend of published fits for an 8B model on an H100, not a measurement."""

    base_us: float = 6000
    prefill_token_us: float = 19
    prefill_attention_us: float = 0.0008  # for each pair of a new token and one before it
    decode_us: float = 30
    decode_context_us: float = 0.045  # for each token in a decoding sequence's context


@dataclass(eq=False, slots=True)
class Sequence:
    prompt_tokens: int
    max_tokens: int
    generated: int = 0
    computed: int = 0  # tokens whose KV exists
    blocks: int = 0

    @property
    def uncomputed(self) -> int:
        return self.prompt_tokens + self.generated - self.computed


@dataclass(slots=True)
class Step:
    duration_s: float = 0.0
    grants: dict[Sequence, int] = field(default_factory=dict)  # tokens to compute


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Batcher:
    def __init__(
        self, max_num_seqs: int, max_num_batched_tokens: int, total_blocks: int, step_time: StepTime
    ) -> None:
        self._max_num_seqs = max_num_seqs
        self._max_num_batched_tokens = max_num_batched_tokens
        self._step_time = step_time
        self.free_blocks = total_blocks
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # in order of admission

    @property
    def queued_tokens(self) -> int:
        return sum(seq.uncomputed for seq in (*self.waiting, *self.running) if not seq.generated)

    def remove(self, seq: Sequence) -> None:
        if seq in self.running:
            del self.running[seq]
            self.free_blocks += seq.blocks
            seq.blocks = 0
        elif seq in self.waiting:
            self.waiting.remove(seq)

    def plan(self) -> Step:
        step, budget, preempted = Step(), self._max_num_batched_tokens, False
        for seq in list(self.running):
            tokens = min(seq.uncomputed, budget)
            while seq in self.running and _blocks_for(seq.computed + tokens) - seq.blocks > self.free_blocks:
                self._preempt(next(reversed(self.running)))
                preempted = True
            if seq in self.running and tokens:
                budget -= self._grant(step, seq, tokens)
        while self.waiting and budget and len(self.running) < self._max_num_seqs and not preempted:
            if _blocks_for(self.waiting[0].uncomputed) > self.free_blocks:
                break
            seq = self.waiting.popleft()
            self.running[seq] = None
            budget -= self._grant(step, seq, min(seq.uncomputed, budget))
        step.duration_s += self._step_time.base_us / 1e6
        return step

    def finish(self, step: Step) -> list[Sequence]:
        """The sequences that gained a token. Those that reached max_tokens have left."""
        advanced = []
        for seq, tokens in step.grants.items():
            if seq not in self.running:
                continue  # removed during the step
            seq.computed += tokens
            if not seq.uncomputed:
                seq.generated += 1
                advanced.append(seq)
                if seq.generated == seq.max_tokens:
                    self.remove(seq)
        return advanced

    def _preempt(self, seq: Sequence) -> None:
        self.remove(seq)
        seq.computed = 0
        self.waiting.appendleft(seq)

    def _grant(self, step: Step, seq: Sequence, tokens: int) -> int:
        blocks = _blocks_for(seq.computed + tokens)
        self.free_blocks -= blocks - seq.blocks
        seq.blocks = blocks
        step.grants[seq] = tokens
        cost = self._step_time
        if seq.generated and tokens == 1:
            step.duration_s += (cost.decode_us + cost.decode_context_us * seq.computed) / 1e6
        else:
            attention_us = cost.prefill_attention_us * (seq.computed + tokens / 2)
            step.duration_s += tokens * (cost.prefill_token_us + attention_us) / 1e6
        return tokens
