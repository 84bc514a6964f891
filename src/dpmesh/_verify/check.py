"""The form in which each check reports."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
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


@asynccontextmanager
async def time_limit(limit_s: float, complaint: str) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(limit_s) as timeout:
            yield timeout
    except TimeoutError:
        raise Failed(f"after {limit_s:.0f} s, {complaint}") from None
