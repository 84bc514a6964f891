"""The calls of an `LLM`, on the sim engine."""

import asyncio
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from dpmesh import LLM, BeamSearchParams, MeshError, SamplingParams
from tests.support.processes import sim_up
from tests.support.waiting import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=4)
ENDLESS = SamplingParams(max_tokens=100_000)
PROMPTS = [f"prompt {number}" for number in range(20)]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def up():
    with sim_up("--replicas", 2, "--max-model-len", 200_000, "--sim-speed", 2) as up:
        yield up


@pytest.fixture(scope="module")
def llm(up):
    with LLM.connect(scheduler=up.scheduler) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(llm):
    alone = [llm.generate(prompt, GREEDY)[0].outputs[0].text for prompt in PROMPTS]
    assert len(set(alone)) == len(PROMPTS)
    return alone


@pytest.mark.slow
def test_new_weights_change_the_answers_and_a_pause_holds_them():
    with LLM("m", engine="sim", replicas=2) as own, ThreadPoolExecutor() as threads:
        before = own.generate(PROMPTS, GREEDY)
        own.sleep(level=2)
        assert len(own.update_weights("new").done) == 2
        held = threads.submit(own.generate, PROMPTS, GREEDY)
        assert own.wake_up(["weights"]) is False
        assert not held.done()
        assert (own.wake_up(), own.reset_prefix_cache()) == (True, True)
        assert not set(texts(held.result())) & set(texts(before))
        assert {result.mesh_weight_versions for result in held.result()} == {(1,)}
        with pytest.raises(MeshError, match="there is no folder"):
            own.update_weights("/no/such/folder")


def texts(results):
    return [result.outputs[0].text for result in results]


def running(up):
    return sum(replica["running"] + replica["waiting"] for replica in up.replicas())


@pytest.mark.slow
def test_one_bad_prompt_neither_ruins_nor_shifts_the_others(llm, caplog):
    rng = random.Random(0)
    prompts = [f"prompt {rng.randrange(300)}" for _ in range(1000)]
    prompts[17] = "a " * 200_001
    params = [SamplingParams(temperature=0, max_tokens=rng.randint(1, 10)) for _ in prompts]
    results = llm.generate(prompts, params)
    assert [result.prompt for result in results] == prompts
    assert [index for index, result in enumerate(results) if result.error] == [17]
    assert "maximum context length" in str(results[17].error)
    assert results[17].outputs[0].finish_reason == "error"
    assert "1 of 1000 prompts failed" in caplog.text
    first_words = {}
    for result, each in zip(results, params, strict=True):
        if not result.error:
            words = result.outputs[0].text.split()
            assert len(words) == each.max_tokens
            assert first_words.setdefault(result.prompt, words[0]) == words[0]


def test_no_prompts_give_no_results_and_only_failures_give_the_error(llm):
    assert llm.generate([]) == llm.chat([]) == list(llm.generate_iter([])) == []
    with pytest.raises(MeshError, match="answers only"):
        llm.embed(["a", "b"])
    with pytest.raises(MeshError, match="beam_search needs vLLM replicas of this release"):
        llm.beam_search(["a"], BeamSearchParams(2, 2))


def test_a_method_of_vllms_that_is_absent_says_why(llm):
    assert not hasattr(llm, "apply_model")
    with pytest.raises(AttributeError, match="has no apply_model: the model is in other processes"):
        llm.apply_model(print)
    assert llm.llm_engine.model_config.max_model_len == 200_000
    with pytest.raises(AttributeError, match=r"no 'hf_token' here; it has .*max_model_len"):
        _ = llm.model_config.hf_token


def test_ids_count_the_prompts_and_enqueued_ones_run_together(up, expected):
    with LLM.connect(scheduler=up.scheduler) as llm:
        first = llm.generate(PROMPTS[:2], GREEDY)
        assert llm.enqueue(PROMPTS[2:4], GREEDY) + llm.enqueue_chat(HELLO, GREEDY) == ["2", "3", "4"]
        results = first + llm.wait_for_completion()
        assert [int(result.request_id) for result in results] == [0, 1, 2, 3, 4]
        assert texts(results) == expected[:4] + texts(llm.chat(HELLO, GREEDY))
        assert llm.wait_for_completion() == []
    wait_until(lambda: up.dpctl("explain", first[0].mesh_request_id).returncode == 0)


def test_a_progress_bar_of_the_callers_own_is_used(llm):
    make_bar = Mock()
    llm.generate(PROMPTS, GREEDY, use_tqdm=make_bar)
    assert make_bar.call_args.kwargs["total"] == make_bar().update.call_count == len(PROMPTS)
    make_bar().close.assert_called_once()


