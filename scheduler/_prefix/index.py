"""The prefix index says how much of a prompt each replica has cached. Only this package sees the tree.

Clients hash text, and engines count tokens. The index learns the ratio, and answers in the engine's tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice

from dpmesh.scheduler._prefix.cache import IN_USE, Cache, IndexedPrompt
from dpmesh.scheduler._prefix.tree import Node

INDEX_BYTES = 96 << 20  # for the whole fleet's finished prompts, shared equally among the replicas
_COMMON_FORKS = 5  # a prefix that so many prompts branch from is worth having on every replica


class Tier(Enum):
    """Where a replica keeps a cached prefix. The index follows only what is on the GPU."""

    GPU = auto()


@dataclass(slots=True)
class Hit:
    """The part of a prompt that one replica is expected to have."""

    replica_id: str
    tokens: int
    in_use_tokens: int  # other requests hold this much now, so it takes no more KV room
    tier: Tier = Tier.GPU


class Match:
    """What the fleet has of one prompt. It holds until the index changes, and looks up replicas on demand."""

    __slots__ = ("_caches", "_home", "common_tokens", "is_copy", "longest_tokens", "tokens")

    def __init__(self, caches: Mapping[str, Cache], node: Node | None, estimate: int, scale: float) -> None:
        home, self.common_tokens = None, 0  # the part that belongs to everyone, as a system prompt does
        # A copy of a prompt that is running, as in sampling, is no conversation's next turn.
        self.is_copy = bool(node and node.holders and max(node.holders.values()) >= IN_USE)
        while node and node.parent:
            if node.holders:
                home = home or node
                if self.is_copy or node.forks >= _COMMON_FORKS:
                    self.common_tokens = node.end
                    break
            node = node.parent
        self._caches, self._home = caches, home
        self.longest_tokens = home.end if home else 0  # that any replica has
        if home and home.estimate <= estimate:
            self.tokens = home.end + round((estimate - home.estimate) * scale)
        else:
            self.tokens = round(estimate * scale)

    def on(self, replica_id: str) -> Hit | None:
        node, cache = self._home, self._caches[replica_id]
        while node and cache not in node.holders:
            node = node.parent
        if not node:
            return None
        tokens = round(node.end * cache.trust)
        while node and node.holders.get(cache, 0) < IN_USE:
            node = node.parent
        return Hit(replica_id, tokens, node.end if node else 0)

    def latest_holders(self, count: int, if_fewer_than: float) -> list[str]:
        """The last few replicas to be given the longest match, unless many have it."""
        if not self._home or len(self._home.holders) >= if_fewer_than:
            return []
        return [cache.replica_id for cache in islice(reversed(self._home.holders), count)]


class PrefixIndex:
    """Follows each prompt from `add`, through `record` and `confirm` if it is placed, to `release`."""

    def __init__(self) -> None:
        self._root = Node(measured=True)
        self._caches: dict[str, Cache] = {}

    def add(self, hashes: Sequence[int], ends: Sequence[int], estimate: int) -> IndexedPrompt | None:
        return IndexedPrompt(self._root.pin(hashes, ends), len(ends), estimate) if ends else None

    def match(self, prompt: IndexedPrompt | None, estimate: int, token_scale: float) -> Match:
        return Match(self._caches, prompt.leaf if prompt else None, estimate, token_scale)

    def record(self, prompt: IndexedPrompt | None, replica_id: str, tokens: int) -> None:
        """The prompt has been given to this replica."""
        if prompt and prompt.leaf:
            prompt.leaf.spread(tokens, prompt.estimate, measured=False)
            prompt.cache = self._caches[replica_id]
            prompt.known_tokens = prompt.cache.use(prompt.leaf)

    def confirm(
        self, prompt: IndexedPrompt | None, tokens: int, cached_tokens: int, block_tokens: int
    ) -> None:
        """The engine has reported the prompt's true size, and how much of it was cached."""
        if prompt and prompt.leaf and prompt.cache:
            prompt.leaf.spread(tokens, prompt.estimate, measured=True)
            prompt.cache.check(prompt.known_tokens, cached_tokens, block_tokens)

    def release(self, prompt: IndexedPrompt | None, tokens: int = 0, output_tokens: int = 0) -> None:
        """The request is over. Its prompt stays cached only if it was computed, and so had some output."""
        if prompt and (leaf := prompt.leaf):
            if prompt.cache and output_tokens:
                prompt.cache.keep(leaf, prompt.pieces, max(0, tokens - leaf.end) + output_tokens)
            else:
                if prompt.cache:
                    prompt.cache.count_down(leaf, IN_USE)
                leaf.unpin()
            prompt.leaf = prompt.cache = None

    def trim(self, replica_id: str, free_tokens: int) -> None:
        """Evicts what no longer fits in the replica's free blocks. The first call adds the replica."""
        if replica_id not in self._caches:
            self._caches[replica_id] = Cache(replica_id)
        self._caches[replica_id].shrink(free_tokens, INDEX_BYTES // len(self._caches))

    def clear(self, replica_id: str) -> None:
        """The replica's engine has dropped all that it had cached."""
        self._caches[replica_id].shrink(-math.inf, 0)

    def forget(self, replica_id: str) -> None:
        self._caches.pop(replica_id).shrink(-math.inf, 0)
