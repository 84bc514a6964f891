"""Makes the same calls on dpmesh's LLM, after the documented example, or on vLLM's. Writes results.json."""

import json
import runpy
import sys
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Où est le café ?", {"prompt_token_ids": [504, 3575, 282]}]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
TEMPLATE = "{{ tools | tojson }} {{ messages[0].content }}"


def positions(logprobs):
    return logprobs and [
        each and [[key, value.rank, value.decoded_token, value.logprob] for key, value in each.items()]
        for each in logprobs
    ]


def described(result):
    (output,) = result.outputs
    return {
        "exact": [result.prompt, result.prompt_token_ids, output.text, list(output.token_ids)],
        "end": [output.finish_reason, output.stop_reason],
        "logprobs": positions(output.logprobs) or positions(result.prompt_logprobs),
        "cumulative": output.cumulative_logprob,
    }


def calls(llm, params):
    import vllm
    from vllm.sampling_params import StructuredOutputsParams

    def greedy(**options):
        return params(**{"temperature": 0, "max_tokens": 8, **options})

    choice = StructuredOutputsParams(choice=["Lyon", "Paris"])
    return [
        *llm.generate(PROMPTS, greedy()),
        *llm.generate(PROMPTS[0], greedy(logprobs=2, stop=".", max_tokens=1_000_000)),
        *llm.generate(PROMPTS[0], greedy(prompt_logprobs=1)),
        *llm.chat(QUESTION, greedy(logprobs=2, max_tokens=None, stop_token_ids=[30])),
        *llm.chat(QUESTION, greedy(), tools=[TOOL], chat_template=TEMPLATE),
        *llm.chat(QUESTION, vllm.SamplingParams(temperature=0, structured_outputs=choice)),
    ]


def ours():
    import dpmesh

    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "two_models.py"))
    assert "torch" not in sys.modules
    engines = [each for each in psutil.Process().children(recursive=True) if "EngineCore" in each.name()]
    assert len(engines) == 2, "the closed model's engine is still there"
    return calls(example["editor"], dpmesh.SamplingParams)


def theirs():
    import vllm

    options = {"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": 1 << 29, "dtype": "float32"}
    return calls(vllm.LLM(MODEL, max_model_len=2048, enforce_eager=True, **options), vllm.SamplingParams)


if __name__ == "__main__":
    results = {"dpmesh": ours, "vllm": theirs}[sys.argv[1]]()
    Path("results.json").write_text(json.dumps(list(map(described, results))))
