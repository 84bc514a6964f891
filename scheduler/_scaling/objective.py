"""Describes the SLO in force for one model, and finds out whether an idle replica could meet it."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, takewhile

from dpmesh._slo import Slo
from dpmesh.scheduler._fleet.pool import Pool
from dpmesh.scheduler._latency.speed import Speed
from dpmesh.v1.fleet_pb2 import SloStatus

_REMEMBERED_PROMPTS = 128
_FEWEST_PROMPTS = 20  # with fewer, one long prompt would decide
_FEWEST_SAMPLES = 4  # of the engine's speed
_JUDGE_INTERVAL_S = 1.0


class Objective:
    """Tries the stated SLO on the sizes of recent prompts, at the speed of the model's faster replicas."""

    def __init__(self) -> None:
        self._stated: Mapping[str, float] = {}
        self.unattainable: dict[str, str] = {}  # why, by the field of `Slo` that asks too much
        self._slo: Slo | None = None  # while a replica runs
        self._prompts = deque[tuple[int, int]](maxlen=_REMEMBERED_PROMPTS)  # tokens, and those cached
        self._sampled_at = self._judged_at = -math.inf

    def look(self, pool: Pool | None, stated: Mapping[str, float], now: float) -> None:
        self._slo = replace(pool.slo, **stated) if pool else None
        if pool:
            self._sample(pool, now)
        if stated != self._stated or now - self._judged_at >= _JUDGE_INTERVAL_S:
            self._stated, self.unattainable, self._judged_at = stated, {}, now
            if pool and self._slo and stated and pool.speed.samples >= _FEWEST_SAMPLES:
                self._judge(
                    self._slo, pool.speed, max(e.load.tokens_per_step for e in pool.endpoints.values())
                )

    def status(self) -> SloStatus:
        slo = self._slo or Slo(**self._stated)
        known = [name for name in ("ttft_s", "tpot_s") if self._slo or name in self._stated]
        return SloStatus(
            **{name: getattr(slo, name) for name in known},
            share=slo.share,
            prefill_factor=slo.prefill_factor,
            stated=sorted(self._stated),
            unattainable=", and ".join(self.unattainable.values()),
        )

    def _sample(self, pool: Pool, now: float) -> None:
        for endpoint in islice(pool.ready, _REMEMBERED_PROMPTS):
            newest_first = islice(reversed(endpoint.load.decoding.values()), _FEWEST_PROMPTS)
            for leased in takewhile(lambda each: each.first_token_at > self._sampled_at, newest_first):
                if not leased.request.batch and leased.request.sequences == 1:
                    self._prompts.append((leased.tokens, min(leased.tokens, leased.found_tokens or 0)))
        self._sampled_at = now

    def _judge(self, slo: Slo, speed: Speed, tokens_per_step: float) -> None:
        """Tries the prompt that the SLO's share just includes, or an empty one until it has seen enough."""
        prompts = self._prompts if len(self._prompts) >= _FEWEST_PROMPTS else [(0, 0)]
        rank = math.ceil(slo.share * len(prompts)) - 1

        def first_token(tokens: int, cached: int) -> tuple[float, float, int]:
            needed_s = speed.base_s + speed.prefill_s(cached, tokens)
            return needed_s - slo.ttft_limit_s(speed.prefill_s(0, tokens)), needed_s, tokens

        late_s, needed_s, tokens = sorted(first_token(*prompt) for prompt in prompts)[rank]
        if late_s > 0:
            self.unattainable["ttft_s"] = _why("a first token", needed_s, tokens, "TTFT", needed_s - late_s)
        tokens = sorted(prompts)[rank][0]
        if (token_s := (speed.base_s + speed.decode_s(1, tokens)) / tokens_per_step) > slo.tpot_s:
            self.unattainable["tpot_s"] = _why("each token", token_s, tokens, "TPOT", slo.tpot_s)


def _why(what: str, needed_s: float, tokens: int, limit: str, limit_s: float) -> str:
    after = f" after a prompt of {tokens:,} tokens" if tokens > 1 else ""
    return f"{what} takes {_time(needed_s)}{after}, where {limit} allows {_time(limit_s)}"


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
