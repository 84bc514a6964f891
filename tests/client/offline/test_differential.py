"""`dpmesh.LLM` beside `vllm.LLM` on real weights: each method, sampling field and field of a result.

calls.py has the table of calls. One engine runs at a time.
"""

import json
from functools import cache
from pathlib import Path

import pytest

from tests.support.engines import BOOT_LIMIT_S, REAL_ENV, real_bin
from tests.support.processes import ROOT, running

pytestmark = [pytest.mark.vllm, pytest.mark.extra, pytest.mark.timeout(6 * BOOT_LIMIT_S)]
MODELS = ("generating", "embedding", "ranking")
ENV = REAL_ENV | {
    "PYTHONPATH": f"{ROOT}/tests/replica/engines/vllm",
    "TORCHDYNAMO_DISABLE": "1",  # or the first grammar spends a minute in a C++ compiler
    "VLLM_MAX_NUM_BAD_WORDS": "512",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": "4096",
}
CLOCKS = (
    "arrival_time",
    "queued_ts",
    "scheduled_ts",
    "first_token_ts",
    "last_token_ts",
    "first_token_latency",
)
# The fields that change no answer of vLLM's own here, so that equal answers say nothing about them.
NO_EFFECT = {
    *("output_kind", "output_text_buffer_length", "skip_clone", "stream_interval"),  # nor anywhere, offline
    *("extra_args", "watermarking", "routed_experts_prompt_start"),  # without a plugin, a key or experts
    "spaces_between_special_tokens",  # which this tokenizer never adds
}


@cache
def recorded(library, model):
    with running(
        real_bin() / "python", Path(__file__).with_name("record.py"), library, model, env=ENV
    ) as run:
        assert run.popen.wait(3 * BOOT_LIMIT_S) == 0, run.output
        return json.loads((run.folder / "results.json").read_text())


def differences(ours, theirs, path=""):
    """Where ours lacks or contradicts what theirs has. It may have more fields, such as `error`."""
    name = path.rpartition(".")[2]
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key, value in theirs.items():
            yield from differences(ours.get(key, "absent"), value, f"{path}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif name in CLOCKS:
        if bool(ours) != bool(theirs):
            yield f"{path}: {ours}, where vLLM has {theirs}"
    elif ours != (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs):
        yield f"{path}: {ours!r:.300}, where vLLM has {theirs!r:.300}"


def counted_from_zero(value, first):
    """vLLM's ids also count each step of a beam search, and skip what it refuses."""
    if isinstance(value, list):
        return [counted_from_zero(item, first) for item in value]
    if isinstance(value, dict) and "request_id" in value:
        first.append(int(value["request_id"]))
        return value | {"request_id": first[-1] - first[0]}
    return value


def answer(outcome):
    return counted_from_zero(outcome["returned"], [])


@pytest.mark.parametrize("model", MODELS)
def test_each_call_returns_what_vllms_does_or_is_refused_as_there(model):
    theirs, ours, found = recorded("vllm", model)["calls"], recorded("dpmesh", model)["calls"], []
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        if "returned" in expected and "returned" in ours[name]:
            found += differences(answer(ours[name]), answer(expected), name)
        elif "returned" in expected or ours[name].get("raised") not in (
            "MeshError",
            "ValueError",
            "TypeError",
        ):
            found.append(f"{name}: {ours[name]!r:.300}, where vLLM has {expected!r:.300}")
        elif name.startswith("with") and expected["message"].partition(" (")[0] not in ours[name]["message"]:
            found.append(f"{name}: the reason is {ours[name]['message']!r}, and not {expected['message']!r}")
        if not name.startswith("with") and name.startswith("refused") != ("raised" in expected):
            found.append(f"{name} does not show what its name says: {expected!r:.300}")
    assert not found, "\n".join(found)


def test_each_sampling_field_is_tried_with_a_value_that_matters():
    plain = recorded("vllm", "generating")

    def matters(field):
        before, after = (plain["calls"][f"{which} {field}"] for which in ("without", "with"))
        return "raised" in after or any(differences(answer(before), answer(after)))

    assert {field for field in plain["fields"] if not matters(field)} == NO_EFFECT


def test_each_method_is_tried_and_takes_vllms_arguments_or_says_why_it_is_absent():
    theirs, ours = (recorded(library, "generating")["methods"] for library in ("vllm", "dpmesh"))
    used = {name for model in MODELS for name in recorded("dpmesh", model)["used"]}
    assert len(theirs) > 20
    for name, outcome in ours.items():
        if "raised" in outcome:
            assert outcome["message"].startswith(f"dpmesh's LLM has no {name}: ")
        else:
            assert name in used
            assert [each for each in outcome["returned"] if each in theirs[name]["returned"]] == theirs[name][
                "returned"
            ]
