"""Seeded conversations, hashed as finely as the shim hashes them."""

import random
from collections.abc import Iterator
from itertools import count

from dpmesh._simulator.fleet import SimRequest
from dpmesh.v1.scheduler_pb2 import AssignRequest

MODEL = "model"
_PIECE_TOKENS = 64
_SYSTEM_PROMPTS, _SYSTEM_PIECES = 20, 8
_ids = count(1)


def turns(seed: int, output_tokens: int, most: int = 5) -> Iterator[tuple[SimRequest, AssignRequest]]:
    """One user's chats of a few turns, each on one of 20 system prompts. A turn adds about 400 tokens."""
    rng = random.Random(seed)
    while True:
        first = rng.randrange(_SYSTEM_PROMPTS) * _SYSTEM_PIECES
        hashes = list(range(first, first + _SYSTEM_PIECES))
        parts = [(first, _SYSTEM_PIECES * _PIECE_TOKENS)]  # the engine needs no finer cut than the turns
        for _ in range(rng.randint(1, most)):
            new, start = rng.randint(1, 12), rng.getrandbits(63)
            hashes += range(start, start + new)
            parts = [*parts, (start, new * _PIECE_TOKENS)]
            tokens = len(hashes) * _PIECE_TOKENS
            job = SimRequest(
                tokens, rng.randint(output_tokens // 2, output_tokens * 3 // 2), parts, id=next(_ids)
            )
            demand = {
                "prompt_tokens": tokens,
                "prefix_hashes": hashes,
                "prefix_ends": range(_PIECE_TOKENS, tokens + 1, _PIECE_TOKENS),
            }
            yield job, AssignRequest(id=job.id, model=MODEL, demand=demand, request_id=f"{job.id:032x}")
