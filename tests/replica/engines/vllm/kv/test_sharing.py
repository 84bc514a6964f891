"""Two engines of official vLLM share KV through its real connector, and their executors check each byte."""

import asyncio
import json
import signal
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests.replica.engines.contract import ids
from tests.replica.engines.vllm import tiny
from tests.replica.engines.vllm.kv import driven
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import running
from tests.support.waiting import until

pytestmark = [pytest.mark.vllm, pytest.mark.extra]

BLOCK, GPU_TOKENS, HOST_TOKENS = 64, 4096, 16_384
GIB = HOST_TOKENS * 256 / 2**30
ENV = TIMED_ENV | {"VLLM_SERVER_DEV_MODE": "1", "TIMED_KV_TOKENS": str(GPU_TOKENS + BLOCK)}
FLAGS = [*TIMED_FLAGS, "--max-model-len", GPU_TOKENS, "--enable-lora"]
FROM_PEERS = 'prompt_tokens_cached_by_source_total{.*source="p2p"'
_numbers = count(1)


def fresh(tokens=1000):
    return ids(tokens, next(_numbers))


def starting(gib=GIB, *flags):
    return running(timed_bin() / "python", driven.__file__, gib, MODEL, *FLAGS, *flags, env=ENV)


@pytest.fixture(scope="module")
def engines():
    with starting() as first, starting() as second:
        yield [driven.Driven(process, BOOT_LIMIT_S) for process in (first, second)]


@pytest.fixture
async def b(engines):
    """It pulls. No test may leave it with a wrong byte, or a block in use."""
    engine = engines[1]
    wrong = (await engine.worker("count_tokens"))["wrong"]
    engine.spoiled_tokens = 0
    yield engine
    assert (await engine.worker("count_tokens"))["wrong"] == wrong + engine.spoiled_tokens
    await until(partial(is_clean, engine))


@pytest.fixture
async def a(engines):
    engines[0].address = (await engines[0].state()).kv_address
    return engines[0]


async def is_clean(engine):
    await engine.ask([1])  # vLLM's gauges move only with a step
    state, pinned = await engine.state(), await engine.metric("kv_offload_cpu_cache_usage_perc")
    return (state.used_blocks, state.sequences, pinned) == (0, 0, 0)


async def holds(engine, holding_id, extent):
    async def reached():
        return await engine.held(holding_id) == extent

    await until(reached)


