"""Times one replica on prompts and batches of growing size, and fits the simulator's constants to them.

Each series ends where the engine gets slow, so the time taken is much the same on any hardware.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from statistics import median

from dpmesh._simulator.mesh import HOP_S
from dpmesh._simulator.profile import Profile, fit
from dpmesh._tasks import first_of
from dpmesh._verify.check import CannotRun
from dpmesh._verify.completions import Completions, GreedyAnswer, all_of, unseen_prompt
from dpmesh.v1.fleet_pb2 import Capacity, Load

_SHORTEST_WORDS = 16
_LONGEST_PREFILL_S = 1.5  # of one prompt, or of all the prompts of a batch
_REPEATS = 3
_FEWEST_BATCHES = 2
_BATCHES = (1, 2, 4, 8, 16, 32, 64)  # with more, this process would set the pace
_WINDOW_S, _WINDOW_STEPS = 1.0, 16
_MOST_OUTPUT_TOKENS = 1024
_Sample = tuple[list[float], float]  # the amounts of each kind of work in StepTime, and their microseconds


class Profiler:
    """`idle_load` waits until the replica has nothing to do, and gives its counters."""

    def __init__(
        self, server: Completions, capacity: Capacity, idle_load: Callable[[], Awaitable[Load]]
    ) -> None:
        self._server, self._capacity, self._idle_load = server, capacity, idle_load
        self._steps: list[_Sample] = []
        self._fronts: list[_Sample] = []

    async def run(self) -> tuple[Profile, float]:
        """Also gives the fit's largest error, as a share of that sample's time."""
        capacity, words = self._capacity, _SHORTEST_WORDS
        longest = min(capacity.max_model_len, capacity.kv_tokens) // 2
        if longest < 4 * words:
            raise CannotRun("the engine's context or its KV cache is too small to time")
        while (took_s := await self._time_prefill(words)) < _LONGEST_PREFILL_S and 2 * words <= longest:
            words *= 2
        prefills = len(self._steps)
        budget = min(2 * words * max(1, _LONGEST_PREFILL_S / took_s), capacity.kv_tokens / 2)
        for batch in (size for size in _BATCHES if size <= capacity.max_num_seqs):
            contexts = {_SHORTEST_WORDS, min(words, int(budget / batch))} if batch in (1, 4, 16) else ()
            for context in contexts or [_SHORTEST_WORDS]:
                if _SHORTEST_WORDS <= context <= budget / batch:
                    await self._time_decoding(batch, context)
        if len(self._steps) < prefills + _FEWEST_BATCHES:
            raise CannotRun("streams came in too few chunks to time, as with a large --stream-interval")
        step_costs, error = fit(self._steps)
        request_us, request_token_us = fit(self._fronts)[0] if self._fronts else (0, 0)
        # The simulator adds the hops between client, scheduler and replica itself.
        costs = [*step_costs, max(0, request_us - 3e6 * HOP_S), request_token_us]
        base_us, token_us, pair_us, decode_us, context_us, *front = (float(f"{cost:.4g}") for cost in costs)
        profile = Profile(
            max(100, base_us),
            token_us,
            pair_us,
            decode_us,
            context_us,
            front[0],
            front[1],
            capacity.max_num_seqs,
            capacity.max_num_batched_tokens,
            capacity.kv_tokens,
            _block_tokens(capacity),
            capacity.async_scheduling,
            await self._caches(words),
        )
        return profile, error

    async def _time_prefill(self, words: int) -> float:
        """The engine's own clock tells its steps from the rest of the TTFT."""
        trials = []
        for _ in range(_REPEATS):
            before = await self._idle_load()
            answer = await self._server.stream(GreedyAnswer(unseen_prompt(words), 1))
            while (after := await self._idle_load()).served == before.served:
                pass
            trials.append((max(0, after.busy_s - before.busy_s) or answer.ttft_s, answer.ttft_s))
        busy_s, tokens = median(busy_s for busy_s, _ in trials), answer.prompt_tokens
        steps = math.ceil(tokens / self._capacity.max_num_batched_tokens)
        self._steps.append(([steps, tokens, tokens**2 / 2, 0, 0], 1e6 * busy_s))
        if (front_s := median(ttft_s - busy_s for busy_s, ttft_s in trials)) > 0:
            self._fronts.append(([1, tokens], 1e6 * front_s))
        return busy_s

    async def _time_decoding(self, batch: int, words: int) -> None:
        """Counts tokens from when every stream has begun, until the window or a stream ends."""
        capacity = self._capacity
        room = min(capacity.max_model_len, capacity.kv_tokens // batch) - words - _SHORTEST_WORDS
        answers = [GreedyAnswer(unseen_prompt(words), min(room, _MOST_OUTPUT_TOKENS)) for _ in range(batch)]
        marks: list[tuple[float, int]] = []  # at each of the last stream's chunks: the time, and its tokens
        enough = asyncio.Event()

        def note(answer: GreedyAnswer) -> None:
            if len(answer.tokens) == answer.max_tokens:
                enough.set()
            elif (
                answer is answers[-1]
                and not enough.is_set()
                and (marks or all(a.tokens[2:] for a in answers))
            ):
                marks.append((time.monotonic(), len(answer.tokens)))
                if marks[-1][0] > marks[0][0] + _WINDOW_S and len(marks) > _WINDOW_STEPS:
                    enough.set()

        async def stream_all() -> bool:
            return bool(await all_of(self._server.stream(answer, note) for answer in answers))

        if room <= _WINDOW_STEPS:
            return
        await self._idle_load()
        await first_of(stream_all(), enough.wait())
        if len(marks) > _WINDOW_STEPS:
            (began, first), (ended, last) = marks[0], marks[-1]
            context = sum(words + len(answer.tokens) - (last - first) / 2 for answer in answers)
            self._steps.append(([1, 0, 0, batch, context], 1e6 * (ended - began) / (last - first)))

    async def _caches(self, words: int) -> bool:
        prompt, before = unseen_prompt(words), await self._idle_load()
        for _ in range(2):
            await self._server.stream(GreedyAnswer(prompt, 1))
        while (after := await self._idle_load()).served < before.served + 2:
            pass
        return after.cached_tokens > before.cached_tokens


def _block_tokens(capacity: Capacity) -> int:
    """vLLM counts its one block of padding among its tokens, and not among its usable blocks."""
    blocks = capacity.total_blocks + bool(capacity.kv_tokens % capacity.total_blocks)
    return max(1, round(capacity.kv_tokens / blocks))
