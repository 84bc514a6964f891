"""The official vLLM wheel, with a pause in place of the forward pass."""

import asyncio
import json
from functools import partial

import pytest

from tests.engines.contract import LIMITS, Contract
from tests.support.caller import COMPLETIONS, HELLO, WEATHER_TOOL
from tests.support.engines import BOOT_LIMIT_S, MODEL, TIMED_ENV, TIMED_FLAGS, timed_bin
from tests.support.processes import dpctl, error_line, starting_up

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def up():
    flags = ["--override-generation-config", '{"temperature": 0.6}']
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    env = {**TIMED_ENV, "TIMED_SPEED": "0.15", "TIMED_REQUEST_LOG": "requests.jsonl"}
    with starting_up(MODEL, *LIMITS, *TIMED_FLAGS, *flags, bin=timed_bin(), env=env) as up:
        yield up.wait_ready(BOOT_LIMIT_S)


class TestContract(Contract):
    pass


@pytest.fixture
async def caller(up):
    async with up.calling() as caller:
        yield caller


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


@pytest.mark.parametrize("tokens_at_a_time", [1, 3, 1000])
async def test_parallel_tool_calls_do_not_depend_on_chunk_size_or_a_slow_reader(caller, tokens_at_a_time):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Paris", "東京")]
    text = "".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)
    script = (await caller.json("/tokenize", prompt=f"{text}<|im_end|>"))["tokens"]
    extra = {"vllm_xargs": {"script": script}, "stream_interval": tokens_at_a_time}
    options = {"model": "m", "messages": HELLO, "tools": [WEATHER_TOOL], "extra_body": extra}

    (whole,) = (await caller.openai.chat.completions.create(**options)).choices
    async with caller.openai.chat.completions.stream(**options) as stream:
        await caller.until_idle()  # the slowest reader: it starts when the engine has finished
        (streamed,) = (await stream.get_final_completion()).choices
    for choice in (whole, streamed):
        found = [call.function for call in choice.message.tool_calls]
        assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in found] == calls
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


async def test_an_unstreamed_call_outlives_the_death_of_the_engine_core(up, caller):
    ask = {"prompt": "Once", "max_tokens": 100, "temperature": 0}
    unbroken = await caller.json(COMPLETIONS, **ask)
    await caller.until_idle()
    answer = asyncio.create_task(caller.json(COMPLETIONS, **ask))
    await caller.until_sequences(1)
    (core,) = [
        process
        for process in up.family()
        if "spawn_main" in str(process.cmdline()) or "EngineCore" in process.name()
    ]
    core.kill()
    assert (await answer)["choices"] == unbroken["choices"]
    assert [replica.restarts for replica in await caller.ready()] == [1]


@pytest.mark.parametrize(
    ("flags", "exit_code", "cause"),
    [
        (["--max-num-sequences", 4], 2, "--max-num-sequences"),
        (["--max-model-len", 10**7], 1, "max_model_len"),
    ],
)
def test_a_wrong_flag_or_a_failed_load_ends_with_the_cause(flags, exit_code, cause, unused_tcp_port):
    words = ["replica", MODEL, "--scheduler", f"127.0.0.1:{unused_tcp_port}", *TIMED_FLAGS, *flags]
    result = dpctl(*words, bin=timed_bin(), env=TIMED_ENV, limit_s=BOOT_LIMIT_S)
    assert cause in error_line(result)
    assert result.returncode == exit_code
