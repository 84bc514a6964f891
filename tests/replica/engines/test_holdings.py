"""KV events become holdings, and holdings reach a scheduler."""

from dpmesh.replica._engines import holdings as module
from dpmesh.replica._engines.holdings import GONE, Extent, Holdings, Tier
from dpmesh.replica._serving.holdings import DESCRIBED_PER_HEARTBEAT, HoldingReports
from dpmesh.v1.lease_pb2 import Demand
from dpmesh.v1.scheduler_pb2 import HeartbeatRequest


def compute(holdings, holding_id, text):
    keys = [text[: end + 1] for end in range(len(text))]
    holdings.follow(holding_id, keys, range(16, 16 * len(keys) + 1, 16))
    for tier in Tier:
        holdings.stored(tier, keys)


def test_a_holding_shrinks_in_each_tier_and_then_ends():
    compute(holdings := Holdings(), 1, "abc")
    assert holdings.take_changes() == {1: (48, 48)}
    assert holdings.take_changes() == {}
    holdings.removed(Tier.GPU, ["ab"])
    assert holdings.take_changes() == {1: (16, 48)}
    holdings.cleared([Tier.GPU])
    assert holdings.take_changes() == {1: (0, 48)}
    holdings.removed(Tier.HOST, ["a"])
    assert holdings.take_changes() == {1: GONE}
    assert not holdings._owners


def test_a_next_turn_replaces_the_last_and_a_shared_prefix_keeps_only_one_holding():
    holdings = Holdings()
    compute(holdings, 1, "sa")
    compute(holdings, 2, "sb")
    holdings.take_changes()
    compute(holdings, 3, "sax")
    assert holdings.take_changes() == {1: GONE, 3: (48, 48)}
    for tier in Tier:
        holdings.removed(tier, ["sb", "sa", "sax"])
    assert holdings.take_changes() == {2: GONE, 3: (16, 16)}


def test_the_oldest_holding_is_forgotten_at_the_limit(monkeypatch):
    monkeypatch.setattr(module, "MAX_HOLDINGS", 2)
    holdings = Holdings()
    for number, text in enumerate("abc", 1):
        holdings.take_changes()
        compute(holdings, number, text)
    assert holdings.take_changes() == {1: GONE, 3: (16, 16)}


def test_hashes_are_sent_once_on_each_stream_and_a_page_at_a_time():
    reports, demand = HoldingReports(), Demand(prompt_tokens=40, prefix_hashes=[7], prefix_ends=[40])
    reports.begin_stream()
    keys = [reports.expect(lease_id, demand) for lease_id in range(DESCRIBED_PER_HEARTBEAT + 1)]
    first, later = HeartbeatRequest(), HeartbeatRequest()
    while reports.write(dict.fromkeys(keys, Extent(48, 0)), first):
        pass
    reports.write(dict.fromkeys(keys, Extent(32, 0)), later)
    assert sum(each.HasField("demand") for each in first.holdings) == len(later.holdings) == len(keys)
    assert not any(each.HasField("demand") for each in later.holdings)

    reports.begin_stream()
    again, rest = HeartbeatRequest(), HeartbeatRequest()
    assert reports.write({}, again)
    assert not reports.write({}, rest)
    assert (again.holdings_afresh, rest.holdings_afresh) == (True, False)
    told = [*again.holdings, *rest.holdings]
    assert sorted(each.id for each in told) == sorted(keys)
    assert all(each.demand == demand and each.gpu_tokens == 32 for each in told)
