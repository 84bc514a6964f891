"""Cuts a wide request, which has many prompts or a large `n`, into slices for several replicas to run."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

from dpmesh import _bodies, _requests
from dpmesh._routes import ROUTES, HttpRoute
from dpmesh.client._calls.demand import Naming, demand_of_generate, demand_of_http
from dpmesh.client._calls.prompts import as_list
from dpmesh.v1.replica_pb2 import Start

MAX_SLICES = 32
MAX_SLICED_BYTES = 16 << 20  # in all the slices of one request
MAX_PROMPTS = 1024  # vLLM refuses a longer list of completions' prompts, and must see it whole to do so
_ENOUGH_SEQUENCES = 16  # a slice with fewer hardly lengthens an engine's step,
_ENOUGH_SHARE = 4  # unless it takes one of so many of a replica's slots,
_ENOUGH_PROMPT_TOKENS = 2048  # or has this much of its own to prefill
_FREE_PROMPT_TOKENS = 256  # repeating these costs about one step
_USUAL_OUTPUT_TOKENS = 256  # a higher limit says little about an answer's length
# With these, the sequences depend on each other, or the reply has no index for each.
_WHOLE_ONLY = ("use_beam_search", "best_of", "prompt_embeds")


class Slice(NamedTuple):
    """Some of a request's prompts, each with some of its `n` choices."""

    prompts: range
    choices: range
    n: int  # of the whole request

    def whole_index(self, own: int) -> int:
        """The whole reply's index for one of this slice's. vLLM counts through a prompt's choices first."""
        prompt, choice = divmod(own, len(self.choices))
        return self.prompts[prompt] * self.n + self.choices[choice]


