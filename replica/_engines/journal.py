"""Records a stream's tokens as they go out, so that another replica can continue the stream."""

from collections.abc import Container, Iterator, Sequence
from itertools import islice

from dpmesh._errors import MeshError
from dpmesh.v1 import replica_pb2 as pb
from dpmesh.v1.error_pb2 import INTERNAL, NO_REPLICA, REPLICA_REFUSED


class Journal:
    """One stream's record: what an earlier replica generated, and what is new since the last event."""

    def __init__(self, earlier: pb.Journal | None = None, *, continuable: bool = False) -> None:
        """`continuable` says whether the route and the number of sequences allow it at all."""
        self.earlier = earlier or pb.Journal()
        self._continuable = continuable
        self._events = 0
        self._token_ids: list[int] = []
        self._delta_sizes: list[int] = []
        self._news: dict[str, int] = {}

    def bind(self, weights: int, adapters: Container[int]) -> None:
        """Ties the stream to the weights that begin it."""
        if self.earlier.weights not in (0, weights):
            raise MeshError(REPLICA_REFUSED, "the stream's replica was lost, and no other has its weights")
        if self.earlier.adapter and self.earlier.adapter not in adapters:  # so no other will have it either
            raise MeshError(NO_REPLICA, "the stream's replica was lost, and its adapter has been replaced")
        self.note(weights=weights)

    def bind_adapter(self, version: int) -> None:
        """The engine calls this with the version of the LoRA adapter that it will use, or zero."""
        if self.earlier.delivered and self.earlier.adapter != version:
            raise cannot_continue("its adapter has been replaced")
        if version:
            self.note(adapter=version)

    def begin(self, *, faithful: bool) -> bool:
        """The engine says whether prompt and tokens are all its state. Returns whether to record them."""
        self._continuable &= faithful
        if self.earlier.token_ids and not self._continuable:
            raise cannot_continue("this replica samples it differently")
        self.note(can_continue=self._continuable)
        return self._continuable

    def replay(self) -> Iterator[list[int]]:
        """The earlier tokens, as the engine grouped them."""
        token_ids = iter(self.earlier.token_ids)
        return (list(islice(token_ids, size)) for size in self.earlier.delta_sizes)

    def record(self, token_ids: Sequence[int], *, finished: bool) -> None:
        if finished:  # the rest goes out in this same frame
            self.note(can_continue=False)
        else:
            self._token_ids += token_ids
            self._delta_sizes.append(len(token_ids))

    def note(self, **fields: int) -> None:
        self._news.update(fields)

    def count_event(self) -> bool:
        """Counts one event of the answer, and returns whether the caller has yet to see it."""
        self._events += 1
        return self._events > self.earlier.delivered

    def flush(self, journal: pb.Journal) -> None:
        journal.delivered = self._events
        if self._delta_sizes:
            journal.token_ids.extend(self._token_ids)
            journal.delta_sizes.extend(self._delta_sizes)
            self._token_ids, self._delta_sizes = [], []
        while self._news:
            setattr(journal, *self._news.popitem())


def cannot_continue(why: str) -> MeshError:
    return MeshError(INTERNAL, f"the stream's replica was lost, and another could not continue it: {why}")
