"""A profile says how fast one real engine is. `dpctl verify` measures it, and `dpctl simulate` reads it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import fsum
from operator import mul
from pathlib import Path
from typing import Any

from dpmesh._errors import UsageError

VERSION = 1
_MAX_BYTES = 1 << 20
_SWEEPS = 5000


@dataclass(frozen=True)
class Profile:
    """Each field has the name of the flag of `dpctl simulate` that it stands for."""

    base_us: float
    prefill_token_us: float
    prefill_attention_us: float
    decode_us: float
    decode_context_us: float
    request_us: float
    request_token_us: float
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_tokens: int
    kv_block_tokens: int
    async_scheduling: bool
    prefix_caching: bool


def read_profile(path: Path) -> dict[str, Any]:
    """Takes the whole of `dpctl verify -o json`, or only its profile. The values are still unchecked."""
    try:
        with path.open("rb") as file:
            found = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not the JSON that `dpctl verify -o json` prints: {error}") from None
    if isinstance(found, dict) and "profile" in found:
        found = found["profile"]
    if not isinstance(found, dict):
        raise UsageError(f"{path} has no profile; the `profile` check of `dpctl verify` says why")
    if str(version := found.pop("version", VERSION)) != str(VERSION):
        raise UsageError(f"{path} has a profile of version {version!r:.20}, which this dpmesh cannot read")
    if unknown := found.keys() - {field.name for field in fields(Profile)}:
        raise UsageError(f"{path}: a profile has no {min(unknown)!r:.60}")
    return found


def fit(samples: Sequence[tuple[Sequence[float], float]]) -> tuple[list[float], float]:
    """Finds the costs, none below zero, that best turn each sample's amounts of work into its time.

    Errors count in proportion to the time, so that short samples matter too. The largest is returned as well.
    """
    rows = [[amount / time for amount in amounts] for amounts, time in samples]
    columns = list(zip(*rows, strict=True))
    products = [[fsum(map(mul, a, b)) for b in columns] for a in columns]
    sums, costs = list(map(fsum, columns)), [0.0] * len(columns)
    for _ in range(_SWEEPS):  # coordinate descent
        for index, row in enumerate(products):
            if row[index]:
                costs[index] = max(0, costs[index] + (sums[index] - sum(map(mul, row, costs))) / row[index])
    return costs, max(abs(sum(map(mul, row, costs)) - 1) for row in rows)
