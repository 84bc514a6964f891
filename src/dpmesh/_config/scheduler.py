"""What an operator can set on the scheduler."""

from dataclasses import dataclass, field

from dpmesh._config.setting import number, setting, text
from dpmesh._config.slo import SloSettings


@dataclass(frozen=True)
class SchedulerSettings:
    """The scheduler's settings. Each is a mesh-file key, and a flag of `up`, `ray up` and `scheduler`."""

    policy: str = setting("least-loaded", "how to choose a replica", choices=("least-loaded", "round-robin"))
    max_queue: int = setting(
        10_000, "requests that may wait for each name and priority", number(int, 0, 1_000_000)
    )
    max_queue_tokens: int = setting(
        100_000_000, "prompt tokens that may wait for each name and priority", number(int, 0, 10**12)
    )
    no_rebalance: bool = setting(
        False, "never move a running request to relieve its replica", action="store_true"
    )
    record_trace: str | None = setting(
        None, "add each request's time and sizes to this file, for `dpctl simulate`", text, metavar="FILE"
    )
    slo: SloSettings = field(default_factory=SloSettings)  # of `dpctl scheduler`, for every model
