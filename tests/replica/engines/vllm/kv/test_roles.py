"""A mesh of one prefill and one decode replica of official vLLM, whose executors check the KV that moves."""

import asyncio
import json
import re

import pytest

from dpmesh.v1.fleet_pb2 import ROLE_DECODE, ROLE_PREFILL
from dpmesh.v1.lease_pb2 import MOVE_REASON_HAND_OVER
from tests.replica.engines.contract import GREEDY, ids
from tests.support.caller import COMPLETIONS
from tests.support.engines import BOOT_LIMIT_S, MODEL, REAL_ENV, TIMED_ENV, TIMED_FLAGS, real_bin, timed_bin
from tests.support.processes import dpctl, error_line, running, starting_up
from tests.support.waiting import until

pytestmark = [pytest.mark.vllm, pytest.mark.extra]

FLAGS = ["--name", "m", "--replicas", 1, "--kv-share", 0.02, *TIMED_FLAGS]
ENV = TIMED_ENV | {"VLLM_SERVER_DEV_MODE": "1", "TIMED_KV_TOKENS": "32768", "TIMED_SPEED": "0.3"}
ASKED = {"max_tokens": 40, "return_token_ids": True, **GREEDY}


@pytest.fixture(scope="module")
def up():
    with starting_up(MODEL, *FLAGS, "--role", "prefill", bin=timed_bin(), env=ENV) as up:
        joining = "--role", "decode", "--join", up.wait_ready(BOOT_LIMIT_S).scheduler
        with running(timed_bin() / "dpctl", "up", MODEL, *FLAGS, *joining, env=ENV):
            assert up.dpctl("wait", "--ready", 2, limit_s=BOOT_LIMIT_S).returncode == 0
            yield up


@pytest.fixture
async def caller(up):
    async with up.calling() as caller:
        caller.roles = {replica.info.role: replica.info.id for replica in await caller.ready()}
        yield caller
        await caller.until_idle()


def only(caller, role):
    return caller.with_headers({"x-dpmesh-replica": caller.roles[role]})


async def pulled_tokens(caller):
    """By vLLM's own count on the decode replica."""
    async with caller.http.get(f"{caller.url}/replicas/{caller.roles[ROLE_DECODE]}/metrics") as response:
        pattern = r'^vllm:prompt_tokens_cached_by_source_total{.*source="p2p".* (\S+)$'
        return sum(map(float, re.findall(pattern, await response.text(), re.M)))


async def answer(caller, prompt, stream):
    async with caller.post(COMPLETIONS, prompt=prompt, stream=stream, **ASKED) as response:
        text = await response.text()
    bodies = re.findall(r"^data: ({.*)$", text, re.M) if stream else [text]
    tokens = [token for body in bodies for token in json.loads(body)["choices"][0]["token_ids"]]
    return tokens, response.headers["x-request-id"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hand_over_brings_its_kv_and_gives_the_unbroken_answer(caller, stream):
    before = await pulled_tokens(caller)
    tokens, request_id = await answer(caller, prompt := ids(2000, int(stream)), stream)
    await caller.until_idle()
    _, second = await caller.client.explain(request_id)
    assert (second.move, second.candidates[0].replica_id) == (
        MOVE_REASON_HAND_OVER,
        caller.roles[ROLE_DECODE],
    )
    assert (second.peer_tokens, await pulled_tokens(caller) - before) == (1984, 1984)
    assert (await caller.post("/reset_prefix_cache")).ok
    assert tokens == (await answer(only(caller, ROLE_PREFILL), prompt, stream))[0]


async def test_many_hand_overs_at_once_move_no_wrong_byte(caller):
    before = await pulled_tokens(caller)
    prompts = [ids(700, 9) + ids(100 * n + 28, 10 + n) for n in range(24)]
    answers = await asyncio.gather(*(answer(caller, prompt, True) for prompt in prompts))
    assert {len(tokens) for tokens, _ in answers} == {40}
    assert await pulled_tokens(caller) > before
    counts = (await caller.json("/collective_rpc", method="count_tokens"))["results"]
    assert [(each["checked"] > 0, each["wrong"]) for each in counts] == [(True, 0)] * 2


async def test_a_prefill_replica_that_is_killed_returns_and_is_pulled_from_again(up, caller):
    async def pulls_again():
        before = await pulled_tokens(caller)
        await answer(caller, ids(2000, next(seeds)), True)
        return await pulled_tokens(caller) > before

    seeds, decode = iter(range(100, 10_000)), caller.roles[ROLE_DECODE]
    (old,) = [replica.info for replica in await caller.ready() if replica.info.id != decode]
    next(process for process in up.family() if process.pid == old.pid).kill()
    assert len((await answer(caller, ids(2000, 99), True))[0]) == 40

    async def is_back():
        return any(
            each.info.role == ROLE_PREFILL and each.info.pid != old.pid for each in await caller.ready()
        )

    await until(is_back, limit_s=BOOT_LIMIT_S)
    await until(pulls_again)
    regions = {each.path for p in up.family() for each in p.memory_maps() if "vllm_offload_" in each.path}
    assert len(regions) == 1  # that of the dead one has gone with its engine core


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--kv-offloading-size", 1], "leave out either it or --kv-offloading-size"),
        (["--no-enable-prefix-caching"], "--no-enable-prefix-caching turns that off"),
        ([], "a CPU build of vLLM"),
    ],
)
def test_what_cannot_work_with_a_share_is_refused(unused_tcp_port, flags, named):
    words = ["replica", MODEL, "--scheduler", f"127.0.0.1:{unused_tcp_port}", "--kv-share", 0.02, *flags]
    build = {"bin": timed_bin(), "env": TIMED_ENV} if flags else {"bin": real_bin(), "env": REAL_ENV}
    result = dpctl(*words, **build, limit_s=BOOT_LIMIT_S)
    assert (named in error_line(result), result.returncode) == (True, 2)


def test_the_extra_is_named_if_nixl_is_missing(unused_tcp_port, tmp_path):
    (tmp_path / "nixl.py").write_text("raise ImportError")
    words = [
        "replica",
        MODEL,
        "--scheduler",
        f"127.0.0.1:{unused_tcp_port}",
        "--kv-share",
        0.02,
        *TIMED_FLAGS,
    ]
    env = {"PYTHONPATH": f"{tmp_path}:{TIMED_ENV['PYTHONPATH']}"}
    assert "[kv] extra" in error_line(dpctl(*words, bin=timed_bin(), env=env, limit_s=BOOT_LIMIT_S))
