"""Several models on the same GPUs."""

import asyncio
import tempfile
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._config.model import ModelConfig
from dpmesh._errors import UsageError
from dpmesh._supervisor.local.allotment import fit, inspect, room_for
from dpmesh._supervisor.local.placement import Machine
from dpmesh._supervisor.local.shares import Claim, GpuShares
from dpmesh._tasks import background
from dpmesh.replica._engines.engine import EngineSpec, Footprint


class Host:
    def __init__(self, gpus):
        self.gpus, self.held = gpus.split(","), []

    def add(self, name, share=None, replicas=None, gpus=None, size=1):
        machine = Machine(gpus.split(",") if gpus else self.gpus, 16, 1.0, {})
        footprint = Footprint(name, "gpu", size, None, memory_is_set=bool(share))
        placements, claims = fit(
            ModelConfig(EngineSpec("vllm", name), replicas, gpus), footprint, share, machine, self.held
        )
        self.held += claims
        return [",".join(placement.gpus) for placement in placements]


def test_each_model_takes_the_gpus_that_the_others_have_left():
    host = Host("0,1,2,3,4")
    assert host.add("small", replicas=1) == ["0"]
    assert host.add("large", size=2) == ["1,2", "3,4"]
    with pytest.raises(UsageError, match=r"GPU 0 add up to 1.1 \('small' all of it, 'third' 0.1\)"):
        host.add("third", share=0.1, replicas=1)


def test_shares_fill_a_gpu_up_to_the_whole_and_no_further():
    host = Host("0,1")
    assert host.add("a", share=0.7, size=2) == ["0,1"]
    assert host.add("b", share=0.1, replicas=3, gpus="1") == ["1"] * 3
    assert host.add("c", share=0.2) == ["0"]
    with pytest.raises(UsageError, match=r"GPU 1 add up to 1.05 \('a' 0.7, 'b' 0.1 x 3, 'd' 0.05\)"):
        host.add("d", share=0.05, gpus="0,1")
    with pytest.raises(UsageError, match="give each model a gpu_memory_utilization"):
        host.add("e")


MODELS = st.tuples(
    st.sampled_from([None, 0.1, 0.3, 0.5, 0.9]), st.none() | st.integers(1, 4), st.integers(1, 3)
)


@given(st.lists(MODELS, max_size=8))
def test_no_gpu_is_ever_promised_past_the_whole(models):
    host, promised = Host("0,1,2,3"), Counter()
    for index, (share, replicas, size) in enumerate(models):
        roomy = sum(promised[gpu] + (share or 1) <= 1.0001 for gpu in host.gpus)
        try:
            groups = [group.split(",") for group in host.add(str(index), share, replicas, size=size)]
        except UsageError:
            assert roomy < size * (replicas or 1)
            continue
        assert len(groups) == (replicas or roomy // size)
        for group in groups:
            assert len(set(group)) == size
            promised.update(dict.fromkeys(group, share or 1))
        assert max(promised.values()) <= 1.0001


@given(st.lists(MODELS, max_size=4), st.sampled_from([None, 0.3, 0.5]), st.integers(1, 3))
def test_the_room_that_is_reported_is_what_replicas_added_one_by_one_find(others, share, size):
    host, added = Host("0,1,2,3"), 0
    for index, (other_share, replicas, other_size) in enumerate(others):
        with suppress(UsageError):
            host.add(str(index), other_share, replicas, size=other_size)
    footprint = Footprint("m", "gpu", size, None, memory_is_set=bool(share))
    room = room_for(footprint, share, Machine(host.gpus, 16, 1.0, {}), host.held)
    with suppress(UsageError):
        while host.add("m", share, 1, size=size):
            added += 1
    assert added == room


@pytest.fixture
def shares(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda sleeper=None: GpuShares("vllm", {"0": "GPU-aa", "1": "GPU-bb"}, sleeper)


def test_a_claim_shows_under_either_name_of_its_gpu_for_as_long_as_it_is_held(shares):
    with shares().holding([Claim("0", 0.5, "a"), Claim("1", 0.2, "a")]):
        assert shares().claims(["GPU-aa"]) == [Claim("GPU-aa", 0.5, "a")]
    assert shares().claims(["0", "1"]) == []


def test_a_sleeping_model_leaves_its_gpu_only_to_other_sleeping_models(shares):
    with shares("a").holding([Claim("0", 1.0, "a")]):
        taken = {
            other: sum(claim.share for claim in shares(other).claims(["0"])) for other in (None, "a", "b")
        }
    assert taken == pytest.approx({None: 1, "a": 1, "b": 0}, abs=1e-9)
    assert shares("a").turn_locks(["0"]) == shares("b").turn_locks(["GPU-aa"]) != shares().turn_locks(["0"])


async def test_loads_take_turns_on_a_shared_gpu_and_not_on_separate_ones(shares):
    order = []

    async def load(*gpus):
        async with shares().turn_to_load(gpus):
            order.append(gpus)

    async with shares().turn_to_load(["0"]):
        async with background(load("GPU-aa")) as abandoned:
            await asyncio.sleep(0)
        waiting = asyncio.create_task(load("1", "GPU-aa"))
        await asyncio.create_task(load("1"))
        assert not waiting.done()
    await waiting
    assert abandoned.cancelled()
    assert order == [("1",), ("1", "GPU-aa")]


@pytest.mark.parametrize(
    ("flags", "claimed"),
    [
        ("--gpu-memory-utilization 0.4", 0.4),
        ("--device-memory-utilization=0.4", 0.4),
        ("--device_mem 0.4", 0.4),
        ("--config share.yaml", 0.4),
        ("--kv-cache-memory 4G", 1),  # vLLM still wants 92% of the GPU free
        ("--kv-cache-memory 4G --gpu-memory-utilization 0.4", 0.4),
    ],
)
def test_a_replica_claims_what_vllm_will_ask_for_however_its_limit_is_given(
    flags, claimed, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "share.yaml").write_text("device_memory_utilization: 0.4\n")
    model = ModelConfig.read({"engine": "sim", "model": "m", "engine_flags": flags.split()})
    footprint = Footprint("m", "gpu", 1, None, memory_is_set=True)
    _, claims = fit(model, footprint, inspect(model)[1], Machine(["0"], 16, 1.0, {}), [])
    assert [claim.share for claim in claims] == [claimed]
