"""Models the KV that a sim engine keeps in host memory, and the links that it travels on. No bytes move."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh.replica._engines.engine import Fetched
from dpmesh.replica._engines.holdings import Holdings, Tier
from dpmesh.replica._engines.sim.kv import Piece

PULL_LIMIT_S = 10.0  # after which vLLM gives a pull up


@dataclass(frozen=True)
class Sharing:
    """The host memory and the links of one modelled engine. The speeds are assumptions."""

    gib: float = 0.0
    token_kib: float = 128.0  # of KV
    host_gb_s: float = 25.0  # between its host memory and its GPU
    peer_gb_s: float = 10.0  # in each direction, for all its pulls together

    @property
    def tokens(self) -> int:
        return int(self.gib * 2**20 / self.token_kib)

    def transfer_s(self, tokens: int, gb_s: float) -> float:
        return tokens * self.token_kib * 1024 / (gb_s * 1e9)


class HostMemory:
    """All that the engine computes is written here too, and the least recently used goes first."""

    def __init__(self, sharing: Sharing, holdings: Holdings) -> None:
        self._sharing, self._holdings = sharing, holdings
        self._pieces = OrderedDict[object, int]()
        self._free_tokens = sharing.tokens
        self._loading_until = self._pulling_until = self._giving_until = 0.0

    def lookup(self, pieces: Sequence[Piece]) -> int:
        found = 0
        for key, tokens in pieces:
            if key not in self._pieces:
                break
            found += tokens
        return found

    def store(self, pieces: Sequence[tuple[object, int]]) -> None:
        """A prompt's end is evicted before its start."""
        new, evicted = [], []
        for key, tokens in reversed(pieces):
            if key in self._pieces:
                self._pieces.move_to_end(key)
            else:
                self._pieces[key] = tokens
                self._free_tokens -= tokens
                new.append(key)
        while self._free_tokens < 0:
            key, tokens = self._pieces.popitem(last=False)
            self._free_tokens += tokens
            evicted.append(key)
        self._holdings.stored(Tier.HOST, new)
        self._holdings.removed(Tier.HOST, evicted)

    def clear(self) -> None:
        self._pieces.clear()
        self._free_tokens = self._sharing.tokens

    def transfer(self, host_tokens: int, peer_tokens: int, now: float, peer: "HostMemory | None") -> Fetched:
        """Transfers take turns on each link. Without `peer`, only this end of a pull is modelled."""
        sharing, ends_at = self._sharing, now
        if host_tokens:
            ends_at = max(now, self._loading_until) + sharing.transfer_s(host_tokens, sharing.host_gb_s)
            self._loading_until = ends_at
        if peer_tokens:
            pull_s = sharing.transfer_s(peer_tokens, sharing.peer_gb_s)
            limit = now + PULL_LIMIT_S
            pulled_at = max(now, self._pulling_until) + pull_s
            self._pulling_until = min(limit, pulled_at)
            if peer:
                given_at = max(now, peer._giving_until) + pull_s
                peer._giving_until, pulled_at = min(limit, given_at), max(pulled_at, given_at)
            ends_at, peer_tokens = max(ends_at, min(limit, pulled_at)), peer_tokens * (pulled_at <= limit)
        return Fetched(host_tokens, peer_tokens, ends_at - now)
