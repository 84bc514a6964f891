"""The form in which each check of `dpctl doctor` reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The outcome of one check, and what to do if it is bad."""

    check: str
    result: Literal["ok", "skip", "warn", "fail"]
    detail: str
    fix: str | None = None  # for each warning and failure
