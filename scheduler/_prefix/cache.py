"""Mirrors one engine's prefix cache in the tree of prompts, from its reports or else by an estimate."""

from collections import OrderedDict, deque
from dataclasses import dataclass

from dpmesh.scheduler._prefix.tree import Node

GPU, HOST = 0, 1  # the tiers, as places in an extent
# A node's count for a cache is this for each open request that includes it, and one for each finished one
# or holding.
IN_USE = 1 << 24
_PROMPT_BYTES, _HOLDING_BYTES, _PIECE_BYTES = 850, 1250, 12
_TRUST_MEMORY = 0.9  # for each request that was expected to hit


@dataclass(slots=True, eq=False)
class IndexedPrompt:
    """One request's entry in the prefix index. Only this package reads its fields."""

    leaf: Node | None  # None once it is released, so that a request's record keeps no node alive
    pieces: int
    estimate: int  # the caller's count of its tokens
    cache: "Cache | None" = None  # of the replica that it was given to
    known_tokens: int = 0  # those that the index put in that cache, whatever the trust in it
    answer_tokens: int = 0  # of the previous turn's answer, which follow those if the caller sent it back


class Cache:
    """What one replica has cached: the prompts in use, and the holdings that it reports.

    If it reports none, the finished prompts that would still fit stand in for them.
    """

    def __init__(self, replica_id: str) -> None:
        self.replica_id = replica_id
        self.trust = 1.0  # the share of expected hits that came true lately; zero with caching turned off
        # Each prompt's end, the tokens that it left after that, and its size here. The oldest is first.
        self._finished: deque[tuple[Node, int, int]] = deque()
        self._unused_tokens = self._bytes = 0
        self.is_reported = False
        self._holdings = OrderedDict[int, tuple[Node, int]]()  # each one's end and size; the oldest is first

    def use(self, node: Node) -> int:
        """Takes in the prompt that ends at `node`. Returns how many of its tokens were surely here."""
        known = None
        while parent := node.parent:
            count = node.holders.get(self, 0)
            node.holders[self] = count + IN_USE
            if count:
                known = known or node
                if count < IN_USE:
                    self._unused_tokens -= node.end - parent.end
            node = parent
        if known:
            known.forks += 1
        return known.end if known and known.measured else 0

    def check(self, expected_tokens: int, found_tokens: int, block_tokens: int) -> None:
        if expected_tokens > 2 * block_tokens:
            came_true = min(1, (found_tokens + block_tokens) / expected_tokens)
            self.trust += (1 - _TRUST_MEMORY) * (came_true - self.trust)

    def keep(self, leaf: Node, pieces: int, tail_tokens: int) -> None:
        """Keeps a finished prompt, and its pin, until `shrink` evicts it."""
        self.count_down(leaf, IN_USE - 1)
        self._finished.append((leaf, tail_tokens, size_bytes := _PROMPT_BYTES + _PIECE_BYTES * pieces))
        self._unused_tokens += tail_tokens
        self._bytes += size_bytes

    def shrink(self, free_tokens: float, limit_bytes: int) -> None:
        """An engine keeps finished prompts only in its free blocks. One that is half there counts."""
        finished = self._finished
        while self._holdings and self._bytes > limit_bytes:
            self.drop(next(iter(self._holdings)))
        while finished and (self._unused_tokens > free_tokens or self._bytes > limit_bytes):
            leaf, tail_tokens, size_bytes = finished[0]
            own_tokens = leaf.end - leaf.parent.end if leaf.parent and leaf.holders[self] == 1 else 0
            if self._unused_tokens - own_tokens / 2 <= free_tokens and self._bytes <= limit_bytes:
                return
            finished.popleft()
            self._unused_tokens -= tail_tokens
            self._bytes -= size_bytes
            self.count_down(leaf, 1)
            leaf.unpin()

    def holds(self, holding_id: int) -> bool:
        return holding_id in self._holdings

    def hold(self, holding_id: int, leaf: Node, pieces: int) -> None:
        """Begins a holding, which takes over one of the leaf's pins."""
        self._holdings[holding_id] = leaf, (size_bytes := _HOLDING_BYTES + _PIECE_BYTES * pieces)
        self._bytes += size_bytes
        while parent := leaf.parent:
            leaf.holders[self] = leaf.holders.get(self, 0) + 1
            leaf = parent

    def measure(self, holding_id: int, gpu_tokens: int, host_tokens: int) -> None:
        node, extent = self._holdings[holding_id][0], (gpu_tokens, host_tokens)
        while parent := node.parent:
            if node.extents is None:
                node.extents = {}
            node.extents[self] = extent
            node, end = parent, parent.end
            extent = gpu_tokens if gpu_tokens < end else end, host_tokens if host_tokens < end else end

    def drop(self, holding_id: int) -> None:
        leaf, size_bytes = self._holdings.pop(holding_id)
        self._bytes -= size_bytes
        node = leaf
        while parent := node.parent:
            count = node.holders[self] = node.holders[self] - 1
            if node.extents and not count % IN_USE:
                node.extents.pop(self, None)
            if not count:
                del node.holders[self]
            node = parent
        leaf.unpin()

    def extent(self, node: Node | None, tier: int) -> int:
        """The leading tokens, up to the node's end, that are in this tier."""
        while node and (parent := node.parent):
            # What a holding says of the nodes before its own may be out of date, if others share them.
            if node.extents and (extent := node.extents.get(self)) and extent[tier] > parent.end:
                return min(extent[tier], node.end)
            node = parent
        return 0

    def count_down(self, node: Node, by: int) -> None:
        while parent := node.parent:
            before = node.holders[self]
            if after := before - by:
                node.holders[self] = after
                if after < IN_USE <= before:
                    self._unused_tokens += node.end - parent.end
            else:
                del node.holders[self]
                if before < IN_USE:
                    self._unused_tokens -= node.end - parent.end
            node = parent
