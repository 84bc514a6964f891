"""Chooses the one shim that reports the engines' metrics to each scraper, so that a sum counts them once."""

from collections import Counter
from dataclasses import dataclass, field

MAX_SCRAPERS = 1024
MAX_TARGETS = 1024
TURNS_TO_TAKE_OVER = 3  # two scrapers of one kind, which are a pair for safety, take two turns in a row


@dataclass
class _Exporter:
    """The target that reports to one scraper, and how often each other one was scraped since it was."""

    target: int
    turns: Counter[int] = field(default_factory=Counter)


class ScrapeClaims:
    """The first target that a scraper reads keeps the task, until the scraper has gone on without it."""

    def __init__(self) -> None:
        self._claims: dict[int, _Exporter] = {}  # the one heard from longest ago first

    def claim(self, scraper: int, target: int) -> bool:
        held = self._claims.pop(scraper, None) or _Exporter(target)
        if target in held.turns or len(held.turns) < MAX_TARGETS:
            held.turns[target] += 1
        if target == held.target or held.turns[target] >= TURNS_TO_TAKE_OVER:
            held = _Exporter(target)
        self._claims[scraper] = held
        if len(self._claims) > MAX_SCRAPERS:
            del self._claims[next(iter(self._claims))]
        return held.target == target
