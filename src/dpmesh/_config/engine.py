"""Which engine a replica runs, on which model and with which flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dpmesh._config.flags import last_flag
from dpmesh._errors import UsageError

ENGINES = ("vllm", "sim")
T = TypeVar("T")
D = TypeVar("D")


@dataclass(frozen=True)
class EngineSpec:
    """Everything that an engine is started with."""

    engine: str  # one of ENGINES
    model: str
    name: str | None = None  # serve the model under this name instead
    flags: Sequence[str] = ()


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
