"""Orders requests within a bounded window: those that share a prefix together, and the long ones first."""

import json
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar
from zlib import crc32

WINDOW_REQUESTS = 16_384
_FIRST_CUT_BYTES = 256  # each later cut is a quarter further on
_HALF_IN_CUTS = 3
LANES = 16
_BYTES_PER_STEP = 1200  # of a prompt, prefilled in about the time of one output token
_UNLIMITED_TOKENS = 4096  # stands for an output that has no limit
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "prompt", "input")

K = TypeVar("K")


@dataclass(frozen=True, slots=True)
class Outline(Generic[K]):
    """The little that ordering needs to know of a request, so that memory does not depend on the prompts."""

    key: K
    prefixes: Sequence[int]  # hashes of ever longer starts of the prompt
    steps: float  # roughly how long it will run


def outline(key: K, body: Mapping[str, Any]) -> Outline[K]:
    parts = filter(None, map(body.get, _PROMPT_FIELDS))
    text = "".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    prompt = memoryview(text.encode(errors="replace"))
    prefixes, state, start, end = array("I"), 0, 0, _FIRST_CUT_BYTES
    while end <= len(prompt):
        state = crc32(prompt[start:end], state)
        prefixes.append(state)
        start, end = end, end * 5 // 4
    limit = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    tokens = limit if isinstance(limit, int) and 0 < limit < 2**32 else _UNLIMITED_TOKENS
    return Outline(key, prefixes, tokens + len(prompt) / _BYTES_PER_STEP)


def ordered(outlines: Iterable[Outline[K]], count: int, window: int = WINDOW_REQUESTS) -> Iterator[K]:
    """The keys of about `count` outlines. It reads one ahead for each that it gives, so it never stalls."""
    windows = -(-count // window) or 1
    size = -(-count // windows) or 1  # all alike, since a short last window could hold the longest request
    unread = iter(outlines)
    current = list(islice(unread, size))
    while current:
        following: list[Outline[K]] = []
        for each in _interleaved(_families(_arranged(current, 0))):
            yield each.key
            following += islice(unread, 1)
        current = following


def _arranged(outlines: list[Outline[K]], depth: int) -> Iterator[Outline[K]]:
    """Walks the tree of prefixes, taking at each fork the branch with the longest request first."""
    branches: dict[int, list[Outline[K]]] = {}
    for position, each in enumerate(outlines):
        name = each.prefixes[depth] if depth < len(each.prefixes) else -1 - position
        branches.setdefault(name, []).append(each)
    for branch in sorted(branches.values(), key=lambda branch: -max(each.steps for each in branch)):
        yield from branch if len(branch) == 1 else _arranged(branch, depth + 1)


def _families(outlines: Iterable[Outline[K]]) -> Iterator[deque[Outline[K]]]:
    """Runs in which each request shares about half of its prompt, or more, with the one before it."""
    family: deque[Outline[K]] = deque()
    for each in outlines:
        cut = max(1, len(each.prefixes) - _HALF_IN_CUTS)
        if family and not (each.prefixes and each.prefixes[:cut] == family[-1].prefixes[:cut]):
            yield family
            family = deque()
        family.append(each)
    yield family


def _interleaved(families: Iterator[deque[Outline[K]]]) -> Iterator[Outline[K]]:
    """Sent in one burst, a family would fill its replica, and the scheduler would give the rest to others."""
    lanes = deque(islice(families, LANES))
    while lanes:
        family = lanes.popleft()
        yield family.popleft()
        lanes.extend([family] if family else islice(families, 1))
