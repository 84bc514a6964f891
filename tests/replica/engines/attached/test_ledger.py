"""The load of an attached server, worked out from its counters."""

import random
from dataclasses import replace

import pytest

from dpmesh.replica._engines.attached.ledger import HOLD_LIMIT_S, Flight, Ledger
from dpmesh.replica._engines.attached.readings import ServerReading, read_metrics

START = ServerReading(steps=900, first_tokens=50, prompt_tokens=7000, cached_tokens=300, total_blocks=100)


def plus(reading, **rises):
    return replace(reading, **{name: getattr(reading, name) + rise for name, rise in rises.items()})


def opened(ledger, tokens, *, cached=0, streamed=True, now=0.0):
    ledger.open(flight := Flight(tokens, 1, cached, streamed), now)
    return flight


def test_a_reading_gives_each_prompt_its_size_and_the_hits_to_those_that_expected_them():
    ledger = Ledger(START, 0)
    cold, warm, unstarted = opened(ledger, 100), opened(ledger, 300, cached=200), opened(ledger, 50)
    cold.seen_at = warm.seen_at = 0.5
    reading = plus(START, steps=1, first_tokens=2, prompt_tokens=800, cached_tokens=512)
    assert ledger.hear(reading, 1, 1) == [cold, warm]
    assert [(f.prompt_tokens, f.cached_tokens) for f in (cold, warm)] == [(200, 0), (600, 512)]
    load = ledger.load()
    assert (load.running, load.waiting, load.queued_tokens) == (2, 1, 2 * unstarted.prompt_tokens)
    assert (load.steps, load.busy_s, load.prefilled_tokens, load.cached_tokens) == (1, 1, 288, 512)


def test_unstreamed_requests_begin_in_order_as_the_server_counts_first_tokens():
    ledger = Ledger(START, 0)
    _, first, second = (opened(ledger, 10, streamed=streamed) for streamed in (True, False, False))
    assert ledger.awaits_reading
    assert ledger.hear(plus(START, steps=1, first_tokens=1, prompt_tokens=10), 1, 1) == [first]
    assert ledger.hear(plus(START, steps=2, first_tokens=2, prompt_tokens=20), 2, 2) == [second]
    assert not ledger.awaits_reading


def test_another_callers_prompt_is_not_taken_for_this_ones():
    ledger = Ledger(START, 0)
    flight = opened(ledger, 100, cached=64)
    flight.seen_at = 0.5
    ledger.hear(plus(START, running=2, steps=1, first_tokens=2, prompt_tokens=90_000), 1, 1)
    assert (flight.prompt_tokens, flight.cached_tokens, ledger.load().running) == (100, 64, 2)


def test_the_counters_wait_for_a_prompt_to_end_but_not_so_long_that_it_looks_like_a_freeze():
    ledger = Ledger(START, 0)
    opened(ledger, 100_000)
    ledger.hear(plus(START, kv_usage=0.1), 0.25, 0.25)
    assert ledger.load().steps == 0
    ledger.hear(plus(START, kv_usage=0.2), HOLD_LIMIT_S, HOLD_LIMIT_S)
    assert (ledger.load().steps, ledger.load().busy_s) == (2, 0)


def test_counters_that_fall_are_another_start():
    assert Ledger(START, 0).follows(START)
    assert not Ledger(START, 0).follows(replace(START, steps=3))


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_own_requests_are_counted_exactly_and_counters_only_rise(seed):
    rng, reading, ledger = random.Random(seed), START, Ledger(START, 0)
    flights, told, before = [], set(), ledger.load()
    for now in range(300):
        act = rng.random()
        if act < 0.3:
            flights.append(Flight(rng.randint(1, 999), rng.choice([1, 1, 4]), rng.randint(0, 999), act < 0.2))
            ledger.open(flights[-1], now)
        elif act < 0.5 and flights:
            rng.choice(flights).seen_at = now - rng.random()
        elif act < 0.7 and flights:
            ledger.close(flights.pop(rng.randrange(len(flights))), now)
        else:
            rises = {"steps": 3, "first_tokens": 3, "prompt_tokens": 2000, "cached_tokens": 2000}
            reading = plus(reading, **{name: rng.randint(0, most) for name, most in rises.items()})
            for flight in ledger.hear(reading, now - 0.5, now):
                assert flight in flights
                assert flight not in told
                assert 0 <= flight.cached_tokens < flight.prompt_tokens
                told.add(flight)
            assert all(flight.begun for flight in flights if flight.seen_at <= now - 0.5)
        load = ledger.load()
        assert load.running + load.waiting == sum(flight.sequences for flight in flights)
        assert bool(load.queued_tokens) == any(not flight.begun for flight in flights)
        for name in ("steps", "busy_s", "prefilled_tokens", "cached_tokens"):
            assert getattr(load, name) >= getattr(before, name)
        assert load.busy_s <= now
        assert load.steps > before.steps or load.busy_s == before.busy_s
        before = load


def test_a_server_with_several_engines_is_one_replica_of_their_size():
    cache = 'block_size="16",num_gpu_blocks="202",kv_cache_size_tokens="1600"'
    page = "".join(
        f'vllm:num_requests_running{{engine="{n}"}} {n + 1}\n'
        f'vllm:kv_cache_usage_perc{{engine="{n}"}} {n / 2}\n'
        f'vllm:cache_config_info{{engine="{n}",{cache}}} 1\nvllm:num_requests_waiting_by_reason 9\n'
        for n in range(2)
    )
    assert read_metrics(page) == ServerReading(3, kv_usage=0.25, engines=2, total_blocks=200, kv_tokens=3200)
