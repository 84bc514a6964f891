"""The official vLLM wheel, with a pause in place of the forward pass."""

import asyncio
import json
import signal
from functools import partial

import openai
import pytest

from dpmesh._tasks import background
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.starts import http_start
from dpmesh.v1.operations_pb2 import UsageRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.continuation.cutting import FEW_SHAPES, check_cuts
from tests.continuation.journals import check_bad_journals, check_hit_past_the_prompt
from tests.continuation.shapes import MARK_ID
from tests.replica.engines.contract import ENDLESS, LIMITS, SLOTS, Contract, collect, ids
from tests.replica.engines.vllm.kv.reported import check_holdings
from tests.replica.engines.vllm.ranks import check_ranks
from tests.replica.engines.vllm.sliced import check_slices
from tests.support.caller import CHAT, COMPLETIONS, HELLO, WEATHER_TOOL
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import dpctl, error_line, running, starting_up
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.vllm

USAGE_WORDS = ("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")
SPEED = 0.15  # slow enough to watch a prefill
CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Paris", "東京")]


@pytest.fixture(scope="module")
def up():
    flags = ["--override-generation-config", '{"temperature": 0.6}']
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--stall-timeout", 10]
    env = {**TIMED_ENV, "TIMED_SPEED": str(SPEED), "TIMED_REQUEST_LOG": "requests.jsonl"}
    env["TIMED_SCRIPT_MARK"] = str(MARK_ID)
    with starting_up(MODEL, *LIMITS, *TIMED_FLAGS, *flags, bin=timed_bin(), env=env) as up:
        yield up.wait_ready(BOOT_LIMIT_S)


class TestContract(Contract):
    pass


@pytest.fixture
async def caller(up):
    async with up.calling() as caller:
        yield caller


async def test_the_slices_of_a_request_merge_into_this_vllms_own_shapes(caller):
    assert [choice["index"] for choice in await check_slices(caller)] == [0, 1, 2, 3]


async def test_a_hopeless_request_gets_vllms_own_refusal_while_the_engine_is_full(caller):
    hopeless = [
        (COMPLETIONS, {"prompt": [1] * 5000}),
        (COMPLETIONS, {"prompt": [10**6]}),  # outside the vocabulary, which only the engine's own check finds
        (CHAT, {"messages": [{"role": "user", "content": "word " * 5000}], "stream": True}),
        (CHAT, {"messages": "Hello"}),
        ("/v1/messages", {"model": "m", "messages": HELLO}),
    ]

    async def refusal(path, body):
        async with caller.post(path, **body) as response:
            return response.status, await response.json()

    when_idle = [await refusal(*each) for each in hopeless]
    async with caller.post(
        COMPLETIONS, prompt="a", n=SLOTS, stream=True, **ENDLESS | {"temperature": 1}
    ) as holder:
        good = asyncio.ensure_future(caller.json(COMPLETIONS, prompt="b", max_tokens=2))
        await caller.until_queued(1)
        assert await asyncio.gather(*(refusal(*each) for each in hopeless)) == when_idle
        assert ({status for status, _ in when_idle}, good.done()) == ({400}, False)
        await caller.until_sequences(SLOTS)
        holder.close()
    assert (await good)["usage"]["completion_tokens"] == 2
    await caller.until_idle()


async def test_a_stream_that_states_no_usage_is_counted_like_one_that_does(caller):
    asked = {"model": "m", "max_tokens": 5, "temperature": 0}
    for path, body in [
        (COMPLETIONS, {"prompt": ["Once", "upon a time"], "n": 2, "temperature": 1}),
        (CHAT, {"messages": HELLO}),
        ("/v1/messages", {"messages": HELLO}),
    ]:
        for stream in (True, False):
            options = {
                "json": asked | body | {"stream": stream},
                "headers": {"x-dpmesh-tenant": f"{path} {stream}"},
            }
            text = await (await caller.http.post(caller.url + path, **options)).text()
        usage = json.loads(text)["usage"]
        stated = [usage.get(a, usage.get(b)) for a, b in zip(*USAGE_WORDS, strict=True)]
        tenants = (await ShimStub(caller.channel).GetUsage(UsageRequest())).tenants
        assert [[t.prompt_tokens, t.output_tokens] for t in tenants if t.tenant.startswith(path)] == [
            stated
        ] * 2


