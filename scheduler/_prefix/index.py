"""The prefix index says how much of a prompt each replica has cached. Only this package sees the tree.

Clients hash text, and engines count tokens. The index learns the ratio, and answers in the engine's tokens.
"""

import math
from collections.abc import Sequence

from dpmesh._limits import MAX_PREFIX_HASHES
from dpmesh.scheduler._prefix.cache import IN_USE, Cache, IndexedPrompt
from dpmesh.scheduler._prefix.match import Match
from dpmesh.scheduler._prefix.tree import Node
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import Holding

INDEX_BYTES = 512 << 20  # for the whole fleet's finished prompts, shared equally among the replicas
_REPLICA_BYTES = 32 << 20  # but no more for one
_ANSWER_MEMORY = 0.9


def read_prefix(demand: Demand) -> tuple[list[int], list[int]] | None:
    """A caller's hashes and their ends, or None if they are malformed. Lists are quicker than a proto's."""
    hashes, ends = demand.prefix_hashes[:MAX_PREFIX_HASHES], demand.prefix_ends[:MAX_PREFIX_HASHES]
    rising = not ends or (ends[-1] <= demand.prompt_tokens and ends == sorted(ends))
    return (hashes, ends) if rising and len(hashes) == len(ends) else None


class PrefixIndex:
    """Follows each prompt from `add`, through `record` and `confirm` if it is placed, to `release`."""

    def __init__(self) -> None:
        self._root = Node(measured=True)
        self._caches: dict[str, Cache] = {}
        # Hashes do not show whether a next turn repeats the last answer token for token, so it is learned.
        self._answer_share = 0.0

    def add(self, hashes: Sequence[int], ends: Sequence[int], estimate: int) -> IndexedPrompt | None:
        return IndexedPrompt(self._root.pin(hashes, ends), len(ends), estimate) if ends else None

    def match(self, prompt: IndexedPrompt | None, estimate: int, token_scale: float) -> Match:
        return Match(self._caches, prompt.leaf if prompt else None, estimate, token_scale, self._answer_share)

    def record(
        self, prompt: IndexedPrompt | None, replica_id: str, tokens: int, answer_tokens: int = 0
    ) -> None:
        """The prompt has been given to this replica. See `Match.answer_tokens`."""
        if prompt and prompt.leaf:
            prompt.leaf.spread(tokens, prompt.estimate, measured=False)
            prompt.cache = self._caches[replica_id]
            prompt.known_tokens, prompt.answer_tokens = prompt.cache.use(prompt.leaf), answer_tokens

    def confirm(
        self, prompt: IndexedPrompt | None, tokens: int, cached_tokens: int, block_tokens: int
    ) -> None:
        """The engine has reported the prompt's true size, and how much of it was cached."""
        if prompt and prompt.leaf and prompt.cache:
            prompt.leaf.spread(tokens, prompt.estimate, measured=True)
            if not prompt.cache.is_reported:
                prompt.cache.check(prompt.known_tokens, cached_tokens, block_tokens)
            elif prompt.answer_tokens > block_tokens:
                came_true = max(0, min(1, (cached_tokens - prompt.known_tokens) / prompt.answer_tokens))
                self._answer_share += (1 - _ANSWER_MEMORY) * (came_true - self._answer_share)

    def begin_reports(self, replica_id: str) -> None:
        """From now on the replica says what it has cached, beginning from nothing."""
        self.trim(replica_id, 0)
        self.clear(replica_id)
        self._caches[replica_id].is_reported = True

    def is_reported(self, replica_id: str) -> bool:
        return replica_id in self._caches and self._caches[replica_id].is_reported

    def report(self, replica_id: str, holding: Holding, leased: IndexedPrompt | None) -> None:
        """`leased` is the prompt of the lease that the holding is named after, if that is still known."""
        cache, key, gpu, host = self._caches[replica_id], holding.id, holding.gpu_tokens, holding.host_tokens
        if not (gpu or host):
            if cache.holds(key):
                cache.drop(key)
            return
        if not cache.holds(key):
            if leased and leased.leaf:
                leased.leaf.pins += 1
                cache.hold(key, leased.leaf, leased.pieces)
            elif (described := self._described(holding)) and described.leaf:
                cache.hold(key, described.leaf, described.pieces)
            else:
                return
        cache.measure(key, gpu, host)

    def _described(self, holding: Holding) -> IndexedPrompt | None:
        """The hashes are a caller's, and no scheduler may have checked them."""
        if not (prefix := read_prefix(holding.demand)):
            return None
        if (prompt := self.add(*prefix, holding.demand.prompt_tokens)) and prompt.leaf:
            true_tokens = holding.prompt_tokens
            prompt.leaf.spread(true_tokens or prompt.estimate, prompt.estimate, measured=bool(true_tokens))
        return prompt

    def release(self, prompt: IndexedPrompt | None, tokens: int = 0, output_tokens: int = 0) -> None:
        """The request is over. Its prompt stays cached only if it was computed, and so had some output."""
        if prompt and (leaf := prompt.leaf):
            if prompt.cache and output_tokens and not prompt.cache.is_reported:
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
        self._caches[replica_id].shrink(free_tokens, min(_REPLICA_BYTES, INDEX_BYTES // len(self._caches)))

    def clear(self, replica_id: str) -> None:
        """The replica's engine has dropped all that it had cached."""
        self._caches[replica_id].shrink(-math.inf, 0)

    def forget(self, replica_id: str) -> None:
        self._caches.pop(replica_id).shrink(-math.inf, 0)
