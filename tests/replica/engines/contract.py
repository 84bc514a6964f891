"""What every engine must do behind the mesh. A subclass supplies `up`: one replica, started with LIMITS."""

import asyncio
import json
import random
import re
import time
from functools import partial

import grpc
import openai
import pytest

from dpmesh import MeshError
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import inference_pb2 as pb
from tests.support.caller import CHAT, COMPLETIONS, HELLO, joined
from tests.support.prometheus import VLLM_DASHBOARD, prometheus, scraping
from tests.support.waiting import until

SLOTS, STEP_TOKENS, CONTEXT = 4, 256, 2048
LIMITS = [
    *("--name", "m", "--max-num-seqs", SLOTS),
    *("--max-num-batched-tokens", STEP_TOKENS, "--max-model-len", CONTEXT),
]
GREEDY = {"temperature": 0, "ignore_eos": True}
ENDLESS = {"max_tokens": 1900, **GREEDY}


def ids(count, seed):
    return random.Random(seed).choices(range(1000, 9000), k=count)


async def collect(stream):
    return [item async for item in stream]


class Contract:
    has_own_metrics = True
    shows_prefill_chunks = True

    @pytest.fixture
    async def caller(self, up):
        async with up.calling() as caller:
            yield caller
            await caller.until_idle()

    async def own(self, caller, name):
        """One of vLLM's own metrics."""
        (replica,) = await caller.client.replicas()
        async with caller.http.get(f"{caller.url}/replicas/{replica.info.id}/metrics") as response:
            return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", await response.text(), re.M)))

    async def test_capacity_is_what_the_flags_say(self, caller):
        (replica,) = await caller.client.replicas()
        capacity = replica.info.capacity
        assert (capacity.max_num_seqs, capacity.max_num_batched_tokens) == (SLOTS, STEP_TOKENS)
        assert capacity.max_model_len == CONTEXT
        assert capacity.kv_tokens >= CONTEXT
        assert replica.info.weights
        assert [model.id async for model in caller.openai.models.list()] == ["m"]

    async def test_text_token_and_chat_prompts_stream_to_their_limit(self, caller):
        client, options = caller.client, {"max_tokens": 6, **GREEDY}
        streams = client.generate("Once", **options), client.generate(ids(9, 1), **options)
        answers = [await collect(stream) for stream in (*streams, client.chat(HELLO, **options))]
        for responses in answers:
            outputs = [output for response in responses for output in response.outputs]
            assert sum(len(output.token_ids) for output in outputs) == 6
            assert [o.finish_reason for o in outputs if o.finish_reason] == [pb.FINISH_REASON_LENGTH]
            assert [r.HasField("usage") for r in responses] == [False] * (len(responses) - 1) + [True]
            assert responses[-1].usage.completion_tokens == 6
            assert responses[0].request_id
            assert joined(responses)
        assert answers[1][-1].usage.prompt_tokens == 9

    async def test_every_door_gives_the_same_greedy_answer(self, caller):
        sampling = pb.SamplingParams(max_tokens=8, **GREEDY)
        request = pb.GenerateRequest(chat=pb.Chat(messages=HELLO), sampling=sampling)
        typed = await collect(caller.stub.Generate(request))
        options = {"model": "m", "messages": HELLO, "max_tokens": 8, "extra_body": GREEDY}
        whole = await caller.openai.chat.completions.create(**options)
        chunks = await collect(await caller.openai.chat.completions.create(**options, stream=True))
        assert whole.choices[0].message.content == joined(typed)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == joined(typed)
        assert whole.usage.prompt_tokens == typed[-1].usage.prompt_tokens

    async def test_a_greedy_answer_continues_from_its_own_tokens(self, caller):
        async def tokens(prompt, count):
            responses = await collect(caller.client.generate(prompt, max_tokens=count, **GREEDY))
            return [token for r in responses for output in r.outputs for token in output.token_ids]

        whole = await tokens(ids(8, 2), 8)
        assert await tokens(ids(8, 2) + whole[:4], 4) == whole[4:]

    async def test_cache_hits_are_counted(self, caller):
        (before,) = await caller.loads()
        answers = [await collect(caller.client.generate(ids(140, 4), max_tokens=1)) for _ in range(2)]
        await caller.until_idle()
        (after,) = await caller.loads()
        assert after.cached_tokens - before.cached_tokens == answers[1][-1].usage.cached_tokens == 128

    async def test_a_cache_salt_has_a_cache_of_its_own(self, caller):
        (before,) = await caller.loads()
        for salt in "aba":
            await caller.json(COMPLETIONS, prompt=ids(140, 41), max_tokens=1, cache_salt=salt)
        await caller.until_idle()
        (after,) = await caller.loads()
        assert after.cached_tokens - before.cached_tokens == 128

    async def test_n_sequences_each_finish_once(self, caller):
        responses = await collect(caller.client.generate("Once", n=3, max_tokens=5, seed=0, ignore_eos=True))
        assert sorted(o.index for r in responses for o in r.outputs if o.finish_reason) == [0, 1, 2]
        assert responses[-1].usage.completion_tokens == 15

    async def test_a_stream_ends_with_each_finish_then_usage_then_done(self, caller):
        usage = {"include_usage": True}
        events = await caller.events(CHAT, messages=HELLO, n=2, max_tokens=4, stream_options=usage)
        *chunks, last, done = events
        assert done == "[DONE]"
        assert last["choices"] == []
        assert last["usage"]["total_tokens"] > last["usage"]["prompt_tokens"] > 0
        assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [
            0,
            1,
        ]

    @pytest.mark.parametrize(("logprobs", "top"), [(None, None), (0, 0), (3, 3)])
    async def test_logprobs_unset_differs_from_zero(self, caller, logprobs, top):
        responses = await collect(caller.client.generate("Once", max_tokens=3, logprobs=logprobs, **GREEDY))
        outputs = [output for response in responses for output in response.outputs]
        positions = [position for output in outputs for position in output.logprobs]
        assert [len(position.top) for position in positions] == ([] if top is None else [top] * 3)
        if positions:
            assert [p.sampled.token_id for p in positions] == [t for o in outputs for t in o.token_ids]

    async def test_a_seed_of_zero_repeats_and_no_seed_does_not(self, caller):
        options = {"max_tokens": 12, "temperature": 1.5, "ignore_eos": True}
        assert await caller.text("Once", seed=0, **options) == await caller.text("Once", seed=0, **options)
        assert await caller.text("Once", **options) != await caller.text("Once", **options)

    async def test_a_stop_string_cuts_the_text(self, caller):
        whole = await caller.text("Once upon a time", max_tokens=12, **GREEDY)
        stop = whole[len(whole) // 2 :][:5]
        responses = await collect(
            caller.client.generate("Once upon a time", max_tokens=12, stop=stop, **GREEDY)
        )
        assert joined(responses) == whole[: whole.index(stop)]
        last = responses[-1].outputs[-1]
        assert (last.finish_reason, last.stop_string) == (pb.FINISH_REASON_STOP, stop)

    @pytest.mark.parametrize("stream", [False, True])
    async def test_an_overlong_prompt_gets_the_engines_reason(self, caller, stream):
        with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
            await caller.openai.completions.create(model="m", prompt=ids(CONTEXT + 1, 3), stream=stream)
        with pytest.raises(grpc.aio.AioRpcError, match=str(CONTEXT)) as failure:
            await collect(caller.stub.Generate(pb.GenerateRequest(text="word " * CONTEXT)))
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    @pytest.mark.parametrize("bad", [{"temperature": -1}, {"top_p": 0}, {"max_tokens": 0}, {"logprobs": 999}])
    async def test_a_bad_sampling_value_is_named(self, caller, bad):
        with pytest.raises(MeshError, match=next(iter(bad))) as failure:
            await caller.text("Once", **bad)
        assert failure.value.reason == reasons.INVALID_REQUEST

    async def test_a_lone_surrogate_or_a_huge_integer_is_never_a_server_error(self, caller):
        for fields in ({"prompt": "a\ud800"}, {"stop": "\ud800"}, {"vllm_xargs": {"a": 2**70}}):
            body = json.dumps({"prompt": "a", "max_tokens": 1, **fields})
            headers = {"content-type": "application/json"}
            async with caller.http.post(caller.url + COMPLETIONS, data=body, headers=headers) as response:
                assert response.status in (200, 400), await response.text()

    async def test_headroom_and_free_blocks_move_as_the_engines_own(self, caller):
        (idle,) = await caller.client.replicas()
        total = idle.info.capacity.total_blocks
        block_tokens = idle.info.capacity.kv_tokens / total
        streams = [caller.client.generate(ids(140, 10 + i), **ENDLESS) for i in range(3)]
        for stream in streams:
            await anext(stream)

        async def agrees():
            (load,) = await caller.loads()
            if (load.running, load.seq_headroom, load.queued_tokens) != (3, SLOTS - 3, 0):
                return False
            assert (total - load.free_blocks) * block_tokens >= 3 * 140
            return not self.has_own_metrics or (
                await self.own(caller, "num_requests_running") == 3
                and round(await self.own(caller, "kv_cache_usage_perc") * total) == total - load.free_blocks
            )

        await until(agrees)
        for stream in streams:
            await stream.aclose()

    async def test_queued_tokens_fall_with_each_prefill_chunk(self, caller):
        size, seen = 6 * STEP_TOKENS + 100, []
        before = self.has_own_metrics and await self.own(caller, "prompt_tokens_total")
        answer = asyncio.create_task(caller.text(ids(size, 20), max_tokens=1))
        while not answer.done():
            seen.append((await caller.loads())[0].queued_tokens)
            await asyncio.sleep(0.01)
        await answer
        chunks = [tokens for tokens in seen if 0 < tokens < size and (size - tokens) % STEP_TOKENS == 0]
        if self.shows_prefill_chunks:
            assert chunks == sorted(chunks, reverse=True)
            assert len(set(chunks)) >= 2
            assert len(set(seen) - {0, size, *chunks}) <= 1  # the scheduler's estimate, until a heartbeat
        else:
            assert max(seen) > STEP_TOKENS
        if self.has_own_metrics:
            assert await self.own(caller, "prompt_tokens_total") - before == size

    @pytest.mark.parametrize("how", [{"stream": True}, {"stream": False}, {"stream": True, "n": SLOTS}])
    async def test_closing_the_socket_aborts_the_engines_work(self, caller, how):
        (before,) = await caller.loads()

        async def ask():
            async with caller.post(
                COMPLETIONS, prompt="Once", **{**ENDLESS, "temperature": 1}, **how
            ) as response:
                await response.read()

        asking = asyncio.create_task(ask())
        await until(lambda: self.running(caller, how.get("n", 1)))
        asking.cancel()
        await asyncio.wait([asking])
        await self.aborted(caller, before)

    async def test_a_deadline_aborts_the_engines_work(self, caller):
        (before,) = await caller.loads()
        request = pb.GenerateRequest(text="Once", sampling=pb.SamplingParams(**ENDLESS))
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await collect(caller.stub.Generate(request, timeout=1))
        assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        await self.aborted(caller, before)

    async def test_a_prometheus_that_scrapes_only_the_shim_answers_vllms_dashboard(self, caller, tmp_path):
        if not self.has_own_metrics:
            pytest.skip("the engine has none of vLLM's metrics")

        async def first_token_s(seed):
            began = time.monotonic()
            async with caller.post(
                COMPLETIONS, prompt=ids(9, seed), max_tokens=3, stream=True, **GREEDY
            ) as got:
                await got.content.readline()
                waited_s = time.monotonic() - began
                await got.read()
            return waited_s

        async def total(name, once=lambda value: True):
            async def found():
                values = [float(each["value"][1]) for each in await query(f"sum(vllm:{name})")]
                return values and once(values[0]) and values

            return (await until(found))[0]

        async def has_data(expression):
            return any(each["value"][1] != "NaN" for each in await query(expression))

        count, seconds = "time_to_first_token_seconds_count", "time_to_first_token_seconds_sum"
        async with prometheus(scraping(tmp_path, caller.url)) as query:
            await total(count)
            blockers = [caller.client.generate(ids(9, 30 + n), **ENDLESS) for n in range(SLOTS)]
            for blocker in blockers:
                await anext(blocker)
            await until(lambda: self.running(caller, SLOTS))  # by when their first tokens are counted
            asks = asyncio.gather(*(first_token_s(40 + n) for n in range(3)))
            await caller.until_queued(3)
            held_from = time.monotonic()
            await total("num_requests_waiting", lambda waiting: waiting == 3)
            await total("num_requests_running", lambda running: running == SLOTS)
            count_before, before_s = await total(count), await total(seconds)
            held_s = time.monotonic() - held_from
            for blocker in blockers:
                await blocker.aclose()
            felt_s = sum(await asks)
            await total(count, lambda now: now == count_before + 3)
            assert 3 * held_s <= await total(seconds) - before_s <= felt_s
            await total("num_requests_waiting", lambda waiting: waiting == 0)
            for expression in VLLM_DASHBOARD:
                await until(partial(has_data, expression))

    async def running(self, caller, count):
        return (await caller.loads())[0].running == count

    async def aborted(self, caller, before):
        await caller.until_idle()
        (after,) = await caller.loads()
        assert after.served == before.served
        assert after.steps - before.steps < ENDLESS["max_tokens"] / 2
        if self.has_own_metrics:
            assert await self.own(caller, "num_requests_running") == 0
