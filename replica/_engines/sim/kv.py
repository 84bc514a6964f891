"""Models the KV cache of the sim engine."""

from collections import OrderedDict
from collections.abc import Sequence

from dpmesh.replica._engines.holdings import Holdings, Tier

Piece = tuple[int, int]  # a key that covers the whole prefix, and the piece's own length in tokens


class KvCache:
    """The KV room. Sequences share the pieces of a common prefix, which stay until room is needed."""

    def __init__(self, tokens: int, holdings: Holdings) -> None:
        self._holdings = holdings
        self.free_tokens = tokens  # includes the spare pieces
        self._holders: dict[object, int] = {}
        self._spare: OrderedDict[object, int] = OrderedDict()  # next to be evicted first
        self._spare_tokens = 0

    def lookup(self, pieces: Sequence[Piece]) -> tuple[int, int]:
        """How many leading tokens are here, and how many of those a running sequence holds."""
        found = held = 0
        for key, tokens in pieces:
            if key in self._holders:
                held += tokens
            elif key not in self._spare:
                break
            found += tokens
        return found, held

    def hold(self, pieces: Sequence[Piece], own_tokens: int) -> None:
        for key, tokens in pieces:
            if key not in self._holders:
                own_tokens += tokens
                self._spare_tokens -= self._spare.pop(key, 0)
            self._holders[key] = self._holders.get(key, 0) + 1
        self.grow(own_tokens)

    def grow(self, tokens: int) -> None:
        self.free_tokens -= tokens
        while self._spare_tokens > self.free_tokens and self._spare:
            key, tokens = self._spare.popitem(last=False)
            self._spare_tokens -= tokens
            self._holdings.removed(Tier.GPU, (key,))

    def release(self, pieces: Sequence[Piece], own_tokens: int, computed: int) -> None:
        """Frees from the tail. Output that no prompt will name still takes its turn in the cache."""
        end = sum(tokens for _, tokens in pieces)
        self.free_tokens += own_tokens
        if computed > end:
            self._keep(object(), min(own_tokens, computed - end))
        for key, tokens in reversed(pieces):
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
            else:
                self.free_tokens += tokens
                if end <= computed:
                    self._keep(key, tokens)
                else:
                    self._holdings.removed(Tier.GPU, (key,))
            end -= tokens

    def _keep(self, key: object, tokens: int) -> None:
        self._spare[key] = tokens
        self._spare_tokens += tokens
