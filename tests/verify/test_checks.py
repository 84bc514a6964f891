"""How each check of `dpctl verify` judges what it sees."""

import os

import pytest

from dpmesh._verify import devices, driver, memory, overhead
from dpmesh._verify.answers import count_swaps
from dpmesh._verify.check import CannotRun, Failed
from dpmesh._verify.completions import GreedyAnswer
from dpmesh._verify.redaction import Redaction

GIB = 1 << 30
IDLE = {index: driver.Gpu("H100", f"GPU-{index}", 0, ()) for index in "01"}


def loaded(*pids, used=(70, 70)):
    return {i: gpu._replace(used_bytes=used[int(i)] * GIB, pids=pids[int(i)]) for i, gpu in IDLE.items()}


def seats(first, second):
    return [devices.Seat("a", [first], 1, {10, 11}), devices.Seat("b", [second], 1, {20, 21})]


@pytest.mark.parametrize("pids", [([11], [21]), ([9001], [9002])], ids=["on a host", "in a container"])
def test_replicas_on_their_own_gpus_pass(pids):
    found = devices.check(seats("0", "GPU-1"), IDLE, loaded(*pids))
    assert found.startswith("replica a is on GPU 0; replica b is on GPU 1")
    assert ("by their memory" in found) == (pids[0] != [11])


@pytest.mark.parametrize(
    ("given", "now", "complaint"),
    [
        (("0", "GPU-0"), loaded([], []), "a and b are both on GPU 0"),
        (("0", "1"), loaded([11, 21], [21]), "a and b are both on GPU 0"),
        (("0", "1"), loaded([9001, 9002], [], used=(70, 0)), "b was given GPU 1, but has taken no memory"),
    ],
)
def test_a_shared_gpu_is_found_whatever_the_replicas_were_told(given, now, complaint):
    with pytest.raises(Failed, match=complaint):
        devices.check(seats(*given), IDLE, now)


def test_gpus_that_no_driver_describes_do_not_pass_and_neither_do_shared_cores():
    with pytest.raises(CannotRun):
        devices.check(seats("0", "1"), {}, {})
    greedy = [devices.Seat(name, [], os.cpu_count(), set()) for name in "ab"]
    with pytest.raises(Failed, match="with no GPU, 2 replica"):
        devices.check(greedy, {}, {})


async def test_memory_that_stays_on_a_replicas_gpu_fails_and_on_another_does_not(monkeypatch):
    monkeypatch.setattr(memory, "FREEING_LIMIT_S", 1)
    monkeypatch.setattr(driver, "survey", lambda: IDLE)
    holdings = memory.GpuMemory()
    monkeypatch.setattr(driver, "survey", lambda: loaded([], [], used=(0, 2)))
    holdings.gpus = {"0"}
    assert "1 GPU(s) are as free as before" in await holdings.check_freed()
    holdings.gpus = {"0", "GPU-1"}
    with pytest.raises(Failed, match="GPU 1 holds 2048 MiB more"):
        await holdings.check_freed()


class Counting:
    """Plain vLLM on a model that counts up. To skip a number is a near tie, and to skip two is not."""

    async def with_odds(self, prompt, max_tokens, top):
        ids = [0] if isinstance(prompt, str) else prompt
        tokens = list(range(ids[-1] + 1, ids[-1] + 1 + max_tokens))
        odds = [{f"token_id:{t + n}": logprob for n, logprob in enumerate([-1, -1.1, -4])} for t in tokens]
        return {"prompt_token_ids": ids, "token_ids": tokens, "logprobs": {"top_logprobs": odds}}


async def swaps(*tokens):
    return await count_swaps(Counting(), [GreedyAnswer("Count", len(tokens), "r", tokens=list(tokens))])


async def test_a_near_tie_is_allowed_and_the_tokens_after_it_are_still_judged():
    assert (await swaps(1, 2, 3), await swaps(1, 3, 4, 6)) == (0, 2)
    for wrong, complaint in [
        ((1, 3, 4, 7), "token 4 .* is 7, where plain vLLM has 5, and they are no near tie"),
        ((1, 99), "token 2"),
        (range(2, 20, 2), "4 near ties"),
    ]:
        with pytest.raises(Failed, match=f"replica r gave wrong tokens.*{complaint}"):
            await swaps(*wrong)


@pytest.mark.parametrize(
    ("ttft_s", "rate", "result"), [(0.024, 98, "pass"), (0.04, 98, "fail"), (0.02, 70, "fail")]
)
def test_overhead_is_judged_against_plain_vllm(ttft_s, rate, result):
    assert (
        overhead.judge(overhead.Performance(ttft_s, rate), overhead.Performance(0.02, 100)).result == result
    )


def test_a_report_keeps_sizes_and_loses_secrets(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-17")
    flags = ["--hf-token=abcdefgh", "--max-num-batched-tokens", "8192", "--dtype", "bfloat16"]
    flags += ["--model-loader-extra-config", '{"s3_secret": "wJalrXUt"}', "--enforce-eager"]
    redaction = Redaction(flags, {"PGPASSWORD": "K7MDENG", "LANG": "en_US.UTF-8"})
    assert " ".join(redaction.flags) == (
        "--hf-token ... --max-num-batched-tokens 8192 --dtype bfloat16 --model-loader-extra-config ... "
        "--enforce-eager"
    )
    said = "abcdefgh K7MDENG wJalrXUt /home/ada/m https://ada:pw@mirror/x?sig=1 en_US.UTF-8"
    assert redaction.clean(said) == "... ... ... .../m ... en_US.UTF-8"
    said = "replica node-17-9f3c-2 of Qwen/Qwen3-8B: no (10.1.2.3, 29500) or fd00::1:2 on node-17.acme.com"
    assert redaction.clean(said) == "replica 2 of Qwen/Qwen3-8B: no (..., 29500) or ... on ..."
