"""Real weights on a CPU, beside plain `vllm serve` with the same flags."""

import json
import math
import os
import shutil
import signal
import socket

import openai
import pytest

from dpmesh import MeshError
from tests.continuation.cutting import FEW_SHAPES, check_cuts
from tests.continuation.journals import check_bad_journals, check_hit_past_the_prompt
from tests.replica.engines.contract import GREEDY, LIMITS, Contract, collect, ids
from tests.replica.engines.vllm import tiny
from tests.replica.engines.vllm.kv.reported import check_holdings
from tests.replica.engines.vllm.ranks import check_ranks
from tests.replica.engines.vllm.sliced import check_slices
from tests.support.caller import CITY, WEATHER_TOOL, joined
from tests.support.engines import BOOT_LIMIT_S, MODEL, REAL_ENV, REAL_FLAGS, named_vllm, real_bin
from tests.support.processes import running, starting_up

pytestmark = pytest.mark.vllm

FLAGS = [*REAL_FLAGS, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
FLAGS += ["--enable-lora", "--max-lora-rank", "8", "--lora-target-modules", "o_proj"]  # with one slot
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def port():
    """It stays bound, so that nobody is given it before vLLM binds it too."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(scope="module")
def servers(port, tmp_path_factory):
    """They load side by side."""
    serve = [real_bin() / "vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", port]
    serve += ["--served-model-name", *LIMITS[1:], *FLAGS]
    serve += ["--lora-modules", f"sql={tiny.adapter(tmp_path_factory.mktemp('sql'), seed=1)}"]
    with (
        starting_up(MODEL, *LIMITS, *FLAGS, bin=real_bin(), env=REAL_ENV) as up,
        running(*serve, env=REAL_ENV | named_vllm(tmp_path_factory.mktemp("alias"))) as plain,
    ):
        plain.expect("Application startup complete", BOOT_LIMIT_S)
        yield up.wait_ready(BOOT_LIMIT_S), f"http://127.0.0.1:{port}/v1"


@pytest.fixture(scope="module")
def up(servers):
    return servers[0]


@pytest.fixture
async def caller(up):
    async with up.calling() as caller:
        yield caller


@pytest.fixture
async def plain(servers):
    async with openai.AsyncOpenAI(base_url=servers[1], api_key="none") as sdk:
        yield sdk


class TestContract(Contract):
    pass


def comparable(completion):
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.content, calls, choice.finish_reason, completion.usage.model_dump()


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def both(caller, plain, **options):
    options = {"model": "m", "messages": QUESTION, "temperature": 0, **options}
    ours, theirs = [await sdk.chat.completions.create(**options) for sdk in (caller.openai, plain)]
    assert comparable(ours) == comparable(theirs)
    return ours


async def test_greedy_text_and_usage_equal_plain_vllms_up_to_the_natural_end(caller, plain):
    whole = await both(caller, plain)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    typed = await collect(caller.client.chat(QUESTION, temperature=0))
    assert joined(typed) == whole.choices[0].message.content
    usage = typed[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        whole.usage.prompt_tokens,
        whole.usage.completion_tokens,
    )


async def test_a_seeded_sample_at_the_default_temperature_equals_plain_vllms(caller, plain):
    await both(caller, plain, temperature=openai.omit, seed=0, max_tokens=12)


async def test_a_seeded_request_that_is_split_equals_the_whole_one(caller):
    choices = await check_slices(caller)
    assert len({choice["message"]["content"] for choice in choices}) > 2  # so the seeds matter


async def test_a_json_schema_behaves_as_on_plain_vllm(caller, plain):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    whole = await both(caller, plain, response_format=schema, max_tokens=40)
    assert "city" in json.loads(whole.choices[0].message.content)


async def test_a_tool_call_behaves_as_on_plain_vllm(caller, plain):
    """A model this small needs an example of the format, and a grammar to hold it to that."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    turns = {"user": "Weather in Rome?", "assistant": call}.items()
    messages = [
        *({"role": r, "content": c} for r, c in turns),
        {"role": "user", "content": "Weather in Oslo?"},
    ]
    options = {"messages": messages, "tools": [WEATHER_TOOL], "tool_choice": "required", "max_tokens": 60}
    whole = await both(caller, plain, **options)
    assert [call.function.name for call in whole.choices[0].message.tool_calls or ()] == ["weather"], whole


async def test_an_adapter_answers_as_on_plain_vllm_and_its_replacement_from_no_cache(caller, plain, tmp_path):
    async def answer(model="sql"):
        responses = await collect(caller.client.generate(ids(140, 40), model=model, max_tokens=4, **GREEDY))
        return joined(responses), responses[-1].usage.cached_tokens

    add, folder = caller.client.add_adapter, tmp_path / "sql"
    await add("sql", tiny.adapter(folder, seed=1))
    assert (await both(caller, plain, model="sql", max_tokens=4)).model == "sql"
    (base, _), (old, _) = await answer("m"), await answer()
    bad = {
        "max_lora_rank": tiny.adapter(tmp_path / "a", 1, rank=16),
        "another model": tiny.adapter(tmp_path / "b", 1, 64),
    }
    bad["header"] = tiny.adapter(tmp_path / "c", 1)
    os.truncate(tmp_path / "c" / "adapter_model.safetensors", 100)
    for cause, source in bad.items():
        with pytest.raises(MeshError, match=f"does not load on replica .*{cause}"):
            await add("sql", source)
    await add("other", tiny.adapter(tmp_path / "other", seed=3))
    await caller.client.remove_adapter("other")
    shutil.rmtree(folder)  # the other has evicted it, so vLLM must read it again
    assert await answer() == (old, 128)

    await add("sql", tiny.adapter(folder, seed=2))
    new, cached_tokens = await answer()
    assert len({base, old, new}) == 3
    assert cached_tokens == 0
    await caller.client.remove_adapter("sql")
    with pytest.raises(openai.NotFoundError):
        await caller.openai.completions.create(model="sql", prompt="a")
    assert (await answer("m"))[0] == base


@pytest.mark.parametrize("shape", FEW_SHAPES[:2])
async def test_an_answer_is_unchanged_by_two_lost_connections(up, shape):
    await check_cuts(up.scheduler, shape, [(4, 3)], hows=["kill"])


async def test_the_scheduler_is_told_what_is_cached(up, caller):
    await check_holdings(up, caller)


async def test_a_cache_hit_may_reach_past_the_prompt(caller):
    await check_hit_past_the_prompt(caller)


async def test_a_journal_that_does_not_fit_is_refused_and_the_engine_lives(caller):
    await check_bad_journals(caller)


async def test_after_sigkill_mid_stream_the_text_is_the_same_and_the_replica_returns(up, caller, tmp_path):
    """The stream is an adapter's, which the new process must load first."""

    async def logprob(model):
        (response,) = await collect(
            caller.client.generate("Once", model=model, max_tokens=1, logprobs=0, **GREEDY)
        )
        return response.outputs[0].logprobs[0].sampled.logprob

    await caller.client.add_adapter("sql", tiny.adapter(tmp_path, seed=1, spread=0.1))
    adapted = await logprob("sql")
    options = {"model": "sql", "messages": [{"role": "user", "content": "Tell me about Paris."}]}
    options |= {"temperature": 0, "max_tokens": 60, "stream_options": {"include_usage": True}, "stream": True}
    unbroken = await collect(await caller.openai.chat.completions.create(**options))
    stream = await caller.openai.chat.completions.create(**options)
    chunks = [await anext(stream) for _ in range(5)]
    os.kill((await caller.ready())[0].info.pid, signal.SIGKILL)
    chunks += await collect(stream)
    assert text_of(chunks) == text_of(unbroken)
    assert chunks[-1].usage == unbroken[-1].usage
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert [replica.restarts for replica in await caller.ready()] == [1]
    assert await logprob("sql") == pytest.approx(adapted, abs=1e-4)
    assert await logprob("m") != pytest.approx(adapted, abs=1e-3)
    await caller.client.remove_adapter("sql")


@pytest.mark.extra
async def test_an_embedding_model_joins_the_same_mesh(up, caller):
    words = ["replica", EMBEDDER, "--name", "e", "--scheduler", up.scheduler, *REAL_FLAGS]
    with running(real_bin() / "dpctl", *words, env=REAL_ENV) as replica:
        replica.expect("serves 'e'", BOOT_LIMIT_S)
        await caller.until_ready(2)
        reply = await caller.openai.embeddings.create(model="e", input=["a cat", "a kitten", "income tax"])
        cat, kitten, tax = (row.embedding for row in reply.data)
        assert math.dist(cat, kitten) < math.dist(cat, tax)
        with pytest.raises(MeshError, match="does not generate text"):
            await caller.text("Once", model="e")
        await caller.until_idle()


@pytest.mark.extra
def test_vllm_takes_each_ranks_arguments_and_a_dense_model_is_refused(tmp_path):
    check_ranks(real_bin(), REAL_ENV, tmp_path)
