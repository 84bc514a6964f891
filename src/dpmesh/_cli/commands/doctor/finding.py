"""The outcome of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "skip", "warn", "fail"]
    detail: str
    fix: str | None = None  # for each warning and failure
