"""Records an answer's tokens as they are made, so that another replica can continue the answer."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from dpmesh._errors import MeshError
from dpmesh.v1 import replica_pb2 as pb
from dpmesh.v1.error_pb2 import INTERNAL, NO_REPLICA, REPLICA_REFUSED

MAX_JOURNAL_BYTES = 32 << 20  # of one answer; a longer one could not be sent on with its request
_TOKEN_BYTES, _DETAIL_BYTES = 5, 16
_JOINED_DELTAS = 64  # vLLM joins as many by itself for a reader that is a second behind
_SEAM_MARGIN = 16  # deltas that are replayed singly on each side of a seam, and before the end


class CannotContinueError(MeshError):
    """A sound replica cannot go on with another's answer."""

    @classmethod
    def because(cls, why: str) -> "CannotContinueError":
        return cls(INTERNAL, f"the stream's replica was lost, and another could not continue it: {why}")


class Delta(NamedTuple):
    """Some tokens of one sequence, as an earlier replica recorded them."""

    position: int
    token_ids: list[int]
    prompt: int = 0
    choice: int = 0
    notes: bytes = b""
    joined: int = 1  # how many of the recorded deltas it stands for


class Journal:
    """One answer's record: what an earlier replica generated, and what is new since the last event."""

    def __init__(self, earlier: pb.Journal | None = None) -> None:
        """Without `earlier`, which is empty for a new answer, nobody would read the record."""
        self.earlier = earlier or pb.Journal()
        self.is_kept = earlier is not None
        self.can_continue = False
        self.weight_versions = self.earlier.weight_versions[:]
        self.refusal: CannotContinueError | None = None
        self.sources: list[Callable[[], None]] = []  # each records what an unstreamed prompt has gained
        self._delivered = self.earlier.delivered
        self._events = 0
        self._flushed = len(self.earlier.delta_sizes)
        self._size_bytes = self.earlier.ByteSize()
        self._token_ids: list[int] = []
        self._delta_sizes: list[int] = []
        self._details: list[pb.DeltaDetail] = []
        self._news: dict[str, int] = {}
        self._new_versions: list[int] = []

    @property
    def is_continued(self) -> bool:
        return bool(self.earlier.delta_sizes)

    @property
    def has_sent_tokens(self) -> bool:
        return self._flushed > 0

    @property
    def can_move(self) -> bool:
        """An answer of which the caller has seen nothing can always start again."""
        return self.is_kept and (self.can_continue or not (self._events or self._delivered))

    def refuse(self, why: str) -> CannotContinueError:
        """Keeps the error too, since an engine's HTTP app would pass it off as a fault of its own."""
        self.refusal = CannotContinueError.because(why)
        return self.refusal

    def bind(self, weights: int, adapters: Container[int]) -> None:
        """Ties the answer to the weights that begin it."""
        earlier, error = self.earlier, None
        if earlier.weights not in (0, weights):
            error = MeshError(REPLICA_REFUSED, "the stream's replica was lost, and no other has its weights")
        elif earlier.adapter and earlier.adapter not in adapters:  # so no other will have it either
            error = MeshError(NO_REPLICA, "the stream's replica was lost, and its adapter has been replaced")
        if error:
            raise error if self._delivered else self.refuse("its weights have changed")
        self.note(weights=weights)

    def run_on(self, weight_version: int) -> None:
        if self.weight_versions[-1:] != [weight_version]:
            self.weight_versions.append(weight_version)
            self._new_versions.append(weight_version)

    def bind_adapter(self, version: int) -> None:
        """The engine calls this with the version of the LoRA adapter that it will use, or zero."""
        if (self.is_continued or self.earlier.adapter) and self.earlier.adapter != version:
            raise self.refuse("its adapter has been replaced")
        if version:
            self.note(adapter=version)

    def begin(self, *, faithful: bool) -> bool:
        """The engine says whether it could continue such an answer. Returns whether to record its tokens."""
        if self.is_continued and not faithful:
            raise self.refuse("this replica cannot continue that kind of request")
        self.can_continue = faithful and self.is_kept
        self.note(can_continue=self.can_continue)
        return self.can_continue

    def give_up(self) -> None:
        """From here on, the record would not be enough."""
        self.can_continue = False
        self.note(can_continue=False)

    def replay(self, *, joining: bool = False) -> Iterator[Delta]:
        """The earlier deltas. Each event costs as much as a live one, so `joining` saves most of the time.

        It may be set only if a delta's events are all written before the next is asked for.
        """
        earlier, token_ids, position = self.earlier, iter(self.earlier.token_ids), 0
        sizes, details = earlier.delta_sizes[:], {each.position: each for each in earlier.details}
        stops = sorted({*details, *earlier.seams, len(sizes)}, reverse=True)
        joinable_from = _SEAM_MARGIN
        while position < len(sizes):
            while stops[-1] < position:
                joinable_from = stops.pop() + _SEAM_MARGIN
            count = 1
            if joining and joinable_from <= position and self._events + _JOINED_DELTAS < self._delivered:
                count = max(1, min(_JOINED_DELTAS, stops[-1] - _SEAM_MARGIN - position))
            tokens, events = list(islice(token_ids, sum(sizes[position : position + count]))), self._events
            if detail := details.get(position):
                yield Delta(position, tokens, detail.prompt, detail.index, detail.notes)
            else:
                yield Delta(position, tokens, joined=count)
            if count > 1:
                self._events = events + count
            position += count

    def record(self, token_ids: Sequence[int], prompt: int = 0, choice: int = 0, notes: bytes = b"") -> None:
        if not self.can_continue:
            return
        if prompt or choice or notes:
            position = self._flushed + len(self._delta_sizes)
            self._details.append(pb.DeltaDetail(position=position, prompt=prompt, index=choice, notes=notes))
            self._size_bytes += _DETAIL_BYTES + len(notes)
        self._token_ids += token_ids
        self._delta_sizes.append(count := len(token_ids))
        self._size_bytes += _TOKEN_BYTES * count
        if self._size_bytes > MAX_JOURNAL_BYTES:
            self._token_ids, self._delta_sizes, self._details = [], [], []
            self.give_up()

    def note(self, **fields: int) -> None:
        self._news.update(fields)

    def count_event(self) -> bool:
        """Counts one event of the answer, and returns whether the caller has yet to see it."""
        self._events += 1
        return self._events > self._delivered

    def gather(self) -> bool:
        """Brings the record of an unstreamed answer up to date, and returns whether it has news."""
        for source in self.sources if self.can_continue else ():
            source()
        return bool(self.sources and self._delta_sizes)

    def flush(self, journal: pb.Journal) -> None:
        """Moves the news into an event."""
        journal.delivered = self._events
        if (count := len(self._delta_sizes)) != 1 and self._events and self.can_continue:
            journal.seams.extend(range(self._flushed, self._flushed + count + 1))
        if count:
            journal.token_ids.extend(self._token_ids)
            journal.delta_sizes.extend(self._delta_sizes)
            self._token_ids, self._delta_sizes = [], []
            self._flushed += count
            if self._details:
                journal.details.extend(self._details)
                self._details = []
        while self._news:
            setattr(journal, *self._news.popitem())
        while self._new_versions:
            journal.weight_versions.append(self._new_versions.pop(0))
