"""From vLLM's Python arguments to flags and bodies, and from its replies back to its Python results."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpmesh import BeamSearchParams, PoolingParams, SamplingParams
from dpmesh.client._offline import params, replies, requests, translation
from dpmesh.client._offline.engine_args import to_flags
from dpmesh.client._offline.model import ServedModel
from dpmesh.client._offline.requests import Prompt

CHAT, COMPLETIONS = {"messages": []}, {"prompt": "a"}


@dataclass
class Config:
    json: dict | None = None
    regex: str | None = None
    _backend: str = field(default="private", init=False)


def prompt_of(given, fields=COMPLETIONS):
    return Prompt("generate", "0", fields, params.sampling_fields(given or params.model_defaults()))


def body(given, fields=COMPLETIONS):
    """As an OpenAI route gets it."""
    return translation.translated(prompt_of(given, fields), 100)[1]


def like_vllms(kind="SamplingParams", **fields):
    return type(kind, (SimpleNamespace,), {"__struct_fields__": tuple(fields)})(**fields)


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


def test_vllms_own_parameters_are_sent_as_data():
    given = like_vllms(structured_outputs=Config({}), logit_bias={5: 1}, _cache={1}, new_knob=3, seed=0)
    sent = {"structured_outputs": {"json": {}}, "logit_bias": {"5": 1}, "new_knob": 3}
    assert params.sampling_fields(given) == {"seed": 0, "sampling_params": sent}
    chunks = like_vllms("PoolingParams", late_chunking_params=like_vllms("Chunks", chunk_size=4))
    assert params.pooling_fields(chunks) == {"pooling_params": {"late_chunking_params": {"chunk_size": 4}}}
    assert params.beam_search_fields(BeamSearchParams(3, 7)).items() >= {"n": 3, "max_tokens": 7}.items()
    with pytest.raises(TypeError, match="expected dpmesh's or vLLM's SamplingParams, not PoolingParams"):
        params.sampling_fields(chunks)
    with pytest.raises(ValueError, match="top_p must be above 0 and at most 1, not 0"):
        SamplingParams(top_p=0)


@pytest.mark.parametrize(
    ("method", "shared", "name"),
    [
        (
            "generate",
            params.sampling_fields(SamplingParams(trace_decode_token_ids=[1])),
            "trace_decode_token_ids",
        ),
        ("generate", params.sampling_fields(like_vllms(new_knob=3)), "new_knob"),
        ("generate", {"tokenization_kwargs": {"do_lower_case": True}}, "do_lower_case"),
        ("embed", params.pooling_fields(PoolingParams(step_tag_id=3)), "step_tag_id"),
        ("score", {}, "score"),
    ],
)
def test_what_the_openai_routes_would_ignore_is_refused(method, shared, name):
    with pytest.raises(ValueError, match=f"^{name} needs vLLM replicas"):
        translation.translated(Prompt(method, "0", COMPLETIONS, shared), 100)


def lora(number, path, **options):
    return SimpleNamespace(lora_name="sql", lora_int_id=number, lora_path=path, **options)


def test_an_adapter_goes_by_name_on_a_shared_mesh_and_by_path_on_a_private_one(tmp_path):
    shared, private = (ServedModel("m", 100, loads_adapters=each) for each in (False, True))
    assert shared.names_for([lora(7, tmp_path), None]) == ["sql", "m"]
    assert private.names_for([lora(7, tmp_path)]) == [f"adapter:7:{tmp_path}"]
    assert private.names_for([lora(7, "hub/name", is_3d_lora_weight=True)]) == ["adapter:7.3d:hub/name"]
    with pytest.raises(ValueError, match=r"load_inplace needs .* repeat `dpctl lora add`"):
        shared.names_for([lora(7, tmp_path, load_inplace=True)])


@given(st.lists(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=4), max_size=8))
def test_an_adapter_gets_a_new_name_in_just_the_calls_that_load_it_in_place(calls):
    served = ServedModel("m", 100, loads_adapters=True)
    latest = dict(zip((1, 2, 3), served.names_for([lora(number, "a") for number in (1, 2, 3)]), strict=True))
    seen = set(latest.values())
    for call in calls:
        names = served.names_for([lora(number, "a", load_inplace=in_place) for number, in_place in call])
        by_number = {(number, name) for (number, _), name in zip(call, names, strict=True)}
        assert len(by_number) == len(dict(by_number))
        for number, name in by_number:
            assert name not in seen if (number, True) in call else name == latest[number]
        latest |= by_number
        seen.update(names)


def test_arrays_are_prompts_and_other_things_are_refused_by_name():
    assert requests.text_prompts(numpy.array([[1, 2], [3, 4]])) == [{"prompt": [1, 2]}, {"prompt": [3, 4]}]
    assert requests.text_prompts(numpy.array(["ab", "c"])) == [{"prompt": "ab"}, {"prompt": "c"}]
    with pytest.raises(TypeError, match="not float"):
        requests.text_prompts(["a", float("nan")])
    with pytest.raises(TypeError, match="for messages, use chat"):
        requests.text_prompts([[{"role": "user"}]])
    with pytest.raises(ValueError, match="'multi_modal_data'; for images and other media, use chat"):
        requests.text_prompts({"prompt": "a", "multi_modal_data": {}})
    with pytest.raises(ValueError, match="1 prompts, but 2 values"):
        requests.for_each("params", [None, None], 1)
    with pytest.raises(ValueError, match="not 'stride'"):
        requests.tokenization({"stride": 3})


@given(st.lists(st.text(), max_size=4), st.lists(st.text(), max_size=4))
def test_a_score_is_of_one_query_with_each_document_or_of_pairs(queries, documents):
    if documents and len(queries) in (1, len(documents)):
        expected = [
            {"prompt": queries[n % len(queries)], "document": each} for n, each in enumerate(documents)
        ]
        assert requests.pairs(queries, documents) == expected
    else:
        with pytest.raises(ValueError, match=f"not {len(queries)} for {len(documents)}"):
            requests.pairs(queries, documents)


def reply_of(**choice):
    return {"choices": [{"index": 0, "text": "", "token_ids": [], **choice}], "usage": {}}


ENTRIES = st.tuples(st.integers(0, 5), st.floats(max_value=0), st.integers(1, 9), st.text(max_size=2))


@given(st.lists(st.lists(ENTRIES, min_size=1, max_size=4), max_size=5))
def test_flat_logprobs_have_the_same_positions_and_columns_that_lose_no_entry(positions):
    nested, flat = (
        replies.read(prompt_of(SamplingParams(flat_logprobs=each)), reply_of(logprobs=positions))
        .outputs[0]
        .logprobs
        for each in (False, True)
    )
    assert flat == nested
    entries = list(zip(flat.token_ids, flat.logprobs, flat.ranks, flat.decoded_tokens, strict=True))
    assert [entries[a:b] for a, b in zip(flat.start_indices, flat.end_indices, strict=True)] == positions


def test_records_and_arrays_are_restored_and_a_field_of_a_later_vllm_is_warned_of():
    array = {"$array": ["<i2", [2, 1], "AQACAA=="]}
    reply = reply_of(routed_experts=array, weight_versions=[{"$record": {"version": "b"}}], novelty=1)
    with pytest.warns(UserWarning, match="leaves out novelty"):
        (output,) = replies.read(prompt_of(None), reply).outputs
    assert (output.routed_experts.tolist(), output.weight_versions[0].version) == ([[1], [2]], "b")


@given(st.permutations(range(8)), st.integers(0, 7), st.integers(0, 7), st.sampled_from([CHAT, COMPLETIONS]))
def test_logprobs_hold_the_sampled_token_and_the_likeliest_with_their_ranks(by_rank, sampled, top, fields):
    """vLLM lists the sampled token and then the likeliest, and each route cuts that list in its own way."""
    given = SamplingParams(logprobs=top)
    sent, prompt = body(given, fields), prompt_of(given, fields)
    asked = sent.get("top_logprobs", sent["logprobs"])
    listed = {f"token_id:{key}": -by_rank.index(key) for key in (sampled, *by_rank[:asked])}
    choice = {"index": 0, "token_ids": [sampled], "finish_reason": "length"}
    if fields is CHAT:
        entries = [{"token": name, "logprob": value} for name, value in listed.items()]
        choice["logprobs"] = {"content": [{**entries[0], "top_logprobs": entries[:asked]}]}
    else:
        choice["logprobs"] = {"top_logprobs": [listed]}
    (output,) = replies.read(prompt, translation.restored(prompt, {"choices": [choice], "usage": {}})).outputs
    ranks = {sampled: None} | {key: rank for rank, key in enumerate(by_rank[:top], 1)}
    assert [(key, each.rank) for key, each in output.logprobs[0].items()] == list(ranks.items())
    assert output.cumulative_logprob == -by_rank.index(sampled)
