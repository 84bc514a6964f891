"""What is asked of Ray and run on its nodes, and the mistakes that are refused before any of that."""

import shlex
from contextlib import AsyncExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import LLM
from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import ray as command
from dpmesh._cli.commands.serve import mesh_config
from dpmesh._errors import UsageError
from dpmesh._net.address import Address
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.progress import Progress
from dpmesh._supervisor.ray import cluster
from dpmesh._supervisor.ray.requirements import Location, read_requirements
from dpmesh._supervisor.ray.unit import RayUnit
from dpmesh.replica._engines.engine import EngineSpec

HEAD = Address("10.0.0.1", 7070)


def needs(flags, **resources):
    return read_requirements(EngineSpec("vllm", "m", flags=shlex.split(flags)), resources)


def location(number, gpus):
    return Location(f"id{number}", f"host{number}", gpus, Address(f"10.0.0.{number}", 5000 + number))


@pytest.fixture
def unit(tmp_path):
    def unit(flags, scheduler=HEAD):
        args = parse(["ray", "up", "m", "--listen=0.0.0.0:7070", f"--log-dir={tmp_path}", *flags.split()])
        spec = EngineSpec("vllm", "m", "m", args.engine_flags)
        processes = MeshProcesses(mesh_config(args), AsyncExitStack(), Progress())
        return RayUnit(
            "u", 3, spec, needs(flags), processes, scheduler, HEAD.host, processes.config.models[0]
        )

    return unit


@pytest.mark.parametrize(
    ("flags", "gpus", "bundles"),
    [
        ("--max-model-len 9 -cc.mode=3 -dcp 2", 1, 1),
        ("--tensor_parallel_size=4", 4, 1),
        ("-tp 2 -pp=3", 2, 3),
        ("-tp 2 -pcp 2 -dp 2", 8, 1),
        ("-tp 2 -pp 2 -dp 4 --enable-expert-parallel", 4, 4),
    ],
)
def test_a_bundle_holds_what_must_be_on_one_node(flags, gpus, bundles):
    assert (needs(flags).bundle, needs(flags).bundles) == ({"GPU": gpus}, bundles)


def test_resources_add_to_a_bundle_or_replace_its_gpus():
    assert needs("-tp 2", CPU=8).describe() == "a Ray node with 2 GPU and 8 CPU free"
    assert needs("--kv-cache-memory-bytes 1G", GPU=0, CPU=1).bundle == {"CPU": 1}
    assert needs("--gpu-memory-utilization=0.1", GPU=0.1).room([{"GPU": 0.3}, {"CPU": 4}]) == 3


@given(st.lists(st.integers(0, 8), max_size=5), st.integers(1, 4), st.integers(1, 3))
def test_the_room_is_what_can_be_placed_one_bundle_at_a_time(free, tp, pp):
    room, placed = needs(f"-tp {tp} -pp {pp}").room([{"GPU": gpus} for gpus in free]), 0
    while max(free, default=0) >= tp:
        free[free.index(max(free))] -= tp
        placed += 1
    assert room == placed // pp


def test_stages_on_one_node_are_one_process_with_all_their_gpus(unit):
    only, idle = unit("-tp 2 -pp 2 --seed 10").commands([location(2, "0,1"), location(2, "4,5")])
    args = parse(only.args)
    assert (args.scheduler, only.env["CUDA_VISIBLE_DEVICES"], idle) == (HEAD, "0,1,4,5", None)
    assert args.engine_flags[-1] == "--seed=13"


def test_stages_on_several_nodes_meet_at_the_first_and_share_a_seed(unit, monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", HEAD.host)
    monkeypatch.setenv("DPCTL_TOKEN", "secret")
    first, second = unit("-pp 2").commands([location(2, "0"), location(3, "0")])
    flags = parse(first.args).engine_flags
    assert {"--nnodes=2", "--master-addr=10.0.0.2", "--master-port=5002"} < set(flags)
    assert any(flag.startswith("--seed=") for flag in flags)
    assert second.args == ["serve", "m", *flags, "--node-rank=1", "--headless"]
    assert (first.env["VLLM_HOST_IP"], second.env["VLLM_HOST_IP"]) == ("10.0.0.2", "10.0.0.3")
    assert "secret" in first.env.values()
    assert "secret" not in second.env.values()


def test_a_scheduler_on_loopback_is_out_of_reach_only_for_other_hosts(unit):
    local = unit("", Address("127.0.0.1", 7070))
    assert "host2, cannot reach" in local.out_of_reach([location(2, "0")])
    assert not local.out_of_reach([location(1, "0")])
    assert not unit("").out_of_reach([location(2, "0")])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--gpus 0", "Ray chooses the GPUs"),
        ("--advertise host", "leave out --advertise"),
        ("--nnodes 2", "leave out --nnodes"),
        ("--distributed-executor-backend ray", "a second time"),
        ("--config vllm.yaml", "cannot read vllm.yaml"),
        ("-dp 4 -ep --data-parallel-size-local 2", "all the ranks"),
        ("-tp 0", "at least 1"),
        ("-tp 4096 -pp 2", "at most 4096"),
        ("-tp two", "invalid int value"),
        ("--min-replicas 3 --max-replicas 2", "is above"),
        ("--ray-resources GPU=2", "JSON object"),
        ("""--ray-resources '{"GPU": 1.5}'""", "whole number"),
        ("""--ray-resources '{"GPU": NaN}'""", "whole number"),
        ("""--ray-resources '{"GPU": "1"}'""", "whole number"),
        ("""--ray-resources '{"GPU": 0}'""", "nothing to ask for"),
        ("""--ray-resources '{"GPU": 0.5}'""", "give --gpu-memory-utilization"),
        ("--ray-address ray://127.0.0.1:10001", "ray job submit"),
    ],
)
async def test_a_mistake_is_refused_before_ray_is_asked(flags, complaint, monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)  # any later step says that Ray is missing
    with pytest.raises(UsageError, match=complaint):
        await command.up(parse(["ray", "up", "m", *shlex.split(flags)]))


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\[ray\] extra"):
        await command.down(parse(["ray", "down"]))


def test_resources_without_a_cluster_are_refused():
    with pytest.raises(ValueError, match="need a Ray address"):
        LLM("m", engine="sim", ray_resources={"CPU": 1})