async def stored(engine, prompt, tokens=4, **fields):
    """Returns the answer once its KV is in host memory."""
    seen = await engine.ask(prompt, tokens, holding_id=(holding_id := next(_numbers)), **fields)
    await holds(engine, holding_id, [(len(prompt) + tokens - 1) // BLOCK * BLOCK] * 2)
    seen.holding_id = holding_id
    return seen


async def evict(engine, tokens):
    for _ in range(tokens // 2048):
        await stored(engine, fresh(2048))


async def reset(engine):
    assert (await engine.call("route", path="/reset_prefix_cache"))["status"] == 200


async def update(engine, version, folder):
    await engine.call("pause")
    await engine.call("load_weights", place=folder)
    await engine.call("take_version", version=version)
    await engine.call("resume")


def sources(seen):
    return seen.cached, seen.host_tokens, seen.peer_tokens


async def test_it_listens_only_on_its_own_address_and_leaves_no_file(a, b):
    first, second = await a.state(), await b.state()
    assert (first.host_kv_tokens, first.follows_cache) == (HOST_TOKENS, True)
    assert first.kv_format == second.kv_format != 0
    assert first.kv_address != second.kv_address
    listening = [each.laddr for each in a.core.net_connections() if each.status == psutil.CONN_LISTEN]
    assert first.kv_address in [f"{ip}:{port}" for ip, port in listening]
    assert len(listening) > 1  # UCX has its own
    assert {ip for ip, _ in listening} == {"127.0.0.1"}
    (mapped,) = [each.path for each in a.core.memory_maps() if "vllm_offload_" in each.path]
    assert not await asyncio.to_thread(Path(mapped.removesuffix(" (deleted)")).exists)


async def test_even_the_first_pull_from_a_peer_brings_its_prefix(a, b):
    there = await stored(a, prompt := fresh())
    before = await b.metric(FROM_PEERS), (await b.worker("count_tokens"))["checked"]
    here = await b.ask(prompt, peer=a.address, holding_id=1 << 63)
    assert (here.tokens, sources(here), here.held_at_first) == (there.tokens, (960, 0, 960), [960, 960])
    assert here.fetch_s > 0
    assert await b.metric(FROM_PEERS) == before[0] + 960
    assert (await b.worker("count_tokens"))["checked"] == before[1] + 960
    assert json.loads(here.text).get("kv_transfer_params") is None


async def test_a_peer_that_lacks_the_prefix_gives_nothing(a, b):
    seen = await b.ask(fresh(), peer=a.address)
    assert (sources(seen), seen.fetch_s > 0) == ((0, 0, 0), True)


async def test_one_wrong_bit_in_each_block_shows(a, b):
    there = await stored(a, prompt := fresh())
    await a.worker("spoil_host_memory")
    here, b.spoiled_tokens = await b.ask(prompt, peer=a.address), 960 // BLOCK
    assert (here.peer_tokens, here.tokens == there.tokens) == (960, False)
    await reset(a), await reset(b)


async def test_a_moved_answer_and_a_next_turn_find_the_outputs_kv(a, b):
    whole = (await stored(a, prompt := fresh(200), 300)).tokens
    moved = await b.ask(prompt, 300, peer=a.address, earlier=whole[:150])
    assert (moved.tokens, sources(moved)) == (whole, (320, 0, 320))
    await reset(b)
    assert sources(await b.ask(prompt + whole + fresh(100), peer=a.address)) == (448, 0, 448)


async def test_each_sequence_of_a_prompt_waits_for_the_one_pull(a, b):
    before = await b.metric("prompt_tokens_cached_total")
    for _ in range(20):  # which of them pulls, and which loads, is a race
        await stored(a, prompt := fresh())
        assert sources(await b.ask(prompt, peer=a.address, n=3, temperature=1)) == (960, 0, 960)
    assert await b.metric("prompt_tokens_cached_total") == before + 20 * 3 * 960


async def test_a_holding_follows_its_prompt_out_of_each_tier(b):
    first = await stored(b, prompt := fresh())
    assert first.held_at_first[0] == 960
    await evict(b, GPU_TOKENS)
    await holds(b, first.holding_id, [0, 960])
    loaded = await stored(b, prompt)
    assert (loaded.tokens, sources(loaded), loaded.fetch_s > 0) == (first.tokens, (960, 960, 0), True)
    await evict(b, GPU_TOKENS)
    skipped = await stored(b, prompt, skip_host=True)
    assert (skipped.tokens, sources(skipped)) == (first.tokens, (0, 0, 0))
    await evict(b, HOST_TOKENS)
    await holds(b, skipped.holding_id, [0, 0])
    assert (await b.ask(prompt)).cached == 0


async def test_a_block_that_was_computed_twice_is_held_until_both_copies_are_gone(b):
    await reset(b)
    await stored(b, prompt := fresh(BLOCK))
    await b.ask(fresh(GPU_TOKENS - 6 * BLOCK))
    again = await stored(b, prompt)  # vLLM computes a prompt's last token, and so here its whole block
    await stored(b, fresh(4 * BLOCK))  # which takes the older copy
    assert await b.held(again.holding_id) == [BLOCK, BLOCK]
    assert sources(await b.ask([*prompt, 1])) == (BLOCK, 0, 0)


@pytest.mark.parametrize("how", ["reset", "sleep"])
async def test_an_idle_engine_tells_that_it_has_emptied_both_tiers(b, how):
    seen = await stored(b, prompt := fresh())
    await (reset(b) if how == "reset" else b.call("sleep", level=1))
    await holds(b, seen.holding_id, [0, 0])
    await b.call("resume")
    assert (await b.ask(prompt)).cached == 0


async def test_a_caller_cannot_name_a_peer_or_a_holding(a, b):
    await stored(a, prompt := fresh())
    host, port = a.address.split(":")
    source = {"kv_request_id": "own", "remote_host": host, "remote_port": port}
    forged = {"vllm_xargs": {"dpmesh_kv": ["r.0", 77_777, a.address]}}
    seen = await b.ask(prompt, kv_transfer_params={"remote_kv_source": source}, **forged)
    assert (seen.cached, await b.held(77_777)) == (0, None)


async def test_kv_does_not_cross_salts(a, b):
    await stored(a, prompt := fresh(), cache_salt="one")
    for salt, cached in [(None, 0), ("two", 0), ("one", 960)]:
        assert (await b.ask(prompt, peer=a.address, cache_salt=salt)).cached == cached


async def test_kv_crosses_only_between_loads_of_the_same_adapter(a, b, tmp_path):
    await a.call("put_adapter", source=tiny.adapter(tmp_path, 1))
    await stored(a, prompt := fresh(), model="tuned")
    assert (await b.ask(prompt, peer=a.address)).cached == 0
    for seed, expected in [(2, (0, 0, 0)), (1, (960, 0, 960)), (3, (0, 0, 0))]:
        await b.call("put_adapter", source=tiny.adapter(tmp_path, seed))
        assert sources(await b.ask(prompt, peer=a.address, model="tuned")) == expected


async def test_kv_crosses_only_between_the_same_weights(a, b, tmp_path):
    async def pulled():
        await stored(a, prompt := fresh())
        return (await b.ask(prompt, peer=a.address)).cached

    first, other = tiny.salted(tmp_path / "first", 1), tiny.salted(tmp_path / "other", 2)
    await update(a, 1, first)
    assert await pulled() == 0
    await update(b, 1, other)
    assert await pulled() == 0
    await update(b, 1, first)
    assert await pulled() == 960
    for engine, expected in [(a, 0), (b, 960)]:  # as after a trainer's transfer
        await engine.call("pause")
        await engine.call("take_version", version=2)
        await engine.call("resume")
        assert await pulled() == expected


async def test_requests_that_an_update_overtakes_leave_kv_of_the_new_weights_only(a, b, tmp_path):
    async def has_sequences(sequences):
        return (await b.state()).sequences == sequences

    await stored(a, pulled := fresh(), 100)
    running = asyncio.ensure_future(b.ask(kept := fresh(), 1500))
    await until(partial(has_sequences, 1))
    await b.call("pause")
    waiting = asyncio.ensure_future(b.ask(pulled, peer=a.address))
    await until(partial(has_sequences, 2))
    await update(b, 3, folder := tiny.salted(tmp_path, 3))
    assert (await waiting).cached == 0
    await running
    assert (await a.ask(kept, peer=(address := (await b.state()).kv_address))).cached == 0
    await update(a, 3, folder)
    assert sources(await a.ask(kept, peer=address)) == (960, 0, 960)
    assert (await a.worker("count_tokens"))["wrong"] == 0


async def test_a_reset_does_not_fail_on_requests_that_are_loading(b):
    prompts = [fresh(500) for _ in range(6)]
    expected = [(await stored(b, prompt)).tokens for prompt in prompts]
    await evict(b, GPU_TOKENS)
    await b.call("pause")
    asks = asyncio.gather(*map(b.ask, prompts))
    while not (await b.state()).used_blocks:
        await b.call("resume")
        await b.call("pause")
    await b.call("take_version", version=3)
    await b.call("resume")
    assert [seen.tokens for seen in await asks] == expected


async def same_weights(a, b, folder):
    for engine in (a, b):
        await update(engine, 9, tiny.salted(folder, 9))


async def pulls(a, b):
    there = await stored(a, prompt := fresh())
    here = await b.ask(prompt, peer=a.address)
    assert here.tokens == there.tokens
    return here.peer_tokens


@pytest.mark.parametrize("when", ["before it is asked", "mid-transfer", "mid-transfer, and over a reset"])
async def test_a_frozen_peer_costs_only_a_wait_and_spoils_nothing_as_it_wakes(a, b, when, tmp_path):
    await same_weights(a, b, tmp_path)
    await until(partial(pulls, a, b))
    there = await stored(a, prompt := fresh())
    losses = b.process.output.count(lost := f"peer {a.address} down")
    with ExitStack() as stack:
        stack.callback(a.core.resume)
        await a.worker("signal_mid_transfer", str(int(signal.SIGSTOP))) if "mid" in when else a.core.suspend()
        here = await b.ask(prompt, peer=a.address)
        assert (here.tokens, here.cached, a.core.status()) == (there.tokens, 0, psutil.STATUS_STOPPED)
        await until(lambda: b.process.output.count(lost) > losses)
        if "reset" in when:
            await reset(b)
        others = [fresh(2050) for _ in range(HOST_TOKENS // 2048)]  # which take all the memory that is free
        expected = [(await stored(b, other)).tokens for other in others]
    await until(partial(is_clean, a))
    loaded = [await b.ask(other) for other in others[1:]]
    assert [(seen.tokens, seen.host_tokens > 0) for seen in loaded] == [(each, True) for each in expected[1:]]
    await until(partial(pulls, a, b))


async def test_a_peer_that_is_killed_mid_transfer_costs_nothing_but_computing(a, b, tmp_path):
    """It is the last to use the pair."""
    await same_weights(a, b, tmp_path)
    first, second = await stored(a, prompt := fresh()), await stored(a, other := fresh())
    await a.worker("signal_mid_transfer", str(int(signal.SIGKILL)))
    for asked, there in [(prompt, first), (other, second)]:
        here = await b.ask(asked, peer=a.address)
        assert (here.tokens, here.cached) == (there.tokens, 0)
    await until(lambda: not a.core.is_running() or a.core.status() == psutil.STATUS_ZOMBIE)


async def test_host_memory_that_a_user_has_set_up_is_followed_and_their_events_are_published(a, tmp_path):
    a.process.interrupt()
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"ipc://{tmp_path}/events"}
    with starting(0, "--kv-offloading-size", GIB, "--kv-events-config", json.dumps(events)) as process:
        engine = driven.Driven(process, BOOT_LIMIT_S)
        state = await engine.state()
        assert (state.host_kv_tokens, state.kv_address) == (HOST_TOKENS, "")
        await engine.call("subscribe", endpoint=events["endpoint"])
        first = await stored(engine, prompt := fresh())
        await evict(engine, GPU_TOKENS)
        await holds(engine, first.holding_id, [0, 960])
        assert sources(await engine.ask(prompt, peer=a.address)) == (960, 960, 0)
        assert await engine.call("published") == ["BlockRemoved GPU", "BlockStored CPU", "BlockStored GPU"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data-parallel-size", 2], "it has several engine cores"),
        (["--scheduler-cls", "own_schedulers.Wrapping"], "its --scheduler-cls does not derive from vLLM's"),
    ],
)
async def test_an_engine_that_cannot_be_followed_keeps_host_memory_to_itself(engines, flags, cause):
    for each in engines:
        each.process.interrupt()
    with starting(GIB, *flags) as process:
        engine = driven.Driven(process, BOOT_LIMIT_S)
        assert f"shares none with others: {cause}" in process.output
        state = await engine.state()
        assert (state.follows_cache, state.kv_address) == (False, "")
        assert state.host_kv_tokens == (HOST_TOKENS if "cores" in cause else 0)
        assert (await engine.ask(fresh(), holding_id=1)).held_at_first is None
        await engine.ask(fresh(), 50)
        assert await engine.metric("kv_offload_store_bytes_total") > 0
