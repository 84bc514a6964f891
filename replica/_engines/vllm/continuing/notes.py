"""Writes and reads what a journal must hold of vLLM's output besides its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec  # type: ignore[import-not-found]
from vllm.logprobs import FlatLogprobs, Logprob

# For each position, its candidates: the token, the log-probability, the rank and the text.
Rows = list[list[tuple[int, float, int | None, str | None]]]


class PromptNotes(NamedTuple):
    """What only a prompt's first computation gives."""

    cached_tokens: int | None
    cache_creation_tokens: int | None
    logprobs: Rows | None


@dataclass(slots=True)
class Notes:
    """What a delta holds besides its tokens, as kept in `DeltaDetail.notes`."""

    logprobs: Rows | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    prompt: PromptNotes | None = None  # in a prompt's first delta


encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Notes).decode


def decode(notes: bytes) -> Notes:
    """Raises ValueError for anything but notes."""
    return _decode(notes) if notes else Notes()


def rows_of(logprobs: Any) -> Rows | None:
    if not logprobs:
        return None
    if isinstance(logprobs, FlatLogprobs):  # it may list a token twice, which its dicts would hide
        columns = logprobs.token_ids, logprobs.logprobs, logprobs.ranks, logprobs.decoded_tokens
        entries = list(zip(*map(_plain, columns), strict=True))
        bounds = zip(logprobs.start_indices, logprobs.end_indices, strict=True)
        return [entries[start:end] for start, end in bounds]
    return [[(key, c.logprob, c.rank, c.decoded_token) for key, c in (row or {}).items()] for row in logprobs]


def logprobs_of(rows: Rows, *, flat: bool) -> Any:
    if not flat:
        return [{key: Logprob(*rest) for key, *rest in row} or None for row in rows]
    logprobs = FlatLogprobs()
    for row in rows:
        logprobs.append_fast(*map(list, zip(*row, strict=True))) if row else logprobs.append(None)
    return logprobs


def _plain(column: Any) -> Sequence[Any]:
    return column.tolist() if hasattr(column, "tolist") else list(column)
