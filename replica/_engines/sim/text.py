"""Tokenizes and samples for the sim engine. Its output tokenizes back to the same ids."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

from dpmesh.v1.inference_pb2 import GenerateRequest, Logprob, TokenLogprobs

NATURAL_END_TOKENS = 64  # where an answer without max_tokens stops
_PIECE = re.compile(r" ?\w{1,8}| ?\S|\s")
_WORDS = (
    "the a of and to in on by with over under near far old new small great quiet bright cold warm river "
    "harbor bridge lantern garden engine signal window meadow stone cloud north winter paper runs waits "
    "turns holds finds builds carries opens follows slowly often again here café naïve 海 山 🌊 🚂"
)


def tokenize(text: str) -> list[int]:
    return [crc32(piece.encode()) >> 1 for piece in _PIECE.findall(text)]


def prompt_text(request: GenerateRequest) -> str:
    turns = "".join(f"{message.role}: {message.content}\n" for message in request.chat.messages)
    return f"{turns}assistant:" if turns else request.text


def prompt_ids(request: GenerateRequest) -> list[int]:
    return list(request.token_ids.ids) or tokenize(prompt_text(request))


VOCABULARY = [(tokenize(f" {word}")[0], f" {word}") for word in _WORDS.split()]
TEXTS = dict(VOCABULARY)
_PLACES = {token_id: place for place, token_id in enumerate(TEXTS)}


def _fold(state: int, token_id: int) -> int:
    return (state ^ token_id) * 0x9E3779B97F4A7C15 % (2**61 - 1)


def blocks(prompt: Sequence[int], size: int, salt: int) -> list[tuple[int, int]]:
    """The blocks that may be cached, each keyed by all tokens up to its end. The last token never is."""
    key, found = salt, []
    for end in range(size, len(prompt), size):
        key = hash((key, *prompt[end - size : end]))
        found.append((key, size))
    return found


@dataclass(frozen=True, slots=True)
class Token:
    """A sampled token, from which made-up logprobs follow."""

    id: int
    text: str
    rank: int
    likeliest: int  # the index in VOCABULARY of rank 1

    def logprobs(self, top: int) -> TokenLogprobs:
        return TokenLogprobs(sampled=self._ranked(self.rank), top=map(self._ranked, range(1, top + 1)))

    def _ranked(self, rank: int) -> Logprob:
        token_id, text = VOCABULARY[(self.likeliest + rank - 1) % len(VOCABULARY)]
        return Logprob(token_id=token_id, text=text, logprob=-0.7 * rank, rank=rank)


class Sampler:
    """Makes up tokens. Without `rng` it is greedy: each is a hash of the weights and the tokens before it."""

    def __init__(self, prompt: Sequence[int], weights: int, rng: random.Random | None) -> None:
        self._rng = rng
        self.use(prompt, weights)

    def use(self, prompt: Sequence[int], weights: int) -> None:
        self._state = _fold(1, weights)
        for token_id in prompt:
            self._state = _fold(self._state, token_id)

    def next(self, known_id: int | None = None) -> Token:
        """`known_id` is the token that another replica sampled here."""
        likeliest = (self._state >> 8) % len(VOCABULARY)
        rank = self._rng.randint(1, len(VOCABULARY)) if self._rng else 1
        if known_id is not None:
            rank = (_PLACES[known_id] - likeliest) % len(VOCABULARY) + 1
        token_id, text = VOCABULARY[(likeliest + rank - 1) % len(VOCABULARY)]
        self._state = _fold(self._state, token_id)
        return Token(token_id, text, rank, likeliest)


class StopFilter:
    """Cuts text at the first stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._keep = max(map(len, stops), default=1) - 1
        self._held = ""

    def feed(self, piece: str, *, last: bool) -> tuple[str, str | None]:
        """The text to send, and the stop string that matched."""
        text = self._held + piece
        if matches := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            at, stop = min(matches)
            return text[:at], stop
        cut = len(text) if last else max(0, len(text) - self._keep)
        self._held = text[cut:]
        return text[:cut], None
