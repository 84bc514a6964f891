"""Answers what the fleet has of one prompt: how many tokens, on which replicas, and in which tier."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice

from dpmesh.scheduler._prefix.cache import GPU, HOST, IN_USE, Cache
from dpmesh.scheduler._prefix.tree import Node

_COMMON_FORKS = 5  # a prefix that so many prompts branch from is worth having on every replica
_SOURCES = 8  # the latest holders of each node that are looked at, to find one to pull from


@dataclass(slots=True)
class Hit:
    """The leading tokens of a prompt that one replica is expected to have."""

    tokens: int  # on its GPU
    in_use_tokens: int  # other requests hold this much now, so it takes no more KV room
    host_tokens: int = 0


class Match:
    """What the fleet has of one prompt. It holds until the index changes, and looks up replicas on demand."""

    __slots__ = (
        *("_answer_share", "_caches", "_home", "_last_turn"),
        *("common_tokens", "is_copy", "longest_tokens", "tokens"),
    )

    def __init__(
        self, caches: Mapping[str, Cache], leaf: Node | None, estimate: int, scale: float, answer_share: float
    ) -> None:
        node, home, self.common_tokens = leaf, None, 0  # what belongs to everyone, as a system prompt does
        # A copy of a prompt that is running, as in sampling, is no conversation's next turn.
        self.is_copy = bool(node and node.holders and max(node.holders.values()) >= IN_USE)
        while node and node.parent:
            if node.holders:
                home = home or node
                if self.is_copy or node.forks >= _COMMON_FORKS:
                    self.common_tokens = node.end
                    break
            node = node.parent
        self._caches, self._home, self._answer_share = caches, home, answer_share
        self._last_turn = _last_turn(home) if home and home.extents and home is not leaf else None
        self.longest_tokens = home.end if home else 0  # that any replica has
        if home and home.estimate <= estimate:
            self.tokens = home.end + round((estimate - home.estimate) * scale)
        else:
            self.tokens = round(estimate * scale)

    def on(self, replica_id: str) -> Hit | None:
        node, cache = self._home, self._caches[replica_id]
        while node and cache not in node.holders:
            node = node.parent
        if not (held := node):
            return None
        while node and node.holders.get(cache, 0) < IN_USE:
            node = node.parent
        in_use = node.end if node else 0
        if not cache.is_reported:
            return Hit(round(held.end * cache.trust), in_use)
        return Hit(max(in_use, self._extent(cache, held, GPU)), in_use, self._extent(cache, held, HOST))

    def source(self, can_give: Callable[[str], bool]) -> tuple[str, int]:
        """The replica with the most of the prompt in its host memory, and those tokens."""
        node, best, most = self._home, "", 0
        while node and node.end > most:
            for holder in islice(reversed(node.extents or {}), _SOURCES):
                tokens = self._extent(self._caches[holder.replica_id], node, HOST)
                if tokens > most and can_give(holder.replica_id):
                    best, most = holder.replica_id, tokens
                    if most >= node.end:
                        break
            node = node.parent
        return best, most

    def answer_tokens(self, replica_id: str) -> int:
        """What the replica has of the previous turn beyond the match, which is mostly that turn's answer."""
        extents = self._last_turn.extents if self._last_turn else None
        return max(0, max((extents or {}).get(self._caches[replica_id], (0, 0))) - self.longest_tokens)

    def latest_holders(self, count: int, if_fewer_than: float) -> list[str]:
        """The last few replicas to be given the longest match, unless many have it."""
        if not self._home or len(self._home.holders) >= if_fewer_than:
            return []
        return [cache.replica_id for cache in islice(reversed(self._home.holders), count)]

    def _extent(self, cache: Cache, node: Node, tier: int) -> int:
        tokens, turn = cache.extent(node, tier), self._last_turn
        if turn and turn.extents and tokens == self.longest_tokens and (extent := turn.extents.get(cache)):
            tokens += round(self._answer_share * max(0, extent[tier] - tokens))
        return tokens


def _last_turn(home: Node) -> Node | None:
    """Where the prompt that this one continues ends. Plain text loses its last piece, which was cut short."""
    if home.pins:
        return home
    if home.forks < _COMMON_FORKS and home.children and len(home.children) == 2:
        return next((c for c in home.children.values() if c.extents and len(c.hashes) == 1), None)
    return None
