"""An SLO is unattainable if an idle replica would miss it on more prompts than its share allows."""

import pytest

from dpmesh.scheduler._scaling.objective import Objective
from tests.scheduler.fleet import Fleet


def why(stated, *, long_prompts=0, measured=True, tokens_per_step=1):
    """A step takes 5 ms, and a prompt of 8,000 tokens about 200 ms. There are 50 prompts in all."""
    fleet, objective = Fleet(), Objective()
    fleet.join("r")
    if measured:
        fleet.show_speed("r")
    running = []
    for number in range(50):
        fleet.wait(1)
        running = fleet.streams("r", 1, tokens=8000 if number < long_prompts else 10, replacing=running)
        fleet.core.datastore.endpoints["r"].load.tokens_per_step = tokens_per_step
        objective.look(fleet.core.datastore.pools["m"], stated, fleet.now)
    return objective.unattainable


@pytest.mark.parametrize(
    ("stated", "fields"),
    [({"tpot_s": 0.004}, ["tpot_s"]), ({"ttft_s": 0.004}, ["ttft_s"]), ({"tpot_s": 0.007}, [])],
)
def test_a_limit_below_one_step_is_reported_once_the_speed_is_known(stated, fields):
    assert list(why(stated)) == fields
    assert not why(stated, measured=False)


def test_speculative_decoding_can_meet_a_tpot_below_one_step():
    assert not why({"tpot_s": 0.004}, tokens_per_step=2)


def test_a_flat_ttft_is_tried_on_the_prompts_that_callers_send():
    flat = {"ttft_s": 0.1, "prefill_factor": 0}
    assert "after a prompt of 8,000 tokens, where TTFT allows 100 ms" in why(flat, long_prompts=6)["ttft_s"]
    assert not why(flat, long_prompts=4)
    assert not why({"ttft_s": 0.1}, long_prompts=50)


def test_with_no_replica_only_the_stated_limits_are_known():
    (objective := Objective()).look(None, {"tpot_s": 0.1}, 0)
    status = objective.status()
    assert (status.HasField("ttft_s"), status.tpot_s, status.share) == (False, 0.1, 0.9)
