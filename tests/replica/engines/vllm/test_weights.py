"""Pausing, sleep and new weights on two replicas of official vLLM, with the timed executor."""

import asyncio

import pytest

from dpmesh.v1.inference_pb2 import FINISH_REASON_ABORT, FINISH_REASON_LENGTH
from tests.replica.engines.vllm import tiny
from tests.support import engines
from tests.support.caller import COMPLETIONS
from tests.support.processes import error_line, starting_up

pytestmark = [pytest.mark.vllm, pytest.mark.extra]
PROMPT = {"model": "m", "prompt": [7] * 100, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def up():
    flags = ["--name", "m", "--replicas", 2, "--stall-timeout", 5, "--enable-prompt-tokens-details"]
    env = engines.TIMED_ENV | {"TIMED_SPEED": "0.2", "VLLM_SERVER_DEV_MODE": "1"}
    with starting_up(engines.MODEL, *flags, *engines.TIMED_FLAGS, bin=engines.timed_bin(), env=env) as up:
        up.wait_ready(engines.BOOT_LIMIT_S)
        assert up.dpctl("wait", "--ready", 2, limit_s=engines.BOOT_LIMIT_S).returncode == 0
        yield up


@pytest.fixture
async def caller(up):
    async with up.calling() as caller:
        yield caller


async def completed(caller, tokens=3):
    async with caller.post(COMPLETIONS, max_tokens=tokens, **PROMPT) as got:
        body = await got.json()
        return body["choices"][0], got.headers["x-dpmesh-weight-version"], body["usage"]


async def test_an_update_changes_every_replicas_answer_and_clears_its_cache(up, caller, tmp_path):
    old = [await completed(caller) for _ in range(6)]
    assert old[-1][2]["prompt_tokens_details"]["cached_tokens"] > 0
    before = (await caller.client.weights()).spec.version
    updated = await asyncio.to_thread(up.dpctl, "weights", "update", tiny.salted(tmp_path, 1))
    assert f"serving on 2 replica(s), at version {before + 1}" in updated.stdout
    first, version, usage = await completed(caller)
    assert (version, (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)) == (str(before + 1), 0)
    assert first["token_ids"] != old[0][0]["token_ids"]
    assert {r.info.weight_version for r in await caller.ready()} == {before + 1}


@pytest.mark.parametrize("mode", ["wait", "abort", "keep"])
async def test_running_requests_finish_abort_or_go_on(caller, tmp_path, mode):
    async def typed():
        stream = caller.client.generate("Once", model="m", temperature=0, max_tokens=100)
        return [response async for response in stream]

    running = asyncio.gather(completed(caller, 100), typed())
    await caller.until_sequences(2)
    await asyncio.sleep(0.5)
    new = (await caller.client.update_weights(tiny.salted(tmp_path, len(mode)), mode=mode)).spec.version
    (choice, versions, _), responses = await running
    expected = [new - 1, new] if mode == "keep" else [new - 1]
    assert versions == ",".join(map(str, expected))
    assert sorted({response.weight_version for response in responses}) == expected
    assert choice["finish_reason"] == ("abort" if mode == "abort" else "length")
    reason = FINISH_REASON_ABORT if mode == "abort" else FINISH_REASON_LENGTH
    assert responses[-1].outputs[0].finish_reason == reason


@pytest.mark.parametrize(
    ("stop", "asks", "start"),
    [("/pause?mode=keep", "is_paused", "/resume"), ("/sleep?level=2&mode=keep", "is_sleeping", "/wake_up")],
)
async def test_a_stopped_engine_keeps_its_requests_past_the_stall_timeout(caller, stop, asks, start):
    unbroken, pids = await completed(caller, 60), [r.info.pid for r in await caller.ready()]
    running = asyncio.ensure_future(completed(caller, 60))
    await caller.until_sequences(1)
    await caller.json(stop)
    await asyncio.sleep(7)
    assert not running.done()
    assert await (await caller.http.get(f"{caller.url}/{asks}")).json() == {asks: True}
    await caller.json(start)
    assert (await running)[0] == unbroken[0]
    assert [r.info.pid for r in await caller.ready()] == pids


async def test_weights_that_cannot_work_are_refused_with_the_cause(up, caller, tmp_path):
    def refusal():
        return error_line(up.dpctl("weights", "update", tmp_path))

    before = await completed(caller)
    assert "has no safetensors files" in refusal()
    tiny.salted(tmp_path, 9)
    (tmp_path / "config.json").write_text('{"hidden_size": 3}')
    assert "its hidden_size is 3, not 576" in refusal()
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(90)
    assert "cannot be read" in refusal()
    assert (await completed(caller))[:2] == before[:2]


async def test_a_trainers_calls_pass_through_vllms_own_routes(caller):
    before = (await caller.client.weights()).spec.version
    assert await (await caller.http.get(f"{caller.url}/get_world_size")).json() == {"world_size": 2}
    await caller.json("/init_weight_transfer_engine", init_info={"rank_offset": 1, "world_size": 3})
    await caller.json("/start_weight_update")
    await caller.json("/update_weights", update_info={"names": []})
    assert (await caller.json("/finish_weight_update"))["failed_replicas"] == {}
    assert (await caller.post("/reset_prefix_cache")).ok
    assert (await completed(caller))[1] == str(before + 1)
