"""The calls that `vllm.LLM` and `dpmesh.LLM` must answer alike. It runs only where vLLM is installed.

A new method of `dpmesh.LLM` gets a row in one model's `calls`, and leaves the table of absent ones in llm.py.
Rows run in order, on one `LLM`.
"""

from pathlib import Path
from typing import NamedTuple

import tiny
from vllm.config import ReasoningConfig
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RepetitionDetectionParams, RequestOutputKind, StructuredOutputsParams

TEXT = "The capital of France is"
CHINESE = "你好，世界。你好，"  # noqa: RUF001
LONG = "One, two, three, and so on. " * 40  # it fills blocks of the cache
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}]},
    {"role": "tool", "name": "weather", "content": "Rain"},
]
TEMPLATE = "{{ greeting }} {{ tools | tojson }} {{ messages | tojson }}"
DOCUMENTS = ["Bread needs flour and water.", "Paris is the capital of France.", "Berlin lies on the Spree."]
END, START, PARIS, STOP = 2, 1, 7042, 30  # <|im_end|>, <|im_start|>, " Paris" and "."
GREEDY = {"temperature": 0, "max_tokens": 6}
SAMPLED = {"temperature": 1.5, "seed": 3}


class Field(NamedTuple):
    """A value for one field of SamplingParams, with what it needs to change the answer."""

    value: object
    others: dict = {}  # noqa: RUF012
    prompt: str = TEXT


FIELDS = {
    "n": Field(3, SAMPLED),
    "presence_penalty": Field(-2, {"max_tokens": 12}),
    "frequency_penalty": Field(-2, {"max_tokens": 12}),
    "repetition_penalty": Field(2),
    "temperature": Field(0.5, SAMPLED),
    "top_p": Field(0.3, SAMPLED),
    "top_k": Field(2, SAMPLED),
    "min_p": Field(0.5, SAMPLED),
    "seed": Field(4, SAMPLED),
    "stop": Field(["one", "two", "three", "four", "."]),
    "stop_token_ids": Field([STOP]),
    "ignore_eos": Field(True, {"allowed_token_ids": [END]}),
    "max_tokens": Field(2),
    "min_tokens": Field(3, {"logit_bias": {END: 100}}),
    "logprobs": Field(20, SAMPLED),
    "prompt_logprobs": Field(2),
    "prompt_logprob_token_ids": Field([[PARIS, STOP]] * 4),
    "prompt_logprob_start": Field(2, {"prompt_logprob_token_ids": [[PARIS, STOP]] * 2}),
    "logprob_token_ids": Field([PARIS, STOP]),
    "flat_logprobs": Field(True, {"logprobs": 2, "prompt_logprobs": 1}),
    "detokenize": Field(False, {"logprobs": 1}),
    "skip_special_tokens": Field(False, {"allowed_token_ids": [START]}),
    "spaces_between_special_tokens": Field(
        False, {"allowed_token_ids": [START], "skip_special_tokens": False}
    ),
    "include_stop_str_in_output": Field(True, {"stop": "."}),
    "structured_outputs": Field(StructuredOutputsParams(choice=["Lyon", "Nice"])),
    "logit_bias": Field({PARIS: float("-inf")}),
    "allowed_token_ids": Field([STOP, 31]),
    "bad_words": Field([f"w{number}x" for number in range(199)] + ["Paris"]),
    "skip_reading_prefix_cache": Field(True, {"max_tokens": 1}, LONG),
    "thinking_token_budget": Field(2, {"max_tokens": 8}, f"<think>{TEXT}"),
    "repetition_detection": Field(RepetitionDetectionParams(1, 1, 3), {"allowed_token_ids": [STOP]}),
    "trace_decode_token_ids": Field([STOP, PARIS]),
    "extra_args": Field({"nested": {"a": [1]}}),
    "watermarking": Field(False),
    "routed_experts_prompt_start": Field(1),
    "output_kind": Field(RequestOutputKind.DELTA),
    "stream_interval": Field(3),
    "skip_clone": Field(True),
    "output_text_buffer_length": Field(3),
}


def adapter(seed, number=1, **options):
    """Writes new weights into the one folder."""
    return LoRARequest("tuned", number, tiny.adapter(Path("adapter"), seed), **options)


