"""Which engine a replica runs, on which model and with which flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dpmesh._config.flags import last_flag
from dpmesh._config.setting import number, setting
from dpmesh._errors import UsageError

ENGINES = ("vllm", "sim")
T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class EngineSpec:
    """Everything that an engine is started with."""

    engine: str  # one of ENGINES, or "attached"
    model: str
    name: str | None = None  # serve the model under this name instead
    flags: Sequence[str] = ()
    kv_share_gib: float = 0  # host memory for KV, which other replicas may pull
    kv_host: str = "127.0.0.1"  # the one IP address on which they can

    @property
    def allocated_gib(self) -> float:
        """The host memory that its share of KV takes. The sim engine only counts."""
        return self.kv_share_gib if self.engine == "vllm" else 0


@dataclass(frozen=True)
class ServerLimits:
    """The flags that an attached server was started with, which it does not tell."""

    max_num_seqs: int = setting(256, "what the servers were started with", number(int, 1, 1 << 20))
    max_num_batched_tokens: int = setting(8192, "the same for this flag of theirs", number(int, 1, 1 << 24))


def flag_value(words: Sequence[str], name: str, kind: Callable[[str], T], default: D) -> T | D:
    """The value of a flag that takes one. Its errors read like those of vLLM's parser."""
    if not (flag := last_flag(words, name)):
        return default
    if len(flag.values) != 1:
        raise UsageError(f"argument --{name}: expected one argument")
    try:
        return kind(flag.values[0])
    except ValueError:
        raise UsageError(f"argument --{name}: invalid {kind.__name__} value: {flag.values[0]!r}") from None
