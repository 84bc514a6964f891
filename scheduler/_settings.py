"""What an operator can set on the scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerSettings:
    policy: str = "least-loaded"
    max_queue: int = 10_000  # requests waiting for each model name
    max_queue_tokens: int = 100_000_000  # prompt tokens in those requests
