"""Defines the latency objective (SLO) that the scheduler defends and the simulator grades by."""

from dataclasses import dataclass
from enum import StrEnum, auto

GRACE_TOKENS = 20  # for TPOT, a shorter output is allowed the time of one this long
# The bound on the tail: this share of requests get their first token within so many times their TTFT limit.
TAIL_SHARE, TAIL_FACTOR = 0.99, 5


class Verdict(StrEnum):
    """How an interactive request fared against the SLO. One that missed both limits counts as MISSED_TTFT."""

    MET = auto()
    MISSED_TTFT = auto()
    MISSED_TPOT = auto()
    REFUSED = auto()  # for overload or a full queue, or it timed out there, or its caller left it late


@dataclass(frozen=True)
class Slo:
    """The time to first token (TTFT) and time per output token (TPOT) that requests should stay within."""

    ttft_s: float = 1.0  # for a prompt of no length
    prefill_factor: float = 3.0  # TTFT may be longer by this many times the prompt's uncached prefill
    tpot_s: float = 0.05
    share: float = 0.9  # of the requests, which must meet both

    def ttft_limit_s(self, cold_prefill_s: float) -> float:
        return self.ttft_s + self.prefill_factor * cold_prefill_s

    def judge(self, ttft_s: float, cold_prefill_s: float, decode_s: float, output_tokens: int) -> Verdict:
        if ttft_s > self.ttft_limit_s(cold_prefill_s):
            return Verdict.MISSED_TTFT
        return Verdict.MISSED_TPOT if self.misses_tpot(decode_s, output_tokens) else Verdict.MET

    def misses_tpot(self, decode_s: float, output_tokens: int) -> bool:
        return decode_s > self.tpot_s * max(GRACE_TOKENS, output_tokens)
