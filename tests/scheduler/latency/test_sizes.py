"""The scheduler learns what its callers cannot tell it: the tokens in media, and in one engine step."""

import pytest

from dpmesh.scheduler._request import Request
from tests.scheduler.fleet import Fleet


@pytest.fixture
def fleet():
    fleet = Fleet()
    fleet.join("a")
    return fleet


def test_media_and_text_each_get_their_own_correction(fleet):
    for _ in range(50):
        fleet.serve(fleet.ask(tokens=100), 150)
        fleet.serve(fleet.ask(tokens=900, media=800), 150 + 6400)
    served = fleet.core.datastore.served("m")
    assert served.match(Request(prompt_tokens=1000)).tokens == pytest.approx(1500, rel=0.02)
    assert served.match(Request(prompt_tokens=1700, media_tokens=1600)).tokens == pytest.approx(
        12_950, rel=0.02
    )


def run_requests(fleet, tokens_per_step):
    """Each has 300 tokens of output, and a step takes 5 ms."""
    steps = 0
    for _ in range(20):
        ids = fleet.streams("a", 1, steps=steps)
        steps += 300 // tokens_per_step - 1
        fleet.now += 0.005 * 300 / tokens_per_step
        fleet.beat("a", ended=ids, outputs=[300], steps=steps)
    return steps


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_outputs_are_counted_in_tokens_under_speculative_decoding(fleet, tokens_per_step):
    run_requests(fleet, tokens_per_step)
    assert fleet.core.datastore.served("m").history.outputs(10).count(300) == 20
    assert fleet.core.datastore.endpoints["a"].load.tokens_per_step == pytest.approx(
        tokens_per_step, rel=0.05
    )


@pytest.mark.parametrize(("tokens_per_step", "chosen"), [(1, None), (3, "a")])
def test_streams_that_gain_several_tokens_a_step_can_bear_a_longer_stall(fleet, tokens_per_step, chosen):
    fleet.core.datastore.set_slos({"m": {"share": 0.999}})
    steps = run_requests(fleet, tokens_per_step)
    fleet.streams("a", 20, steps=steps)
    fleet.now += 0.075
    fleet.beat("a", running=20, steps=steps + 15)
    assert fleet.where(fleet.ask(tokens=30_000)) == chosen
