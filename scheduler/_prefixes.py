"""What one replica probably has in its prefix cache: a mirror of its eviction order, made of hashes."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh.scheduler._ticket import Ticket

MAX_PIECES = 65_536
_TRUST_MEMORY = 0.9  # for each request that was expected to hit


@dataclass(slots=True)
class Piece:
    end: int = 0  # in the engine's tokens, from the start of the prompt
    tokens: int = 0
    users: int = 0  # leases that include it
    forks: int = 0  # prompts that matched up to here and no further


_NOTHING = Piece()


class PrefixIndex:
    def __init__(self) -> None:
        self.trust = 1.0  # the share of expected hits that came true lately; zero with caching turned off
        self._pieces: dict[int, Piece] = {}
        self._unused: OrderedDict[int, int] = OrderedDict()  # their tokens, the next to be evicted first
        self._unused_tokens = 0

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, key: int) -> bool:
        return key in self._pieces

    def match(self, hashes: Sequence[int]) -> tuple[int, Piece]:
        """How many leading pieces are here, and the last of them. Eviction takes tails, so it can bisect."""
        pieces = self._pieces
        if not hashes or hashes[0] not in pieces:
            return 0, _NOTHING
        if len(hashes) == 1 or hashes[1] not in pieces:
            return 1, pieces[hashes[0]]
        found = bisect_left(hashes, True, 2, key=lambda key: key not in pieces)
        return found, pieces[hashes[found - 1]]

    def held_tokens(self, hashes: Sequence[int], found: int) -> int:
        """The part of a match that other requests are using, and that so takes no more room."""
        pieces = self._pieces
        if (last := pieces[hashes[found - 1]]).users:
            return last.end
        held = bisect_left(hashes, True, 0, found, key=lambda key: not pieces.get(key, _NOTHING).users)
        return pieces[hashes[held - 1]].end if held else 0

    def add(self, ticket: Ticket) -> None:
        ticket.known_pieces, last = self.match(ticket.hashes)
        last.forks += ticket.known_pieces > 0
        room = ticket.known_pieces + max(0, MAX_PIECES - len(self._pieces) + len(self._unused))
        ticket.hashes = ticket.hashes[:room]
        for key in ticket.hashes:
            if piece := self._pieces.get(key):
                piece.users += 1
                self._unused_tokens -= self._unused.pop(key, 0)
            else:
                self._pieces[key] = Piece(users=1)
        self._measure(ticket)

    def correct(self, ticket: Ticket, true_tokens: int, cached_tokens: int, block_tokens: int) -> None:
        """Takes in what the engine found."""
        if true_tokens != ticket.tokens:
            ticket.tokens = true_tokens
            self._measure(ticket)
        if ticket.known_pieces:
            expected = self._pieces[ticket.hashes[ticket.known_pieces - 1]].end
            if expected > 2 * block_tokens:
                came_true = min(1, (cached_tokens + block_tokens) / expected)
                self.trust += (1 - _TRUST_MEMORY) * (came_true - self.trust)

    def release(self, ticket: Ticket, *, computed: bool, other_tokens: int = 0) -> None:
        """`other_tokens` are what it leaves in the cache besides its pieces."""
        if ticket.hashes and other_tokens > 0:
            self._unused[-1 - ticket.serial] = other_tokens
            self._unused_tokens += other_tokens
        for position in reversed(range(len(ticket.hashes))):
            piece = self._pieces[key := ticket.hashes[position]]
            piece.users -= 1
            if piece.users:
                continue
            if computed or position < ticket.known_pieces:
                self._unused[key] = piece.tokens
                self._unused_tokens += piece.tokens
            else:
                del self._pieces[key]

    def shrink(self, free_tokens: int) -> None:
        """An engine keeps unused pieces only in its free blocks."""
        while self._unused and (self._unused_tokens > free_tokens or len(self._unused) > MAX_PIECES):
            key, tokens = self._unused.popitem(last=False)
            self._unused_tokens -= tokens
            self._pieces.pop(key, None)

    def _measure(self, ticket: Ticket) -> None:
        """Spreads the tokens after the known prefix over the new pieces, in proportion to their estimates."""
        known = ticket.known_pieces
        estimated = ticket.ends[known - 1] if known else 0
        start = previous = self._pieces[ticket.hashes[known - 1]].end if known else 0
        scale = max(0, ticket.tokens - start) / max(1, ticket.prompt_tokens - estimated)
        for key, end in zip(ticket.hashes[known:], ticket.ends[known:], strict=False):
            piece = self._pieces[key]
            piece.end = start + round((end - estimated) * scale)
            piece.tokens, previous = piece.end - previous, piece.end
