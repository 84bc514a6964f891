"""Engines on one host keep off each other's ports and cores."""

import os
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from dpmesh._supervisor.local.placement import Machine, place
from dpmesh.replica._engines.engine import Footprint
from dpmesh.replica._engines.vllm.neighbours import sharing_cores, take_own_ports


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


def start(held, endpoint, replay=None, ranks=1, transfers=False):
    events = SimpleNamespace(
        enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint, replay_endpoint=replay
    )
    parallel = SimpleNamespace(data_parallel_rank=0, data_parallel_size_local=ranks)
    config = SimpleNamespace(parallel_config=parallel, kv_events_config=events, kv_transfer_config=transfers)
    take_own_ports(config, held)
    return events.endpoint, events.replay_endpoint


def test_each_engine_publishes_on_ports_of_its_own_and_a_successor_takes_them_again():
    asked = "tcp://*:25557", "tcp://*:25558"
    with ExitStack() as held, ExitStack() as second:
        assert start(held, *asked) == asked
        assert start(second, *asked, ranks=2) == ("tcp://*:25559", "tcp://*:25560")
        assert start(held, *asked) == ("tcp://*:25562", "tcp://*:25563")
        second.close()
        assert start(held, *asked) == ("tcp://*:25559", "tcp://*:25560")


def test_an_address_that_engines_connect_to_stays_and_a_path_moves(tmp_path):
    with ExitStack() as held:
        assert {start(held, "tcp://indexer:25557")[0] for _ in range(2)} == {"tcp://indexer:25557"}
        path = f"ipc://{tmp_path}/events"
        assert [start(held, path)[0] for _ in range(2)] == [path, f"{path}.1"]


def test_each_engine_has_its_own_nixl_port():
    ports = set()
    with ExitStack() as held:
        for _ in range(8):
            os.environ.clear()
            start(held, "tcp://indexer:25557", transfers=True)
            ports.add(os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"])
    assert len(ports) == 8


@pytest.mark.parametrize(("given", "threads"), [({}, "12"), ({"OMP_NUM_THREADS": "3"}, "3")])
def test_workers_load_with_their_share_of_the_hosts_cores(given, threads):
    machine = Machine(["0", "1"], 96, 1.0, {}, gpu_count=8)
    placements, _ = place(Footprint("m", "gpu", 1, None), None, machine)
    os.environ.update(placements[0].env | given)
    with sharing_cores(lambda workers: 96 // workers):
        assert os.environ["OMP_NUM_THREADS"] == threads
    assert {
        name: value for name, value in os.environ.items() if name.endswith(("_THREADS", "_VLLM"))
    } == given
