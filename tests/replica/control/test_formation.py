"""What a rank concludes from its group's states, and which flags make a group."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._errors import UsageError
from dpmesh._supervisor.local.placement import Machine, place
from dpmesh.replica._control.formation import RETURN_LIMIT_S, VANISHED_LIMIT_S, Formation
from dpmesh.replica._engines.engine import Footprint
from dpmesh.replica._engines.ranks import read_ranks
from dpmesh.v1.groups_pb2 import GroupView, RankState


def rank(index, incarnation, size=2, **fields):
    place = {"index": index, "size": size}
    return RankState(rank=place, incarnation=incarnation, rendezvous=f"host:{incarnation}", **fields)


@given(
    st.lists(st.tuples(st.sampled_from(["hear", "hear", "kill", "outage"]), st.integers(0, 2)), max_size=40)
)
def test_whatever_happens_ranks_that_are_restarted_end_up_in_one_formation(events):
    starts = iter(range(1, 1000))
    ranks = [Formation(rank(index, next(starts), 3, replica_id=str(index), ready=True)) for index in range(3)]

    def act(event, index):
        if event == "hear":
            ranks[index].hear(GroupView(ranks=[each.own for each in ranks]).ranks)
        elif event == "outage":
            ranks[index].hear(None)
        if event == "kill" or ranks[index].own.failure:
            ranks[index] = Formation(rank(index, next(starts), 3, replica_id=str(index), ready=True))

    for event in [*events, *[("hear", index) for index in range(3)] * 4]:
        act(*event)
    for each in ranks:
        assert {each.own.incarnation, *each.peers} == {other.own.incarnation for other in ranks}
        assert (each.rendezvous, each.peers_ready) == (ranks[0].own.rendezvous, True)


def test_a_silent_peer_counts_only_while_a_scheduler_is_there_and_longer_after_a_new_one():
    formation, peer = Formation(rank(0, 1)), rank(1, 2, ready=True, replica_id="b")
    formation.hear([peer])
    formation.hear([])
    assert not formation.peers_ready
    formation.hear(None)
    formation.tick(1000)
    formation.hear([])
    formation.tick(RETURN_LIMIT_S - 1)
    assert formation.peers_ready
    formation.hear([peer])
    formation.hear([])
    assert not formation.own.failure
    formation.tick(VANISHED_LIMIT_S + 1)
    assert formation.own.failure == "rank 1 (b) is gone"


@pytest.mark.parametrize(
    ("others", "awaited"),
    [
        ([], "rank 1"),
        ([rank(1, 2), rank(1, 3)], "claim rank 1"),
        ([rank(1, 2, size=3)], "another model or size"),
        ([rank(1, 2, formation=7)], "started with other processes"),
    ],
)
def test_a_rank_says_what_it_waits_for(others, awaited):
    formation = Formation(rank(0, 1))
    formation.hear(others)
    assert not formation.peers
    assert awaited in formation.waiting_for


@pytest.mark.parametrize(
    ("flags", "local"),
    [
        ("-dp 4 -ep", [0, 1, 2, 3]),
        ("--data_parallel_size=2 --data-parallel-external-lb", [0, 1]),
        ("-dp 4 -ep --data-parallel-start-rank 2", [2, 3]),
        ("-dp 4 -ep --data-parallel-size-local 1", [0]),
        ("-dp 4 --data-parallel-rank 3", [3]),
        ("-dp 2", None),
        ("-tp 2 -ep", None),
        ("-dp 2 -ep --data-parallel-backend ray", None),
        ("-dp 2 -ep --nnodes 2", None),
    ],
)
def test_which_flags_make_a_group(flags, local):
    ranks = read_ranks(flags.split())
    assert (ranks and list(ranks.local)) == local


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-dp 2 -dpn 2", "has the ranks 0 to 1"),
        ("-dp 2 -ep -dpl 3", "has the ranks 0 to 1"),
        ("-dp two -ep", "invalid int"),
        ("-dp 5000 -ep", "the limit is 1024"),
        ("--data-parallel-group g", "needs --data-parallel-size"),
    ],
)
def test_a_wrong_flag_is_named(flags, cause):
    with pytest.raises(UsageError, match=cause):
        read_ranks(flags.split())


def processes(flags, gpus, replicas=None, **footprint):
    one = Footprint("m", "gpu", 1, None, **footprint)
    groups, _ = place(read_ranks(flags.split()).footprint(one), replicas, Machine(gpus, 16, 1.0, {}))
    return {key: p for number, group in enumerate(groups) for key, p in group.processes(f"g{number}").items()}


@pytest.mark.parametrize(
    ("gpus", "takes_device_ids", "visible", "device_ids"),
    [
        (["4", "5", "6", "7"], True, ["4,5", "4,5", "6,7", "6,7"], ["0", "1", "0", "1"]),
        (["4", "5", "6", "7"], False, ["4", "5", "6", "7"], []),
        (["MIG-a", "MIG-b"], True, ["MIG-a", "MIG-b"], []),
    ],
)
def test_each_rank_gets_its_own_gpus(gpus, takes_device_ids, visible, device_ids):
    found = processes("-dp 2 -ep", gpus, takes_device_ids=takes_device_ids).values()
    assert [p.env["CUDA_VISIBLE_DEVICES"] for p in found] == visible
    flags = [flag.partition("=") for p in found for flag in p.flags]
    assert [value for name, _, value in flags if name == "--device-ids"] == device_ids


def test_a_host_with_part_of_a_group_runs_it_once_and_leaves_its_name_alone():
    found = processes("-dp 4 -ep -dpr 2", list("0123"))
    assert {key: p.flags for key, p in found.items()} == {
        "g0.2": ["--data-parallel-rank=2"],
        "g0.3": ["--data-parallel-rank=3"],
    }
    with pytest.raises(UsageError, match="--replicas must be 1"):
        processes("-dp 4 -ep -dpr 2", list("0123"), replicas=2)
