"""Subclasses of vLLM's scheduler that report how far prefill has got. They run in the engine's process.

vLLM's front end counts a prompt whole until its first token, however much is cached or done. The count of
those tokens travels in `step_counter`, which vLLM leaves at zero in the stats that reach the front end.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class ProgressScheduler(Scheduler):
    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            stats.step_counter = sum(
                min(request.num_computed_tokens, request.num_prompt_tokens)
                for request in self.running
                if not request.num_output_tokens
            )
        return stats


class AsyncProgressScheduler(ProgressScheduler, AsyncScheduler):
    pass
