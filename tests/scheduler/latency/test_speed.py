"""The scheduler learns a replica's speed from its heartbeats."""

import random

import pytest

from dpmesh.scheduler._latency.speed import Speed


def train(speed, slowness, steps, rng):
    for _ in range(steps):
        tokens, start = rng.choice([0, 0, 0, 500, 8000]), rng.choice([0, 0, 50_000])
        pairs, decoded = tokens * (start + tokens / 2), rng.randint(1, 60)
        context = decoded * rng.choice([500, 5000])
        step_us = 6000 + 19 * tokens + 0.0008 * pairs + 30 * decoded + 0.045 * context
        speed.observe(slowness * step_us / 1e6 * rng.uniform(0.9, 1.1), 1, tokens, pairs, decoded, context)


@pytest.mark.parametrize("slowness", [0.1, 1, 100])
def test_costs_are_learned_from_noisy_steps_at_any_scale(slowness):
    train(speed := Speed(), slowness, 600, random.Random(1))
    assert speed.prefill_s(0, 2000) == pytest.approx(slowness * 0.0396, rel=0.1)
    assert speed.prefill_s(0, 100_000) == pytest.approx(slowness * 5.9, rel=0.1)
    assert speed.base_s + speed.decode_s(30, 100_000) == pytest.approx(slowness * 0.0114, rel=0.2)


def test_a_throttled_card_is_noticed_and_one_long_pause_is_not_mistaken_for_it():
    rng = random.Random(2)
    train(speed := Speed(), 1, 600, rng)
    before_s = speed.prefill_s(0, 2000)
    speed.observe(60, 32, 2000, 2e6, 32, 1000)
    assert speed.prefill_s(0, 2000) < 1.3 * before_s
    train(speed, 2.5, 200, rng)
    assert speed.prefill_s(0, 2000) == pytest.approx(2.5 * before_s, rel=0.15)
