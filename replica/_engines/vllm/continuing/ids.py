"""Makes the random ids in an answer follow from its journal, so that a replay gives the same ones.

The Responses API repeats an item's id in each of its events, and in the last event again.
"""

import secrets
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from hashlib import blake2s
from types import SimpleNamespace

import vllm.utils

from dpmesh.replica._engines.journal import Journal


class AnswerIds:
    """One answer's ids. Each function that makes any has its own series, whatever the others do."""

    def __init__(self, journal: Journal) -> None:
        self._seed = journal.earlier.id_seed or secrets.randbits(64)
        self._made = Counter[str]()
        journal.note(id_seed=self._seed)

    def next(self, maker: str) -> uuid.UUID:
        self._made[maker] += 1
        return uuid.UUID(bytes=blake2s(f"{self._seed} {maker} {self._made[maker]}".encode()).digest()[:16])


def take_over(current: Callable[[], AnswerIds | None]) -> None:
    """vLLM's modules each import `random_uuid` by name, so this replaces what that function draws on."""

    def uuid4() -> uuid.UUID:
        ids = current()
        return ids.next(sys._getframe(2).f_code.co_qualname) if ids else uuid.uuid4()

    vllm.utils.uuid = SimpleNamespace(**{**vars(uuid), "uuid4": uuid4})
