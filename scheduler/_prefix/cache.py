"""What one replica probably has in its prefix cache: a mirror of its eviction order."""

from collections import deque

from dpmesh.scheduler._prefix.tree import Node
from dpmesh.scheduler._request import Ticket

INDEX_BYTES = 96 << 20  # for the whole fleet's finished prompts, shared equally among the replicas
# A node's count for a cache is this for each open request that includes it, and one for each finished one.
IN_USE = 1 << 24
_PROMPT_BYTES, _PIECE_BYTES = 850, 12
_TRUST_MEMORY = 0.9  # for each request that was expected to hit


class Cache:
    def __init__(self, replica_id: str) -> None:
        self.replica_id = replica_id
        self.trust = 1.0  # the share of expected hits that came true lately; zero with caching turned off
        self.limit_bytes = INDEX_BYTES
        # Each prompt's end, the tokens that it left after that, and its size here. The oldest is first.
        self._finished: deque[tuple[Node, int, int]] = deque()
        self._unused_tokens = self._bytes = 0

    def use(self, ticket: Ticket, leaf: Node) -> None:
        leaf.spread(ticket.tokens, ticket.prompt_tokens, measured=False)
        node, known = leaf, None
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
            ticket.known_tokens = known.end if known.measured else 0

    def check(self, ticket: Ticket, cached_tokens: int, block_tokens: int) -> None:
        """Takes in what the engine found."""
        if ticket.known_tokens > 2 * block_tokens:
            came_true = min(1, (cached_tokens + block_tokens) / ticket.known_tokens)
            self.trust += (1 - _TRUST_MEMORY) * (came_true - self.trust)

    def release(self, ticket: Ticket, leaf: Node, *, computed: bool) -> None:
        """Takes over the ticket's pin."""
        self._count_down(leaf, IN_USE - computed)
        if computed:
            tail_tokens = max(0, ticket.tokens - leaf.end) + ticket.output_tokens * ticket.sequences
            size_bytes = _PROMPT_BYTES + _PIECE_BYTES * ticket.pieces
            self._finished.append((leaf, tail_tokens, size_bytes))
            self._unused_tokens += tail_tokens
            self._bytes += size_bytes
        else:
            leaf.unpin()

    def shrink(self, free_tokens: float) -> None:
        """An engine keeps finished prompts only in its free blocks. One that is half there counts."""
        finished = self._finished
        while finished and (self._unused_tokens > free_tokens or self._bytes > self.limit_bytes):
            leaf, tail_tokens, size_bytes = finished[0]
            own_tokens = leaf.end - leaf.parent.end if leaf.parent and leaf.holders[self] == 1 else 0
            if self._unused_tokens - own_tokens / 2 <= free_tokens and self._bytes <= self.limit_bytes:
                return
            finished.popleft()
            self._unused_tokens -= tail_tokens
            self._bytes -= size_bytes
            self._count_down(leaf, 1)
            leaf.unpin()

    def _count_down(self, node: Node, by: int) -> None:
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
