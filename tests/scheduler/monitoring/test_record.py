"""The scheduler remembers what became of recent requests."""

import pytest

from dpmesh.scheduler._monitoring import record
from dpmesh.v1 import explain_pb2 as pb
from dpmesh.v1.error_pb2 import MODEL_NOT_FOUND
from tests.scheduler.fleet import Fleet


def story(fleet, request_id):
    return list(fleet.core.log.explain(request_id, fleet.now).attempts)


def test_it_tells_the_wait_the_choice_the_cache_hit_and_the_retry():
    fleet = Fleet()
    for name in "ab":
        fleet.join(name, slots=1)
    fleet.serve(fleet.ask(tokens=2048, prefix=1), 2048)
    for name in "ab":
        fleet.beat(name, running=1)
    request = fleet.ask(tokens=2200, prefix=1, request_id="x")
    fleet.now += 0.25
    assert [(each.outcome, each.queued_s) for each in story(fleet, "x")] == [(pb.OUTCOME_QUEUED, 0.25)]
    fleet.beat("a")
    fleet.now += 0.5
    fleet.beat("a", ack=[request], first=[(request, 2100, 2032)], running=1)
    fleet.now += 1
    fleet.leave("a")
    fleet.beat("b")
    fleet.ask(tokens=2200, prefix=1, request_id="x", waited_s=1.75)

    first, second = story(fleet, "x")
    assert (first.outcome, first.retry) == (pb.OUTCOME_REPLICA_LOST, False)
    assert (first.age_s, first.queued_s, first.first_token_s, first.decoding_s) == (1.75, 0.25, 0.5, 1)
    assert (first.prompt_tokens, first.cached_tokens) == (2100, 2032)
    assert (first.candidates[0].replica_id, first.candidates[0].cached_tokens) == ("a", 2048)
    assert (second.outcome, second.retry, second.queued_s) == (pb.OUTCOME_RUNNING, True, 0)
    assert not second.HasField("cached_tokens")


def test_the_runners_up_come_after_the_choice_with_higher_costs():
    fleet = Fleet()
    for index in range(8):
        fleet.join(str(index), running=1 + 10 * index)
    fleet.ask(request_id="minted x")
    assert story(fleet, "minted") == story(fleet, "x")
    candidates = story(fleet, "x")[0].candidates
    assert [(each.replica_id, each.sequences) for each in candidates] == [
        (str(i), 1 + 10 * i) for i in range(4)
    ]
    assert candidates[0].cost < candidates[1].cost < candidates[3].cost


def test_it_is_bounded_and_keeps_troubled_requests_longer(monkeypatch):
    monkeypatch.setattr(record, "RECENT_REQUESTS", 3)
    monkeypatch.setattr(record, "TROUBLED_REQUESTS", 2)
    fleet = Fleet()
    fleet.join("a")
    for number in range(10):
        fleet.ask("other", request_id=f"bad{number}")
        fleet.serve(fleet.ask(request_id=f"good{number}"), 10)
    known = [f"{kind}{n}" for kind in ("bad", "good") for n in range(10) if story(fleet, f"{kind}{n}")]
    assert known == ["bad7", "bad8", "bad9", "good8", "good9"]
    assert story(fleet, "bad7")[0].refusal == MODEL_NOT_FOUND


def test_the_parts_of_a_cost_add_up_and_show_what_kept_a_conversation_on_its_replica():
    fleet = Fleet()
    fleet.join("a")
    fleet.serve(fleet.ask(tokens=2000, prefix=1), 2000)
    fleet.join("b")
    fleet.ask(tokens=2200, prefix=1, request_id="x")
    (attempt,) = story(fleet, "x")
    home, rival = attempt.candidates
    assert (attempt.choice, attempt.weight, home.affinity_cost) == (pb.CHOICE_LOWEST_SCORE, 8, 0)
    assert rival.affinity_cost > rival.delay_cost > home.delay_cost > 0
    assert rival.cost == pytest.approx(rival.delay_cost + rival.affinity_cost + rival.pace_cost)
    assert attempt.slo_ttft_s > attempt.slo_tpot_s > 0 < attempt.error_budget


def test_a_winner_without_the_lowest_cost_says_why_it_won():
    fleet = Fleet()
    fleet.join("a")
    fleet.serve(fleet.ask(), 10)
    fleet.join("b")
    fleet.core.datastore.endpoints["a"].load.speed.base_s *= 0.95
    fleet.ask(tokens=1, request_id="x")
    (attempt,) = story(fleet, "x")
    chosen, cheaper = attempt.candidates
    assert (attempt.choice, chosen.replica_id) == (pb.CHOICE_LONGEST_IDLE, "b")
    assert chosen.cost > cheaper.cost
