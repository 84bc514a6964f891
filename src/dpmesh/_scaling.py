"""The limits of scaling, and how a rollout's flags combine with earlier ones."""

import re
from collections.abc import Iterable, Sequence

MAX_REPLICAS = 1024  # of one model
MAX_REPLICAS_PER_HOST = 256
SCALE_DOWN_AFTER_S = 300.0
READY_TIMEOUT_S = 1800.0
MAX_WAIT_S = 86_400  # for either of those two

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|$)")
_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
}


def flag_key(word: str) -> str | None:
    """The same for each spelling of a flag and for its negation. None for a value."""
    if not (match := _FLAG.match(word)):
        return None
    name = match[0].lstrip("-").replace("_", "-").removeprefix("no-")
    return _SHORT.get(name, name)


def merge_flags(old: Sequence[str], new: Sequence[str], without: Iterable[str]) -> list[str]:
    """`new` after what is left of `old`, which loses the flags that are named again or in `without`."""
    dropped = {flag_key(word) for word in (*new, *without)} - {None}
    kept, key = [], None
    for word in old:
        key = flag_key(word) or key
        if key not in dropped:
            kept.append(word)
    return [*kept, *new]
