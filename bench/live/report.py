"""Prints one row for each run of a live benchmark."""

import math

import psutil

from bench.live.load import Outcome, meets
from dpmesh._simulator.replay import Scenario

HEADING = f"{'':36}  TTFT   TPOT  within SLO  first p50  first p99  cached  expected  refused  cores used"


def cpu_s() -> float:
    """Of the engines, the balancer and this load generator."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def _expected(done: list[Outcome]) -> str:
    """The cached tokens that dpmesh expected, over those found, in the replies that say."""
    said = [outcome for outcome in done if outcome.expected_cached_tokens is not None]
    found = sum(outcome.cached_tokens for outcome in said)
    return f"{sum(outcome.expected_cached_tokens for outcome in said) / found:.3f}x" if found else "-"


def report(name: str, outcomes: list[Outcome | None], setup: Scenario, cores: float) -> None:
    done = list(filter(None, outcomes))
    first_s = sorted(outcome.first_token_s for outcome in done)
    tokens = sum(outcome.request.prompt_tokens for outcome in done)
    print(
        f"{name:36}{setup.slo.ttft_s:5g}s{setup.slo.tpot_s:6g}s"
        f"{sum(meets(outcome, setup) for outcome in outcomes) / len(outcomes):12.1%}"
        f"{first_s[len(done) // 2]:10.2f}s{first_s[math.ceil(0.99 * len(done)) - 1]:10.2f}s"
        f"{sum(outcome.cached_tokens for outcome in done) / tokens:8.1%}"
        f"{_expected(done):>10}"
        f"{len(outcomes) - len(done):9}{cores:12.2f}",
        flush=True,
    )