def generating(classes):
    def greedy(**fields):
        return classes.SamplingParams(**GREEDY | fields)

    def enqueued(llm):
        llm.enqueue([TEXT, "Once"], greedy())
        llm.enqueue_chat(QUESTION, greedy())
        return llm.wait_for_completion()

    def config(llm):
        found, names = llm.llm_engine.model_config, ("model", "tokenizer", "max_model_len", "runner_type")
        facts = [found.hf_config.model_type, found.hf_config.hidden_size, found.get_vocab_size()]
        return [*facts, *(getattr(found, name) for name in names), llm.model_config is found]

    def defaults(llm):
        found = llm.get_default_sampling_params()
        return [found.temperature, found.top_k, found.top_p, found.max_tokens]

    shapes = [
        "Où est le café ?",
        {"prompt_token_ids": [504, 3575]},
        {"prompt_token_ids": [504], "prompt": "The"},
    ]
    unfinished = [*QUESTION, {"role": "assistant", "content": "It is"}]
    beams = classes.BeamSearchParams
    return {
        "prompts of each shape": lambda llm: llm.generate(shapes, greedy(), priority=[0, 0, 0]),
        "the model's defaults": lambda llm: [defaults(llm), llm.generate(TEXT), llm.chat(QUESTION)],
        "no limit": lambda llm: llm.generate(
            [TEXT] * 2, [greedy(stop=".", max_tokens=n) for n in (None, 10**6)]
        ),
        "parts of characters": lambda llm: llm.generate(CHINESE, greedy(logprobs=2, prompt_logprobs=0)),
        "impossible tokens": lambda llm: llm.generate(
            TEXT, greedy(allowed_token_ids=[PARIS], logprob_token_ids=[PARIS, STOP])
        ),
        "a cached prompt": lambda llm: [
            llm.generate({"prompt": LONG, "cache_salt": salt}, greedy(max_tokens=1)) for salt in "aab"
        ],
        "tokenization": lambda llm: [
            llm.generate(TEXT, greedy(max_tokens=1), tokenization_kwargs=kwargs)
            for kwargs in (
                {"truncate_prompt_tokens": 2, "truncation_side": "left"},
                {"truncation": True, "max_length": 3},
                {"padding": "max_length", "max_length": 8, "do_lower_case": True},
            )
        ],
        "chat with 20 logprobs": lambda llm: llm.chat(QUESTION, greedy(logprobs=20, **SAMPLED)),
        "chat with tool calls": lambda llm: llm.chat(
            HISTORY, greedy(), tools=[TOOL], chat_template=TEMPLATE, chat_template_kwargs={"greeting": "Hi"}
        ),
        "chat in parts": lambda llm: llm.chat(
            QUESTION, greedy(), chat_template=TEMPLATE, chat_template_content_format="openai"
        ),
        "chat continued": lambda llm: llm.chat(
            [unfinished] * 2, greedy(), add_generation_prompt=False, continue_final_message=True
        ),
        "enqueue": enqueued,
        "an adapter": lambda llm: llm.generate([TEXT] * 2, greedy(), lora_request=[adapter(1)] * 2),
        "an adapter whose files changed": lambda llm: llm.generate(TEXT, greedy(), lora_request=adapter(2)),
        "an adapter in place": lambda llm: llm.generate(
            TEXT, greedy(), lora_request=adapter(2, load_inplace=True)
        ),
        "an adapter after that": lambda llm: llm.chat(QUESTION, greedy(), lora_request=adapter(3)),
        "beams": lambda llm: llm.beam_search([{"prompt": TEXT}, {"prompt_token_ids": [504]}], beams(3, 4)),
        "beams with options": lambda llm: llm.beam_search(
            [{"prompt": TEXT}] * 2,
            beams(2, 3, ignore_eos=True, length_penalty=2, skip_special_tokens=False),
            lora_request=[adapter(3, 2), None],
            concurrency_limit=1,  # the CPU build gives an adapter to every prompt of a step
        ),
        "model_config": config,
        "get_tokenizer": lambda llm: llm.get_tokenizer().encode(TEXT),
        "reset the cache": lambda llm: [llm.reset_prefix_cache(), llm.generate(LONG, greedy())],
        "a worker's method": lambda llm: [list(map(str, llm.collective_rpc("get_supported_tasks")))],
        "sleep": lambda llm: [llm.sleep(0), bool(llm.wake_up(["scheduling"])), llm.generate(TEXT, greedy())],
        "refused: weights from no trainer": lambda llm: llm.update_weights({"update_info": {}}),
        "refused: too long": lambda llm: llm.generate(LONG * 10, greedy()),
        "refused: too many logprobs": lambda llm: llm.generate(TEXT, greedy(logprobs=21)),
        "refused: an unknown token": lambda llm: llm.generate([[10**6]], greedy()),
        "refused: no role": lambda llm: llm.chat([{"content": "a"}], greedy()),
        "refused: embed": lambda llm: llm.embed(TEXT),
    }


def embedding(classes):
    raw = classes.PoolingParams(use_activation=False)
    return {
        "embed": lambda llm: llm.embed([TEXT, {"prompt_token_ids": [101, 2023, 102]}]),
        "embed with options": lambda llm: llm.embed(
            LONG * 9, pooling_params=raw, tokenization_kwargs={"truncate_prompt_tokens": 9}
        ),
        "encode": lambda llm: llm.encode(DOCUMENTS, pooling_task="embed"),
        "score": lambda llm: [
            each.outputs for each in llm.score(TEXT, DOCUMENTS)
        ],  # whose ids are of two prompts
        "refused: dimensions": lambda llm: llm.embed(
            TEXT, pooling_params=classes.PoolingParams(dimensions=8)
        ),
        "refused: no task": lambda llm: llm.encode(TEXT),
        "refused: classify": lambda llm: llm.classify(TEXT),
        "refused: generate": lambda llm: llm.generate(TEXT),
    }


def ranking(classes):
    short = classes.PoolingParams(use_activation=True, extra_kwargs={"max_tokens_per_doc": 2})
    return {
        "score one with many": lambda llm: llm.score(TEXT, DOCUMENTS),
        "score in pairs": lambda llm: llm.score(DOCUMENTS[::-1], DOCUMENTS, pooling_params=short),
        "classify": lambda llm: llm.classify(DOCUMENTS),
        "encode": lambda llm: llm.encode(TEXT, pooling_task="classify"),
        "refused: unequal lists": lambda llm: llm.score(DOCUMENTS[:2], DOCUMENTS),
    }


class Model(NamedTuple):
    name: str
    calls: object
    arguments: dict = {}  # noqa: RUF012


MODELS = {
    "generating": Model(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        generating,
        {
            "max_model_len": 1024,
            "enable_lora": True,
            "logprobs_mode": "processed_logprobs",  # in which a forbidden token has -inf
            "override_generation_config": {"top_k": 1, "max_new_tokens": 5},
            "reasoning_config": ReasoningConfig(reasoning_start_str="<think>", reasoning_end_str="</think>"),
        },
    ),
    "embedding": Model("sentence-transformers/all-MiniLM-L6-v2", embedding),
    "ranking": Model("cross-encoder/ms-marco-MiniLM-L6-v2", ranking),
}
