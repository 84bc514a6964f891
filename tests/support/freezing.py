"""Makes part of a mesh on the test's own event loop stop answering, as a paused process does."""

import asyncio


def freezable(monkeypatch, owner, *names):
    """Returns the event that, once it is set, leaves calls to these methods unanswered."""
    frozen = asyncio.Event()
    for name in names:

        async def method(*args, answer=getattr(owner, name)):  # noqa: B008
            return await (asyncio.Future() if frozen.is_set() else answer(*args))

        monkeypatch.setattr(owner, name, method)
    return frozen
