"""A batch in which some rows kill engines: those are named, and every other is answered."""

import asyncio
import random
from contextlib import suppress

import pytest

from dpmesh._bodies import to_json
from dpmesh._errors import MeshError, reason_name
from dpmesh.client._batch.dispatch import BatchRequest, Dispatcher
from dpmesh.replica._engines.sim.engine import SimEngine
from tests.virtual.traffic import serving
from tests.virtual.world import simulate

pytestmark = pytest.mark.slow


def run_batch(seed, rows=600, killers=6, replicas=3, slots=16):
    """Returns the rows that kill, the error of each row that has one, and how many engines died."""
    rng, replies = random.Random(seed), {}
    bad = rng.sample(range(rows), killers)
    bodies = [
        {"prompt": f"{'boom' if n in bad else 'fine'} {n}", "max_tokens": rng.randint(1, 20)}
        for n in range(rows)
    ]

    async def keep(number, reply):
        assert replies.setdefault(number, reply) is reply

    async def scenario(world):
        supervisor = world.add_supervisor(replicas, "--sim-crash-on", "boom", "--max-num-seqs", slots)
        requests = (BatchRequest(n, "/v1/completions", to_json(body)) for n, body in enumerate(bodies))
        await world.run_on(
            await serving(world, replicas), lambda client: Dispatcher(client).run(requests, keep)
        )
        return sum(unit.slot.restarts for unit in world.supervisors[supervisor].model.units)

    deaths = simulate(scenario, seed=seed)
    assert len(replies) == rows
    return bad, {number: reason_name(reply.error) for number, reply in replies.items() if reply.error}, deaths


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.extra) for n in range(2, 10))])
def test_six_killers_in_600_rows_are_the_only_errors(seed):
    killers, errors, deaths = run_batch(seed)
    assert errors == dict.fromkeys(killers, "quarantined")
    assert deaths <= 4 * len(killers)


def test_rows_that_wait_too_long_behind_suspects_do_not_stop_the_batch(monkeypatch):
    monkeypatch.setattr("dpmesh.client._calls.retries.PATIENCE_S", 3)
    killers, errors, _ = run_batch(0, rows=80, killers=2, replicas=1, slots=64)
    assert errors == dict.fromkeys(killers, "quarantined")


def test_a_batch_full_of_killers_is_worked_off_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr("dpmesh.client._batch.dispatch._BACKLOG_REQUESTS", 8)
    killers, errors, _ = run_batch(0, rows=100, killers=12, slots=32)
    assert errors == dict.fromkeys(killers, "quarantined")


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.extra) for n in range(1, 5))])
def test_a_suspect_is_not_blamed_for_a_killer_that_the_engine_was_given_just_before_it(seed, monkeypatch):
    """The sim engine dies as it is given the prompt, but a real one only when its next step runs."""
    drill = SimEngine._drill

    def later(engine, prompt):
        def die():
            with suppress(MeshError):
                drill(engine, prompt)

        asyncio.get_running_loop().call_later(0.002, die)
        engine._check_alive()

    monkeypatch.setattr(SimEngine, "_drill", later)
    killers, errors, _ = run_batch(seed, rows=100, killers=6, slots=16)
    assert errors == dict.fromkeys(killers, "quarantined")
