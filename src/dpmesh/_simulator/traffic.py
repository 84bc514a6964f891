"""Holds the requests to replay, and spaces them out at any rate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # the units of a timestamp
BLOCK_TOKENS = 512  # what one of a Mooncake trace's hash ids stands for


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request of a trace: when it comes, its sizes, and the pieces of its prefix."""

    at_s: float
    prompt_tokens: int
    output_tokens: int
    pieces: Sequence[tuple[int, int]] = ()  # a key for the prefix so far, and the piece's own tokens


def pieces(block_ids: Sequence[int], prompt_tokens: int, block_tokens: int) -> list[tuple[int, int]]:
    key, found = 0, []
    for block_id, start in zip(block_ids, range(0, prompt_tokens, block_tokens), strict=False):
        tokens = min(block_tokens, prompt_tokens - start)
        key = hash((key, block_id, tokens)) % 2**64
        found.append((key, tokens))
    return found


@dataclass(frozen=True)
class Traffic:
    """The requests of a trace in order of arrival, from time zero."""

    requests: Sequence[Arrival]

    @cached_property
    def rate_rps(self) -> float:
        """Infinite if all arrive at once."""
        span_s = self.requests[-1].at_s
        return len(self.requests) / span_s if span_s else float("inf")

    def in_whole_blocks(self, block_tokens: int) -> "Traffic":
        """Cuts each prefix back to the end of a KV block, which is all that an engine can reuse."""

        def cut(request: Arrival) -> Arrival:
            ends = accumulate(tokens for _, tokens in request.pieces)
            sizes = (end - start for start, end in pairwise([0, *(end - end % block_tokens for end in ends)]))
            kept = [(key, size) for (key, _), size in zip(request.pieces, sizes, strict=True) if size]
            return replace(request, pieces=kept)

        return Traffic(list(map(cut, self.requests))) if block_tokens > 1 else self

    def paced(self, rate_rps: float, laps: int = 1) -> Iterator[Arrival]:
        """Yields the requests with every gap scaled alike. No lap shares a prefix with another."""
        span_s = self.requests[-1].at_s
        stretch = self.rate_rps / rate_rps if span_s else 0
        period_s = (len(self.requests) + 1) / rate_rps
        for lap in range(laps):
            for each in self.requests:
                fresh = [(key ^ lap, tokens) for key, tokens in each.pieces] if lap else each.pieces
                yield Arrival(
                    each.at_s * stretch + lap * period_s, each.prompt_tokens, each.output_tokens, fresh
                )
