"""Writes vLLM's engine arguments, from Python or from a mesh file, as the flags of `vllm serve`."""

import json
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from dpmesh._config.setting import flag_name
from dpmesh.client._offline.params import plain


def to_flags(arguments: Mapping[str, Any]) -> list[str]:
    """Raises TypeError for a value that no flag can carry."""
    flags: list[str] = []
    for name, given in arguments.items():
        flag, value = flag_name(name), plain(given)
        if flag == "--compilation-config" and isinstance(value, int):
            value = {"mode": value}
        try:
            if isinstance(value, bool):
                flags.append(flag if value else flag.replace("--", "--no-", 1))
            elif value not in (None, []):
                flags += [flag, *map(_word, value if isinstance(value, list) else [value])]
        except TypeError as error:
            raise TypeError(f"{name} cannot be sent to another process: {error}") from None
    return flags


def _word(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps(value, default=_simple)
    is_simple = isinstance(value, str | int | float) and not isinstance(value, Enum)
    return str(value if is_simple else _simple(value))


def _simple(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    raise TypeError(f"it holds a {type(value).__name__}; give text, numbers, lists or dicts")
