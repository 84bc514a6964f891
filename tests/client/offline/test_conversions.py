"""From vLLM's Python arguments to flags and bodies, and from its replies back to its Python results."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import SamplingParams
from dpmesh.client._offline import requests, results
from dpmesh.client._offline.engine_args import to_flags
from dpmesh.client._offline.requests import CHAT, COMPLETIONS, ServedModel

TARGET = ServedModel("m", 100, loads_adapters=False)


@dataclass
class Config:
    json: dict | None = None
    regex: str | None = None
    _backend: str = field(default="private", init=False)


def body(params, path=COMPLETIONS, target=TARGET, lora=None):
    (prompt,) = requests.build(path, [{}], target, {}, params, lora)
    return prompt.body


def like_vllms(**fields):
    return SimpleNamespace(__struct_fields__=tuple(fields), **fields)


def test_engine_arguments_become_flags():
    arguments = {
        "a_b": 2,
        "on": True,
        "off": False,
        "unset": None,
        "names": ("x", Path("y")),
        "c": Config({}),
    }
    assert to_flags(arguments) == [
        "--a-b",
        "2",
        "--on",
        "--no-off",
        "--names",
        "x",
        "y",
        "--c",
        '{"json": {}}',
    ]
    with pytest.raises(
        TypeError, match="hf_overrides cannot be sent to another process: it holds a function"
    ):
        to_flags({"hf_overrides": lambda config: config})


def test_explicit_parameters_override_the_models_defaults_and_none_leave_them():
    assert body(SamplingParams(seed=0)).items() >= {"temperature": 1, "top_k": 0, "seed": 0}.items()
    assert not body(None).keys() & {"temperature", "top_p", "top_k", "repetition_penalty"}
    assert body(None, CHAT)["max_tokens"] == 16


@pytest.mark.parametrize("limit", [None, 101])
def test_a_limit_beyond_the_context_means_its_end(limit):
    assert body(SamplingParams(max_tokens=limit))["max_tokens"] == 100
    assert "max_tokens" not in body(SamplingParams(max_tokens=limit), CHAT)


def test_vllms_own_parameters_are_sent_or_refused_and_never_dropped():
    given = like_vllms(
        structured_outputs=Config({"type": "object"}), logit_bias={5: 1}, _cache={1}, new_knob=0
    )
    assert (
        body(given).items()
        >= {"structured_outputs": {"json": {"type": "object"}}, "logit_bias": {"5": 1}}.items()
    )
    with pytest.raises(ValueError, match="cannot pass new_knob"):
        body(like_vllms(new_knob=3))
    with pytest.raises(ValueError, match="top_p must be above 0 and at most 1, not 0"):
        SamplingParams(top_p=0)
    with pytest.raises(ValueError, match="1 prompts, but 2 values"):
        body([None, None])


def test_an_adapter_goes_by_name_on_a_shared_mesh_and_by_path_on_a_private_one(tmp_path):
    lora = SimpleNamespace(lora_name="sql", lora_int_id=7, lora_path=tmp_path)
    assert body(None, lora=lora)["model"] == "sql"
    assert body(None, target=ServedModel("m", 100, True), lora=lora)["model"] == f"adapter:7:{tmp_path}"


def test_arrays_are_prompts_and_other_things_are_refused_by_name():
    assert requests.text_prompts(numpy.array([[1, 2], [3, 4]]), "p") == [{"p": [1, 2]}, {"p": [3, 4]}]
    assert requests.text_prompts(numpy.array(["ab", "c"]), "p") == [{"p": "ab"}, {"p": "c"}]
    with pytest.raises(TypeError, match="not float"):
        requests.text_prompts(["a", float("nan")], "p")
    with pytest.raises(TypeError, match="for messages, use chat"):
        requests.text_prompts([[{"role": "user"}]], "p")
    with pytest.raises(ValueError, match="'multi_modal_data'; for images and other media, use chat"):
        requests.text_prompts({"prompt": "a", "multi_modal_data": {}}, "p")


@given(st.permutations(range(8)), st.integers(0, 7), st.integers(0, 7), st.sampled_from([CHAT, COMPLETIONS]))
def test_logprobs_hold_the_sampled_token_and_the_likeliest_with_their_ranks(by_rank, sampled, top, path):
    """vLLM lists the sampled token and then the likeliest, and each route cuts that list in its own way."""
    sent = body(SamplingParams(logprobs=top), path)
    asked = sent.get("top_logprobs", sent["logprobs"])
    listed = {f"token_id:{key}": -by_rank.index(key) for key in (sampled, *by_rank[:asked])}
    choice = {"index": 0, "token_ids": [sampled], "finish_reason": "length"}
    if path == CHAT:
        entries = [{"token": name, "logprob": value} for name, value in listed.items()]
        choice["logprobs"] = {"content": [{**entries[0], "top_logprobs": entries[:asked]}]}
    else:
        choice["logprobs"] = {"top_logprobs": [listed]}
    (output,) = results.generated("r", sent, {"choices": [choice], "usage": {}}, top).outputs
    ranks = {sampled: None} | {key: rank for rank, key in enumerate(by_rank[:top], 1)}
    assert [(key, each.rank) for key, each in output.logprobs[0].items()] == list(ranks.items())
    assert output.cumulative_logprob == -by_rank.index(sampled)
