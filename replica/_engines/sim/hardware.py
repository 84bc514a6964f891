"""The limits and the speeds of a modelled engine."""

from dataclasses import dataclass, field

from dpmesh.replica._engines.sim.host import Sharing
from dpmesh.v1.fleet_pb2 import CONTINUATION_EXACT, Capacity

BLOCK_TOKENS = 16
NO_ADDRESS = "127.0.0.1:0"  # since nothing is pulled from it in truth


@dataclass(frozen=True)
class StepTime:
    """Microseconds for one step: a blend of published fits for an 8B model on an H100, not a measurement."""

    base_us: float = 6000
    prefill_token_us: float = 19
    prefill_attention_us: float = 0.0008  # for each pair of a new token and one before it
    decode_us: float = 30
    decode_context_us: float = 0.045  # for each token in a decoding sequence's context

    def prefill_us(self, before: int, tokens: int) -> float:
        return tokens * (self.prefill_token_us + self.prefill_attention_us * (before + tokens / 2))


@dataclass(frozen=True)
class Hardware:
    """The limits and the speed of one modelled engine."""

    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 8192
    kv_tokens: int = 467_280
    speed: float = 1.0  # divides every step's time
    step_time: StepTime = field(default_factory=StepTime)
    sharing: Sharing = field(default_factory=Sharing)

    def cold_prefill_s(self, tokens: int) -> float:
        """How long a prompt takes on an idle replica with nothing cached."""
        cost, steps = self.step_time, -(-tokens // self.max_num_batched_tokens)
        return (steps * cost.base_us + cost.prefill_us(0, tokens)) / 1e6 / self.speed

    def capacity(self, max_model_len: int) -> Capacity:
        blocks = blocks_for(self.kv_tokens)
        return Capacity(
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            total_blocks=blocks,
            kv_tokens=blocks * BLOCK_TOKENS,
            max_model_len=min(max_model_len, self.kv_tokens),
            continuation=CONTINUATION_EXACT,
            host_kv_tokens=self.sharing.tokens,
            kv_address=NO_ADDRESS if self.sharing.tokens else "",
        )


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
