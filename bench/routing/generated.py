"""Seeded traffic of the kinds that the public traces lack."""

import random
from itertools import count

from dpmesh._simulator.traffic import BLOCK_TOKENS, Arrival, Traffic, pieces


def agents(requests: int = 3000, seed: int = 1) -> Traffic:
    """Sessions of 3 to 12 turns on one 8k-token system prompt. Each turn adds a tool's result."""
    rng, fresh = random.Random(seed), count(16)
    turns: list[Arrival] = []
    start_s = 0.0
    while len(turns) < 2 * requests:
        at_s = start_s = start_s + rng.expovariate(1 / 7.5)
        blocks, tokens = list(range(16)), 16 * BLOCK_TOKENS
        for _ in range(rng.randint(3, 12)):
            tokens += _lognormal(rng, 1000, 0.9, 12_000)
            blocks += [next(fresh) for _ in range(tokens // BLOCK_TOKENS - len(blocks))]
            output = _lognormal(rng, 150, 0.7, 1500)
            turns.append(Arrival(at_s, tokens, output, pieces(blocks, tokens, BLOCK_TOKENS)))
            tokens += output
            at_s += 100 + rng.expovariate(1 / 150)
    return Traffic(sorted(turns, key=lambda request: request.at_s)[:requests])


def reasoning(requests: int = 3000, seed: int = 2) -> Traffic:
    """Short questions and answers of thousands of tokens, so that the KV cache is the limit."""
    return _poisson(random.Random(seed), requests, prompt=(600, 0.8, 8000), output=(4000, 0.7, 30_000))


def chat(requests: int = 4000, seed: int = 3) -> Traffic:
    """Single turns with nothing in common."""
    return _poisson(random.Random(seed), requests, prompt=(1500, 1.0, 30_000), output=(200, 0.7, 2000))


def one_size(requests: int = 3000, seed: int = 4) -> Traffic:
    """What load generators send: every prompt has one length, and so has every answer."""
    return _poisson(random.Random(seed), requests, prompt=(2000, 0, 2000), output=(100, 0, 100))


def _poisson(
    rng: random.Random, requests: int, prompt: tuple[int, float, int], output: tuple[int, float, int]
) -> Traffic:
    at_s, found = 0.0, []
    for _ in range(requests):
        found.append(Arrival(at_s, _lognormal(rng, *prompt), _lognormal(rng, *output)))
        at_s += rng.expovariate(1)
    return Traffic(found)


def _lognormal(rng: random.Random, median: int, sigma: float, most: int) -> int:
    return max(1, min(most, round(median * rng.lognormvariate(0, sigma))))
