"""Works out a server's load from the requests sent to it and from its metrics, with no network or clock.

A reply does not say how large its prompt was, or how much was cached, and an unstreamed one does not show its
first token. The server's counters do, for all requests together. So each reading is shared out among the
requests that have had a first token since the reading before.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dpmesh.replica._engines.attached.readings import ServerReading
from dpmesh.v1.fleet_pb2 import Load

# The scheduler learns speeds from counters that cover whole prompts, so they wait this long for one to end.
HOLD_LIMIT_S = 2.0
_SCALE_MEMORY = 0.95
_LEAST_SCALE = 0.125  # a reading that gives fewer tokens for each one estimated was taken in mid-update


@dataclass(eq=False, slots=True)
class Flight:
    """One request that is open on the server. Its sizes are estimates until it has `begun`."""

    prompt_tokens: int
    sequences: int
    cached_tokens: int
    shows_tokens: bool  # its reply begins when its first token is out
    seen_at: float = math.inf  # when its reply showed that it had a token
    first_tokens: int = 0  # of its sequences, by the server's count
    begun: bool = False
    answered: bool = False


class Ledger:
    """Counts this replica's own requests exactly, and takes the rest of the load from the last reading."""

    def __init__(self, reading: ServerReading, now: float) -> None:
        self._first = self._last = reading
        self._prefilling: dict[Flight, None] = {}  # in order of arrival
        self._sequences = self._unanswered = 0
        self._most_sequences = 0  # since the last reading
        self._others = reading.running + reading.waiting  # sequences of callers that go around the mesh
        self._estimated_tokens = self._true_tokens = 1.0
        self._counters = Load()
        self._silent_steps = 0
        self._busy_s, self._clocked_at = 0.0, now  # not yet in the counters
        self._torn = False  # the counters were last moved in the middle of a prompt

    @property
    def is_busy(self) -> bool:
        return bool(self._sequences or self._last.running or self._last.waiting or self._last.kv_usage)

    @property
    def awaits_reading(self) -> bool:
        """Whether only a reading can tell of some request's first token, or of its size."""
        return any(flight.seen_at < math.inf or not flight.shows_tokens for flight in self._prefilling)

    def open(self, flight: Flight, now: float) -> None:
        self._clock(now)
        self._prefilling[flight] = None
        self._sequences += flight.sequences
        self._unanswered += 1
        self._most_sequences = max(self._most_sequences, self._sequences)

    def answered(self, flight: Flight, now: float) -> None:
        """The server has finished with it. It counts as load until it is closed."""
        self._clock(now)
        self._unanswered -= not flight.answered
        flight.answered = True

    def close(self, flight: Flight, now: float) -> None:
        self.answered(flight, now)
        self._prefilling.pop(flight, None)
        self._sequences -= flight.sequences

    def load(self) -> Load:
        load = Load()
        load.CopyFrom(self._counters)
        load.queued_tokens = sum(self._scaled(flight) for flight in self._prefilling)
        load.waiting = sum(flight.sequences for flight in self._prefilling)
        load.running = self._sequences - load.waiting + self._others
        load.free_blocks = round(self._first.total_blocks * (1 - self._last.kv_usage))
        return load

    def follows(self, reading: ServerReading) -> bool:
        """False if the counters have fallen, so that this is another start of the server."""
        names = ("steps", "first_tokens", "prompt_tokens", "cached_tokens", "decoded_tokens")
        return all(getattr(reading, name) >= getattr(self._last, name) for name in names)

    def hear(self, reading: ServerReading, asked_at: float, now: float) -> list[Flight]:
        """Returns the requests that have now begun, with their sizes put right."""
        self._clock(now)
        before, self._last = self._last, reading
        self._others = max(0, reading.running + reading.waiting - self._most_sequences)
        self._most_sequences = self._sequences
        first_tokens = reading.first_tokens - before.first_tokens
        begun = self._take_begun(first_tokens, asked_at)
        prompt_tokens = reading.prompt_tokens - before.prompt_tokens
        estimate = sum(flight.prompt_tokens for flight in begun)
        if (
            first_tokens == sum(flight.sequences for flight in begun)
            and 0 < _LEAST_SCALE * estimate <= prompt_tokens
            and all(flight.seen_at <= asked_at or not flight.shows_tokens for flight in begun)
        ):
            self._share_out(begun, prompt_tokens, reading.cached_tokens - before.cached_tokens)
        else:  # other callers' prompts are in the counters too
            for flight in begun:
                flight.prompt_tokens = self._scaled(flight)
        for flight in begun:
            flight.cached_tokens = min(flight.cached_tokens, flight.prompt_tokens - 1)
        # A step that only computes part of a prompt is not counted, but it takes KV blocks.
        self._silent_steps += reading.steps == before.steps and reading.kv_usage > before.kv_usage
        self._move_counters(mid_prompt=bool(self._prefilling) and not first_tokens)
        return begun

    def _take_begun(self, first_tokens: int, asked_at: float) -> list[Flight]:
        """The first tokens that no reply accounts for go to the oldest requests that cannot show theirs."""
        seen = [flight for flight in self._prefilling if flight.seen_at < math.inf]
        unseen = [flight for flight in self._prefilling if flight.seen_at == math.inf]
        for flight in sorted(seen, key=lambda flight: flight.seen_at) + unseen:
            if flight.seen_at < math.inf or not flight.shows_tokens:
                share = min(first_tokens, flight.sequences - flight.first_tokens)
                flight.first_tokens += share
                first_tokens -= share
                flight.begun = flight.seen_at <= asked_at or flight.first_tokens == flight.sequences
        begun = [flight for flight in self._prefilling if flight.begun]
        for flight in begun:
            del self._prefilling[flight]
        return begun

    def _share_out(self, begun: Sequence[Flight], prompt_tokens: int, cached_tokens: int) -> None:
        estimate = sum(flight.prompt_tokens for flight in begun)
        expected = sum(flight.cached_tokens for flight in begun)
        if all(flight.sequences == 1 for flight in begun):  # the server counts a prompt once for each of n
            self._estimated_tokens = _SCALE_MEMORY * self._estimated_tokens + estimate
            self._true_tokens = _SCALE_MEMORY * self._true_tokens + prompt_tokens
        for flight in begun:
            share = flight.prompt_tokens / estimate
            cached_share = flight.cached_tokens / expected if expected else share
            flight.prompt_tokens = max(1, round(share * prompt_tokens / flight.sequences))
            flight.cached_tokens = round(cached_share * cached_tokens / flight.sequences)

    def _scaled(self, flight: Flight) -> int:
        return max(1, min(2**31, round(flight.prompt_tokens * self._true_tokens / self._estimated_tokens)))

    def _move_counters(self, *, mid_prompt: bool) -> None:
        counters, first, last = self._counters, self._first, self._last
        steps = last.steps - first.steps + self._silent_steps
        counters.cached_tokens = last.cached_tokens - first.cached_tokens
        if steps == counters.steps:
            if not self.is_busy:
                self._busy_s = 0.0  # it went on requests that were refused or cancelled
        elif not mid_prompt or self._busy_s >= HOLD_LIMIT_S:
            computed_tokens = last.prompt_tokens - first.prompt_tokens - counters.cached_tokens
            counters.steps = steps
            counters.prefilled_tokens = max(counters.prefilled_tokens, computed_tokens)
            counters.decoded_tokens = last.decoded_tokens - first.decoded_tokens
            if not mid_prompt and not self._torn:  # the scheduler learns nothing from steps without a time
                counters.busy_s += self._busy_s
            self._busy_s, self._torn = 0.0, mid_prompt

    def _clock(self, now: float) -> None:
        if self._unanswered or self._others:
            self._busy_s += now - self._clocked_at
        self._clocked_at = now
