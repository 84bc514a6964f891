"""`LLM.connect` with an API key gets vLLM's own outputs, and no more power than the OpenAI routes give."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import aiohttp
import pytest

from dpmesh import LLM, BeamSearchParams, MeshError, SamplingParams
from dpmesh._routes import OFFLINE_GENERATE, OFFLINE_MODEL, OFFLINE_POOL
from tests.support.caller import CHAT, HELLO
from tests.support.processes import THIS_BIN, running
from tests.support.waiting import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=2)
KEY = {"authorization": "Bearer first"}
TOOL_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}],
}
REFUSED = [
    ({"chat_template": "{{ 1 }}", "messages": HELLO}, "untrusted chat template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}, "messages": HELLO}, "untrusted chat template"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_pil", "image_pil": "a.png"}]}]},
        "^messages: ",
    ),
    ({"mm_processor_kwargs": {"size": 9}}, "mm_processor_kwargs are disabled"),
    ({"tokenization_kwargs": {"pad_prompt_tokens": 99}}, "pad_prompt_tokens needs an LLM"),
    ({"sampling_params": {"trace_decode_token_ids": [5]}}, "trace_decode_token_ids needs an LLM"),
    ({"sampling_params": {"_eos_token_id": 5}}, "_eos_token_id needs an LLM"),
    ({"sampling_params": {"structured_outputs": {"regex": "a", "_backend": "b"}}}, "_backend"),
    ({"sampling_params": {"stop": list("abcde")}}, "stop"),
    ({"sampling_params": {"extra_args": {"kv_transfer_params": "a"}}}, "cannot be set by callers"),
    ({"sampling_params": {"extra_args": {"a": {"b": 1}}}}, "vllm_xargs"),
    ({"sampling_params": {"n": 100}}, "cannot hold n"),
    ({"sampling_params": {"logprobs": "many"}}, "logprobs: Input should be a valid integer"),
    ({"cache_salt": "../a"}, "cache_salt"),
    ({"priority": 2**40}, "priority"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": ["a", "b"]}, "prompt"),
    ({"prompt": ""}, "empty"),
    ({"messages": [{"content": "a"}]}, "messages"),
    ({"stream": True}, "stream"),
]


async def post(url, body):
    async with aiohttp.ClientSession(headers=KEY) as http, http.post(url, json=body) as response:
        return response.status, await response.json()


def busy(up):
    return sum(replica["running"] + replica["waiting"] for replica in up.replicas())


class OfflineChecks:
    """They need the `servers` fixture."""

    @pytest.fixture
    def llm(self, servers):
        with LLM.connect("m", servers[0].scheduler, token="first") as llm:
            yield llm

    async def test_a_chat_has_the_servers_tokens_and_what_only_the_engine_knows(self, servers, llm):
        asked = {"messages": HELLO, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
        _, theirs = await post(servers[1] + CHAT, asked)
        (result,) = await llm.chat_async(HELLO, GREEDY)
        assert result.prompt_token_ids == theirs["prompt_token_ids"]
        assert result.outputs[0].token_ids == theirs["choices"][0]["token_ids"]
        assert result.metrics.num_generation_tokens == 8
        (result,) = await llm.chat_async([*HELLO, TOOL_CALL, {"role": "tool", "content": "Rain"}], GREEDY)
        assert "Rain" in result.prompt
        chosen = SamplingParams(max_tokens=1, logprob_token_ids=[5], stop=list("abcd"), logit_bias={5: 1})
        assert (await llm.generate_async("a", chosen))[0].outputs[0].finished()

    async def test_what_the_openai_routes_refuse_is_refused_in_one_line(self, servers):
        up, surprises = servers[0], []
        for fields, reason in REFUSED:
            status, reply = await post(
                up.url + OFFLINE_GENERATE.path, {"prompt": "a", "max_tokens": 1} | fields
            )
            message = reply["error"]["message"] if status == 400 else ""
            if not re.search(reason, message) or "\n" in message:
                surprises.append(f"{fields}: {status} {reply}")
        assert not surprises, "\n".join(surprises)
        asked = {"method": "embed", "prompt": "a", "pooling_params": {"extra_kwargs": {"a": 1}}}
        assert "extra_kwargs needs an LLM" in str(await post(up.url + OFFLINE_POOL.path, asked))
        _, described = await post(up.url + OFFLINE_MODEL.path, {})
        assert described["model_config"]["hf_config"] == {"model_type": "llama"}
        assert [replica["state"] for replica in up.replicas()] == ["ready"]

    def test_an_adapter_cannot_be_named_by_its_path(self, llm, tmp_path):
        lora = SimpleNamespace(lora_name=f"adapter:1:{tmp_path}", lora_int_id=1, lora_path=tmp_path)
        with pytest.raises(MeshError, match="does not exist"):
            llm.generate("a", lora_request=lora)

    def test_closing_aborts_a_beam_search_and_a_generation(self, servers, llm):
        (found,) = llm.beam_search(["a"], BeamSearchParams(2, 3))
        assert [len(beam.logprobs) for beam in found.sequences] == [3, 3]
        with ThreadPoolExecutor() as pool:
            calls = [
                pool.submit(llm.beam_search, ["a"], BeamSearchParams(2, 2000)),
                pool.submit(llm.generate, "a", SamplingParams(max_tokens=2000)),
            ]
            wait_until(lambda: busy(servers[0]) >= 2)
            llm.close()
        assert all("is closed" in str(call.exception()) for call in calls)
        wait_until(lambda: busy(servers[0]) == 0)

    def test_once_a_server_is_attached_the_same_tokens_come_through_the_openai_routes(
        self, servers, llm, caplog
    ):
        up, plain = servers
        prompts = [f"prompt {number}" for number in range(40)]
        before = llm.generate(prompts, GREEDY)
        attach = [THIS_BIN / "dpctl", "attach", plain, "--scheduler", up.scheduler]
        with running(*attach, env={"DPCTL_TOKEN": up.env["DPCTL_TOKEN"], "VLLM_API_KEY": "first"}):
            assert up.dpctl("wait", "--ready", 2).returncode == 0
            after = llm.generate([f"{prompt}!" for prompt in prompts] + prompts, GREEDY)[len(prompts) :]
        assert "now uses the OpenAI routes" in caplog.text
        assert [each.outputs[0].token_ids for each in after] == [each.outputs[0].token_ids for each in before]