def seen_by_the_engine(up):
    return json.loads((up.folder / "requests.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize("door", ["http", "grpc"])
async def test_unset_takes_the_models_default_and_zero_stays_zero(up, caller, door):
    async def ask(**sampling):
        if door == "http":
            await caller.json(COMPLETIONS, prompt="Once", max_tokens=1, **sampling)
        else:
            await caller.text("Once", max_tokens=1, **sampling)
        seen = seen_by_the_engine(up)
        return seen["temperature"], seen["seed"], seen["logprobs"]

    assert await ask() == (0.6, None, None)
    assert await ask(temperature=0, seed=0, logprobs=0) == (0, 0, 0)
    assert await ask(seed=2**53 + 1) == (0.6, 2**53 + 1, None)


async def tool_script(caller):
    text = "".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in CALLS)
    return (await caller.json("/tokenize", prompt=f"{text}<|im_end|>"))["tokens"]


@pytest.mark.parametrize("tokens_at_a_time", [1, 3, 1000])
async def test_parallel_tool_calls_do_not_depend_on_chunk_size_or_a_slow_reader(caller, tokens_at_a_time):
    script = await tool_script(caller)
    extra = {"vllm_xargs": {"script": script}, "stream_interval": tokens_at_a_time}
    options = {"model": "m", "messages": HELLO, "tools": [WEATHER_TOOL], "extra_body": extra}

    (whole,) = (await caller.openai.chat.completions.create(**options)).choices
    async with caller.openai.chat.completions.stream(**options) as stream:
        await caller.until_idle()  # the slowest reader: it starts when the engine has finished
        (streamed,) = (await stream.get_final_completion()).choices
    for choice in (whole, streamed):
        found = [call.function for call in choice.message.tool_calls]
        assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in found] == CALLS
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"


async def test_responses_messages_and_tokenize_answer_streamed_and_not(caller):
    create = partial(caller.openai.responses.create, model="m", input="Hello", max_output_tokens=4)
    assert (await create()).usage.output_tokens == 4
    assert "response.output_text.delta" in [event.type async for event in await create(stream=True)]

    message = {"model": "m", "messages": HELLO, "max_tokens": 4}
    whole = await caller.json("/v1/messages", **message)
    assert whole["usage"]["output_tokens"] == 4
    assert "message_stop" in [event["type"] for event in await caller.events("/v1/messages", **message)]
    assert (await caller.json("/v1/messages/count_tokens", **message))["input_tokens"] > 1

    tokens = (await caller.json("/tokenize", prompt="海 naïve"))["tokens"]
    assert (await caller.json("/detokenize", tokens=tokens))["prompt"] == "海 naïve"


