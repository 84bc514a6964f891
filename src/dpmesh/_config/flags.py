"""The one reader of vLLM's flags, for the processes that cannot import vLLM's own parser.

A flag is known by its long name without dashes, such as "tensor-parallel-size", however it was spelt.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SHORT_FORMS = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "asc": "api-server-count",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "q": "quantization",
}
# The flags of `vllm serve` that are about its port, and so are the shim's.
SHIM_FLAGS = (
    *("host", "port", "grpc-port", "uds", "root-path", "api-key", "allow-credentials"),
    *("allowed-origins", "allowed-methods", "allowed-headers", "enable-ssl-refresh"),
    *("ssl-certfile", "ssl-keyfile", "ssl-ca-certs", "ssl-cert-reqs", "ssl-ciphers"),
    *("h11-max-header-count", "h11-max-incomplete-event-size"),
    *("uvicorn-log-level", "disable-uvicorn-access-log", "disable-access-log-for-endpoints"),
)
_ALIASES = {"device-memory-utilization": "gpu-memory-utilization"}
# vLLM takes any unique start of a flag's name. These are the flags that dpmesh must know by such a start.
_ABBREVIABLE = {
    *SHIM_FLAGS,
    *SHORT_FORMS.values(),
    *("config", "model", "served-model-name", "middleware", "seed", "hf-token", "shutdown-timeout"),
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "distributed-executor-backend"),
    *_ALIASES,
    *("grpc", "headless", "headless-client-handshake-address", "data-parallel-supervisor-port"),
    *(f"dp-supervisor-probe-{what}" for what in ("failure-threshold", "interval-s", "timeout-s")),
}
_OPPOSITES = {
    "disable-expert-parallel": "enable-expert-parallel",
    "disable-ssl-refresh": "enable-ssl-refresh",
    "enable-uvicorn-access-log": "disable-uvicorn-access-log",
}
_FLAG = re.compile(r"(--?)([A-Za-z][^=\s]*)(?:=(.*))?", re.S)


class Flag(NamedTuple):
    """One flag of a command line, with the values that follow it."""

    name: str  # empty for values that come before any flag
    negated: bool  # it was written as --no-NAME
    values: list[str]
    words: list[str]  # as they were written


def read_flags(words: Iterable[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if match := _FLAG.fullmatch(word):
            dashes, name, value = match[1], match[2].replace("_", "-"), match[3]
            if dashes == "-" and name[0] in SHORT_FORMS and name not in SHORT_FORMS:  # as in -n2
                name, value = name[0], word[2:]
            negated, name = name.startswith("no-"), name.removeprefix("no-")
            if name in _OPPOSITES:
                negated, name = not negated, _OPPOSITES[name]
            name = SHORT_FORMS.get(name) or (_unabbreviated(name) if dashes == "--" else name)
            flags.append(Flag(name, negated, [] if value is None else [value], [word]))
        elif flags:
            flags[-1].values.append(word)
            flags[-1].words.append(word)
        else:
            flags.append(Flag("", False, [word], [word]))
    return flags


def _unabbreviated(name: str) -> str:
    found = [known for known in _ABBREVIABLE if known.startswith(name)]
    name = found[0] if len(found) == 1 else name
    return _ALIASES.get(name, name)


def spellings(name: str) -> list[str]:
    """Each way to write this flag, for a parser that declares it."""
    shorts = [f"-{short}" for short, long in SHORT_FORMS.items() if long == name]
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}", *shorts]))


def flag_key(word: str) -> str:
    """The name of the flag that this word is, or nothing if it is a value."""
    return read_flags([word])[0].name


def last_flag(words: Sequence[str], name: str) -> Flag | None:
    """The occurrence that counts, which as in vLLM is the last."""
    return next((flag for flag in reversed(read_flags(words)) if flag.name == name), None)


def is_on(words: Sequence[str], name: str) -> bool:
    return (flag := last_flag(words, name)) is not None and not flag.negated


def without_flags(words: Sequence[str], *names: str) -> list[str]:
    return [word for flag in read_flags(words) if flag.name not in names for word in flag.words]


def merge_flags(old: Sequence[str], new: Sequence[str], without: Iterable[str]) -> list[str]:
    """`new` after what is left of `old`, which loses the flags that are named again or in `without`."""
    return [*without_flags(old, *filter(None, map(flag_key, (*new, *without)))), *new]