@dataclass(frozen=True)
class Width:
    """What decides how a request is best cut."""

    prompts: int
    n: int
    seed: object
    shared_tokens: int  # at the start of every prompt
    own_tokens: float  # in each prompt after those, on average
    output_tokens: int
    prompt_bytes: int  # of the request, which each range of choices repeats
    other_bytes: int  # which every slice repeats

    def slices(self, most: int, slots: int) -> list[Slice]:
        """The grid whose largest slice has the least work, among those that pay. Empty if none does."""
        # Each slice keeps two choices, since vLLM refuses some requests only when `n` is above 1.
        most_columns = max(1, self.n // 2) if self._can_shift_seed() else 1
        grids = [
            (rows, columns)
            for rows in range(1, min(most, self.prompts) + 1)
            for columns in range(1, min(most // rows, most_columns) + 1)
            if rows * columns > 1 and self._pays(rows, columns, slots)
        ]
        if not grids:
            return []
        rows, columns = min(grids, key=lambda grid: (self._largest_tokens(*grid), grid[1]))
        cells = product(_ranges(self.prompts, rows), _ranges(self.n, columns))
        return [Slice(prompts, choices, self.n) for prompts, choices in cells]

    def _can_shift_seed(self) -> bool:
        """vLLM gives each choice the seed plus its index, and reads a request's seed of -1 as none."""
        if type(self.seed) is not int:
            return self.seed is None
        return -1 <= self.seed <= 2**63 - self.n or self.seed < -self.n

    def _pays(self, rows: int, columns: int, slots: int) -> bool:
        """Whether even the smallest slice matters to a replica, and does more work than it repeats."""
        prompts = self.prompts // rows
        sequences, own_tokens = prompts * (self.n // columns), prompts * self.own_tokens
        new_tokens = own_tokens if columns == 1 else 0
        repeated_tokens = self.shared_tokens + own_tokens - new_tokens
        enough = min(_ENOUGH_SEQUENCES, slots / _ENOUGH_SHARE)
        return (
            (sequences >= enough or new_tokens >= _ENOUGH_PROMPT_TOKENS)
            and repeated_tokens <= _FREE_PROMPT_TOKENS + new_tokens + sequences * self.output_tokens
            and columns * (self.prompt_bytes + rows * self.other_bytes) <= MAX_SLICED_BYTES
        )

    def _largest_tokens(self, rows: int, columns: int) -> float:
        return -(-self.prompts // rows) * (self.own_tokens + -(-self.n // columns) * self.output_tokens)

    def seed_of(self, piece: Slice) -> int | None:
        """None if the request's own will do."""
        return self.seed + piece.choices.start if type(self.seed) is int and self.seed != -1 else None


def _ranges(count: int, pieces: int) -> list[range]:
    return [range(*ends) for ends in pairwise(count * cut // pieces for cut in range(pieces + 1))]


def cut(start: Start, replicas: int, slots: int, naming: Naming) -> dict[Slice, Start]:
    """The slices in the order of their first indexes, or none if the request is better left whole."""
    most = min(replicas, MAX_SLICES)
    if most < 2 or start.ByteSize() > MAX_SLICED_BYTES:
        return {}
    if start.HasField("generate"):
        return _cut_typed(start, most, slots, naming)
    route = ROUTES.get(start.http.path)
    return _cut_http(route, start, most, slots, naming) if route and route.results else {}


def _cut_typed(start: Start, most: int, slots: int, naming: Naming) -> dict[Slice, Start]:
    sampling, starts = start.generate.sampling, {}
    seed = sampling.seed if sampling.HasField("seed") else None
    tokens = start.demand.prompt_tokens
    width = Width(1, sampling.n, seed, tokens, 0, _output_tokens(start), 0, start.ByteSize())
    for piece in width.slices(most, slots):
        own = starts[piece] = Start(request_id=start.request_id, trace_context=start.trace_context)
        own.generate.CopyFrom(start.generate)
        own.generate.sampling.n = len(piece.choices)
        if (seed := width.seed_of(piece)) is not None:
            own.generate.sampling.seed = seed
        own.demand.CopyFrom(demand_of_generate(own.generate, naming))
    return starts


def _cut_http(route: HttpRoute, start: Start, most: int, slots: int, naming: Naming) -> dict[Slice, Start]:
    fields, starts = json.loads(start.http.body), {}
    prompts = as_list(fields.get(route.prompts[0])) if route.prompts else [None]
    if not (width := _width(route, start, fields, prompts)):
        return {}
    for piece in width.slices(most, slots):
        changed = dict(fields)
        if len(piece.prompts) < width.prompts:
            changed[route.prompts[0]] = prompts[piece.prompts.start : piece.prompts.stop]
        if len(piece.choices) < width.n:
            changed["n"] = len(piece.choices)
            if (seed := width.seed_of(piece)) is not None:
                changed["seed"] = seed
        own = starts[piece] = Start(request_id=start.request_id, trace_context=start.trace_context)
        own.http.CopyFrom(start.http)
        own.http.body = _bodies.to_json(changed)
        own.demand.CopyFrom(demand_of_http(route, changed, naming)[1])
    return starts


def _width(route: HttpRoute, start: Start, fields: dict[str, Any], prompts: Sequence[Any]) -> Width | None:
    """None for a request whose slices would not add up to the same reply, or to the same refusal."""
    n = 1 if fields.get("n") is None else fields["n"]
    if not prompts or type(n) is not int or n < 1 or any(map(fields.get, _WHOLE_ONLY)):
        return None
    if route.generates and len(prompts) > MAX_PROMPTS:
        return None
    if not route.generates and (n > 1 or fields.get("encoding_format") not in (None, "float", "base64")):
        return None
    tokens, size_bytes = start.demand.prompt_tokens, start.ByteSize()
    seed, output_tokens = fields.get("seed"), _output_tokens(start)
    if len(prompts) == 1:
        return Width(1, n, seed, tokens, 0, output_tokens, 0, size_bytes)
    if all(type(prompt) is str for prompt in prompts):
        shared = _requests.estimate_tokens(len(prompts[0][: _common_length(prompts)].encode()))
    elif all(type(prompt) is list and set(map(type, prompt)) == {int} for prompt in prompts):
        shared = _common_length(prompts)
    else:
        return None
    others = {name: value for name, value in fields.items() if name != route.prompts[0]}
    other_bytes = size_bytes - len(start.http.body) + len(_bodies.to_json(others))
    own = max(0, tokens / len(prompts) - shared)
    return Width(len(prompts), n, seed, shared, own, output_tokens, size_bytes - other_bytes, other_bytes)


def _common_length(prompts: Sequence[Any]) -> int:
    least, greatest = min(prompts), max(prompts)  # whatever these two begin with, all do
    return bisect_left(range(len(least)), True, key=lambda at: least[: at + 1] != greatest[: at + 1])


def _output_tokens(start: Start) -> int:
    return min(start.demand.max_output_tokens or _USUAL_OUTPUT_TOKENS, _USUAL_OUTPUT_TOKENS)
