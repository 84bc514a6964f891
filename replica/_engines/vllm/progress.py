"""Extends vLLM's scheduler to report what its front end cannot see. This runs in the engine's process.

The front end counts a prompt whole until its first token, however much is cached or done, and does not know
when steps began. The figures travel in two fields that vLLM leaves at zero in the stats that it sends there.
"""

import time
from typing import Any, NamedTuple

from dpmesh.replica._engines.vllm.continuing.resuming import PREFILL_END, Scheduler


class PrefillProgress(NamedTuple):
    """How far prefill has got after one step, and how long the step took."""

    done_tokens: int  # of the prompts that have no output yet, cached or computed
    prefill_tokens: int  # computed in this step
    step_us: int  # zero for a step with nothing to compute

    def put_in(self, stats: Any) -> None:
        stats.step_counter, stats.current_wave = self.done_tokens << 24 | self.prefill_tokens, self.step_us

    @classmethod
    def taken_from(cls, stats: Any) -> "PrefillProgress":
        done_tokens, prefill_tokens = divmod(stats.step_counter, 1 << 24)
        return cls(done_tokens, prefill_tokens, stats.current_wave)


def _prefill_end(request: Any) -> int:
    return int(getattr(request, PREFILL_END, 0) or request.num_prompt_tokens)


class ReportsProgress(Scheduler):
    """An addition to vLLM's scheduler, which puts a `PrefillProgress` in each step's stats."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._planned: dict[int, tuple[float, int]] = {}  # by plan: when it was made, and its prefill
        self._last_step_ended_at = 0.0
        self._last_step = (0, 0)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        began, plan = time.monotonic(), super().schedule(*args, **kwargs)
        if plan.total_num_scheduled_tokens:
            prefill_tokens = 0
            for request_id, tokens in plan.num_scheduled_tokens.items():
                request = self.requests[request_id]
                before = request.num_computed_tokens - tokens
                if before < request.num_prompt_tokens or (tokens > 1 and before < _prefill_end(request)):
                    prefill_tokens += tokens
            self._planned[id(plan)] = began, prefill_tokens
        return plan

    def update_from_output(self, plan: Any, *args: Any, **kwargs: Any) -> Any:
        if planned := self._planned.pop(id(plan), None):
            began, now = max(planned[0], self._last_step_ended_at), time.monotonic()  # plans can overlap
            self._last_step, self._last_step_ended_at = (planned[1], 1 + round((now - began) * 1e6)), now
        return super().update_from_output(plan, *args, **kwargs)

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            done_tokens = sum(
                min(request.num_computed_tokens, request.num_tokens)
                for request in self.running
                if not request.num_output_tokens or request.prefill_stats
            )
            in_flight = sum(prefill_tokens for _, prefill_tokens in self._planned.values())
            PrefillProgress(max(0, done_tokens - in_flight), *self._last_step).put_in(stats)
            self._last_step = (0, 0)
        return stats
