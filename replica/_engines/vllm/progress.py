"""Extends vLLM's scheduler to report what its front end cannot see, and adds the reports up there.

The front end counts a prompt whole until its first token, however much is cached or done, and does not know
when steps began. The figures travel in two fields that vLLM leaves at zero in the stats that it sends there.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.metrics.loggers import StatLoggerBase

from dpmesh.replica._engines.vllm.continuing.resuming import PREFILL_END, Scheduler
from dpmesh.v1.fleet_pb2 import Load

_EMPTY_STEP_S = 0.5  # one in so long shows that the engine is alive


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


_UNKNOWN_STEP = PrefillProgress(0, 0, 0)  # under a --scheduler-cls that does not derive from vLLM's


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


class StepListener(StatLoggerBase):
    """Keeps one engine core's latest stats. An exception here would end every stream."""

    def __init__(self, on_step: Callable[[], None], has_progress: bool) -> None:
        self._on_step = on_step
        self._has_progress = has_progress
        self.running = self.done_tokens = 0
        self.counters = Load()
        self.kv_usage = 0.0
        self._was_empty, self._counted_at = False, 0.0

    def log_engine_initialized(self) -> None:
        pass

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_args: Any, **_kwargs: Any) -> None:
        counters = self.counters
        if iteration_stats is not None:
            counters.decoded_tokens += iteration_stats.num_generation_tokens
            counters.cached_tokens += iteration_stats.prompt_token_stats.cached_tokens
        if scheduler_stats is not None:
            step = PrefillProgress.taken_from(scheduler_stats) if self._has_progress else _UNKNOWN_STEP
            counters.steps += bool(step.step_us) or not self._has_progress or self._counts_empty_step()
            self._was_empty = not step.step_us
            counters.busy_s += step.step_us / 1e6
            counters.prefilled_tokens += step.prefill_tokens
            self.done_tokens = step.done_tokens
            self.running = scheduler_stats.num_running_reqs
            self.kv_usage = scheduler_stats.kv_cache_usage
            self._on_step()

    def _counts_empty_step(self) -> bool:
        """An engine that waits for KV takes one each millisecond, which would make its steps look quick."""
        if self._was_empty and time.monotonic() < self._counted_at + _EMPTY_STEP_S:
            return False
        self._counted_at = time.monotonic()
        return True