async def test_a_caller_cannot_make_the_replica_fetch_an_address(caller):
    visits = []
    async with await asyncio.start_server(lambda *stream: visits.append(stream), "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/cat.png"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        with pytest.raises(openai.BadRequestError):
            await caller.openai.chat.completions.create(model="m", messages=messages)
    assert not visits


async def test_cached_tokens_and_speed_counters_reach_the_scheduler(caller):
    (before,) = await caller.loads()
    for _ in range(2):
        usage = (await collect(caller.client.generate(ids(700, 30), max_tokens=5, ignore_eos=True)))[-1].usage
        await caller.until_idle()
    (after,) = await caller.loads()
    assert usage.cached_tokens == 640
    assert after.prefilled_tokens - before.prefilled_tokens == 700 + 60
    assert after.decoded_tokens - before.decoded_tokens == 10
    assert after.busy_s - before.busy_s >= 0.9 * 10 * 0.006 / SPEED


async def test_an_unstreamed_request_reports_its_first_token_long_before_its_end(caller):
    """Isolation shows it: that ends a few steps after the first token."""
    body = json.dumps({"prompt": "Once", "max_tokens": 1900, "ignore_eos": True}).encode()
    model, start = http_start(COMPLETIONS, body, {})
    start.isolate = True

    async def suspect():
        async with calling(caller.client._router, model, start):
            pass

    async with background(suspect()) as running_on:
        await until(partial(has_decoded, caller, (await caller.loads())[0].decoded_tokens + 1))
        assert await caller.text("Once", max_tokens=1, timeout_s=30)
        assert not running_on.done()
    await caller.until_idle()


def engine_core(up):
    (core,) = [process for process in up.family() if "EngineCore" in " ".join(process.cmdline())]
    return core


def streamed(events):
    """What a stream says, whatever its chunks."""
    *chunks, usage, _ = events
    choices = [chunk["choices"][0] for chunk in chunks]
    deltas = [choice.get("delta", {}) for choice in choices]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
    logprobs = [entry for c in choices for entry in (c.get("logprobs") or {}).get("content") or ()]
    return {
        "envelopes": len({(chunk["id"], chunk["created"]) for chunk in (*chunks, usage)}),
        "text": "".join(
            d.get("content") or c.get("text") or "" for d, c in zip(deltas, choices, strict=True)
        ),
        "calls": [call["index"] for call in calls if call.get("id")],
        "arguments": "".join(call["function"].get("arguments") or "" for call in calls),
        "logprobs": [(entry["token"], entry["logprob"]) for entry in logprobs],
        "finish": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "tokens": (usage["usage"]["prompt_tokens"], usage["usage"]["completion_tokens"]),
    }


@pytest.mark.parametrize(
    "fault",
    [
        signal.SIGKILL,
        *(pytest.param(each, marks=pytest.mark.extra) for each in (signal.SIGSTOP, signal.SIGTERM)),
    ],
    ids=lambda fault: fault.name,
)
async def test_every_kind_of_answer_outlives_the_engine_core(up, caller, fault):
    common = {"temperature": 0, "max_tokens": 150, "stream_options": {"include_usage": True}}
    text = await caller.text("Once", temperature=0, max_tokens=150)
    asks = [
        (CHAT, {"messages": HELLO, "logprobs": True, **common}),
        (COMPLETIONS, {"prompt": "Once", "stop": text[10:-30], **common}),
    ]
    unbroken = await asyncio.gather(*(caller.events(path, **body) for path, body in asks))
    await caller.until_idle()
    (replica,) = await caller.ready()
    broken = asyncio.gather(
        *(caller.events(path, **body) for path, body in asks),
        caller.text("Once", temperature=0, max_tokens=150),
        caller.json(COMPLETIONS, prompt="Once", temperature=0, max_tokens=150),
    )
    await caller.until_sequences(4)
    await until(partial(has_decoded, caller, replica.load.decoded_tokens + 80))
    core = engine_core(up)
    core.send_signal(fault)
    *streams, typed, whole = await broken
    assert list(map(streamed, streams)) == list(map(streamed, unbroken))
    assert typed == whole["choices"][0]["text"] == text
    assert [again.restarts for again in await caller.ready()] == [replica.restarts + 1]
    assert not core.is_running() or core.status() == "zombie"


async def has_decoded(caller, tokens):
    return (await caller.loads())[0].decoded_tokens >= tokens


@pytest.mark.parametrize("shape", [*FEW_SHAPES, "automatic tools", "messages with a tool", "unstreamed chat"])
async def test_an_answer_is_unchanged_by_two_lost_connections(up, shape):
    assert await check_cuts(up.scheduler, shape, [(2, 3), (7, 1)], hows=["kill"])


async def test_the_scheduler_is_told_what_is_cached(up, caller):
    await check_holdings(up, caller)


async def test_a_cache_hit_may_reach_past_the_prompt(caller):
    await check_hit_past_the_prompt(caller)


async def test_a_journal_that_does_not_fit_is_refused_and_the_engine_lives(caller):
    await check_bad_journals(caller)


@pytest.mark.extra
def test_a_replica_run_alone_takes_its_engine_with_it_when_killed(up):
    words = ["replica", MODEL, "--name", "alone", "--scheduler", up.scheduler, *TIMED_FLAGS]
    with running(timed_bin() / "dpctl", *words, env=TIMED_ENV) as replica:
        replica.expect("EngineCore", BOOT_LIMIT_S)  # it is still loading
        assert engine_core(replica)
        replica.popen.kill()
        wait_until(lambda: not replica.family())


def test_a_wrong_flag_is_named(unused_tcp_port):
    words = ["replica", MODEL, "--scheduler", f"127.0.0.1:{unused_tcp_port}", "--max-num-sequences", 4]
    result = dpctl(*words, bin=timed_bin(), env=TIMED_ENV, limit_s=BOOT_LIMIT_S)
    assert "--max-num-sequences" in error_line(result)
    assert result.returncode == 2


def test_a_failed_load_ends_with_its_cause(unused_tcp_port):
    words = ["replica", MODEL, "--scheduler", f"127.0.0.1:{unused_tcp_port}", "--max-model-len", 10**7]
    result = dpctl(*words, *TIMED_FLAGS, bin=timed_bin(), env=TIMED_ENV, limit_s=BOOT_LIMIT_S)
    assert "max_model_len" in error_line(result)


def test_vllm_takes_each_ranks_arguments_and_a_dense_model_is_refused(tmp_path):
    check_ranks(timed_bin(), TIMED_ENV, tmp_path)
