"""The form in which each check reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

NAMES = ("start", "devices", "answers", "overhead", "profile", "kill", "freeze", "memory")


@dataclass(frozen=True)
class Check:
    """The outcome of one check. It is "skip" if it could not run, which is no pass."""

    check: str
    result: Literal["pass", "fail", "skip"]
    detail: str
    figures: Mapping[str, float] = field(default_factory=dict)


class CannotRun(Exception):
    """A check has no way to run here, and the message says why."""


class Failed(Exception):
    """A check has found a fault, and the message says which."""
