"""Turns an engine's KV events, which name blocks, into how much of each request's prompt is still cached.

Each block belongs to the latest request that used it. An event therefore touches one holding however many
share the block, and a conversation's earlier turns give way to its last.
"""

from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from itertools import islice, takewhile
from typing import NamedTuple

MAX_HOLDINGS = 16_384  # the oldest are forgotten, though they may still be cached


class Tier(IntEnum):
    """Where an engine keeps KV."""

    GPU = 0
    HOST = 1


class Extent(NamedTuple):
    """The leading tokens of one request that each tier has."""

    gpu_tokens: int = 0
    host_tokens: int = 0


GONE = Extent()


class _Held(NamedTuple):
    """The blocks of one request, in their order."""

    keys: Sequence[Hashable]
    ends: Sequence[int]  # in tokens, for each key


class Holdings:
    """Follows one engine's cache. A block's key must cover all the tokens before it too."""

    def __init__(self) -> None:
        self._resident: tuple[set[Hashable], set[Hashable]] = set(), set()  # by tier
        self._held: dict[int, _Held] = {}  # the oldest is first
        self._owners: dict[Hashable, int] = {}
        self._reported: dict[int, Extent] = {}
        self._touched: set[int | None] = set()

    def follow(self, holding_id: int, keys: Sequence[Hashable], ends: Sequence[int]) -> None:
        """Call it once the prompt is computed, and again if the output should count. It keeps both lists."""
        self._disown(holding_id)
        self._touched.update(map(self._owners.get, keys), [holding_id])
        self._owners.update(dict.fromkeys(keys, holding_id))
        self._held[holding_id] = _Held(keys, ends)
        if len(self._held) > MAX_HOLDINGS:
            self._disown(oldest := next(iter(self._held)))
            self._touched.add(oldest)

    def stored(self, tier: Tier, keys: Sequence[Hashable]) -> None:
        self._resident[tier].update(keys)
        self._touched.update(map(self._owners.get, keys))

    def removed(self, tier: Tier, keys: Sequence[Hashable]) -> None:
        self._resident[tier].difference_update(keys)
        self._touched.update(map(self._owners.get, keys))

    def cleared(self, tiers: Iterable[Tier] = Tier) -> None:
        for tier in tiers:
            self._resident[tier].clear()
        self._touched.update(self._held)

    def take_changes(self) -> dict[int, Extent]:
        """The holdings that differ from when it was last called. One that is `GONE` is no longer followed."""
        changes = {}
        for holding_id in filter(None, self._touched):
            extent = self._measure(holding_id)
            if extent != self._reported.pop(holding_id, GONE):
                changes[holding_id] = extent
            if extent == GONE:
                self._disown(holding_id)
            else:
                self._reported[holding_id] = extent
        self._touched.clear()
        return changes

    def _measure(self, holding_id: int) -> Extent:
        keys, ends = self._held.get(holding_id) or ((), ())
        gpu, host = [len(list(takewhile(tier.__contains__, keys))) for tier in self._resident]
        if holding_id not in map(self._owners.get, islice(reversed(keys), len(keys) - max(gpu, host), None)):
            return GONE
        return Extent(gpu and ends[gpu - 1], host and ends[host - 1])

    def _disown(self, holding_id: int) -> None:
        if held := self._held.pop(holding_id, None):
            for key in held.keys:
                if self._owners.get(key) == holding_id:
                    del self._owners[key]