def test_prompts_and_conversations_come_in_vllms_forms(llm):
    same = [[5, 6], {"prompt_token_ids": [5, 6]}, (5, 6)]
    assert texts(llm.generate(same, GREEDY)) == 3 * texts(llm.generate([5, 6], GREEDY))
    assert texts(llm.generate({"prompt": "a"}, GREEDY)) == texts(llm.generate(iter(["a"]), GREEDY))
    assert texts(llm.chat([HELLO, HELLO], GREEDY)) == 2 * texts(llm.chat(HELLO, GREEDY))
    assert [len(text.split()) for text in texts(llm.generate("a") + llm.chat(HELLO))] == [16, 16]
    (result,) = llm.generate("a", SamplingParams(n=3))
    assert [(output.index, output.finish_reason) for output in result.outputs] == [
        (n, "length") for n in range(3)
    ]


def test_a_seed_arrives_unchanged_and_without_one_samples_differ(llm):
    assert len(set(texts(llm.generate(["a"] * 16, SamplingParams(seed=0))))) == 1
    assert len(set(texts(llm.generate(["a"] * 16)))) == 16


def test_any_thread_and_any_event_loop_may_call(llm, expected, capfd):
    async def blocking_in_a_loop():
        return llm.generate(PROMPTS, GREEDY)

    async def as_finished():
        return dict([pair async for pair in llm.generate_iter(PROMPTS, GREEDY)])

    with ThreadPoolExecutor(8) as pool:
        calls = [blocking_in_a_loop(), *(llm.generate_async(PROMPTS, GREEDY) for _ in range(2))]
        assert [texts(pool.submit(asyncio.run, call).result()) for call in calls] == [expected] * 3
        found = pool.submit(asyncio.run, as_finished()).result()
        assert texts(found[index] for index in range(len(PROMPTS))) == expected
        in_threads = pool.map(lambda n: texts(llm.generate(PROMPTS[n:], GREEDY)), range(8))
        assert list(in_threads) == [expected[n:] for n in range(8)]
    assert capfd.readouterr().err == ""


def test_results_are_yielded_as_they_finish_and_leaving_aborts_the_rest(up, llm, expected):
    for index, result in llm.generate_iter(["slow", PROMPTS[0]], [ENDLESS, GREEDY]):
        assert (index, result.outputs[0].text) == (1, expected[0])
        break
    wait_until(lambda: running(up) == 0)


def test_ctrl_c_aborts_the_work_and_leaves_the_model_usable(up, llm, expected):
    def interrupt():
        wait_until(lambda: running(up) == len(PROMPTS))
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)  # the hard case: on another thread

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        pool.submit(interrupt)
        llm.generate(PROMPTS, ENDLESS)
    wait_until(lambda: running(up) == 0)
    assert texts(llm.generate(PROMPTS, GREEDY)) == expected


def test_close_ends_the_open_calls_and_leaves_a_running_mesh_up(up, llm, expected):
    with ThreadPoolExecutor() as pool, LLM.connect("m", up.scheduler) as second:
        call = pool.submit(second.generate, "a", ENDLESS)
        wait_until(lambda: running(up))
    with pytest.raises(RuntimeError, match="is closed"):
        call.result()
    with pytest.raises(RuntimeError, match="is closed"):
        second.generate("a")
    assert texts(llm.generate(PROMPTS, GREEDY)) == expected


def test_connecting_to_an_unknown_model_names_the_known_ones(up):
    with pytest.raises(MeshError, match="'n' does not exist: the mesh serves 'm'"):
        LLM.connect("n", up.scheduler)


def test_results_carry_token_ids_logprobs_and_the_stop_that_matched(llm):
    params = SamplingParams(temperature=0, max_tokens=6, logprobs=2)
    for (result,) in llm.generate("one two", params), llm.chat(HELLO, params):
        (output,) = result.outputs
        sampled = [each[token_id] for each, token_id in zip(output.logprobs, output.token_ids, strict=True)]
        assert "".join(token.decoded_token for token in sampled) == output.text
        assert [[token.rank for token in each.values()] for each in output.logprobs] == [[1, 2]] * 6
        assert output.cumulative_logprob == pytest.approx(sum(token.logprob for token in sampled))
        stop = SamplingParams(temperature=0, max_tokens=None, stop=sampled[0].decoded_token)
        (stopped,) = llm.generate(result.prompt_token_ids, stop)[0].outputs
        assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("", "stop", stop.stop)
