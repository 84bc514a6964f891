"""Waits for a condition, never for a fixed time."""

import asyncio
import inspect
import time

LIMIT_S = 60  # only a failing test reaches it


async def until(condition, limit_s=LIMIT_S):
    """Returns the first true value of `condition`, which may be async."""
    deadline = time.monotonic() + limit_s
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        await asyncio.sleep(0.01)


def wait_until(condition, limit_s=LIMIT_S):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(0.05)
    return value
