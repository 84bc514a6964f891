"""The documented example on real weights, beside vLLM's own LLM class."""

import json
from pathlib import Path

import pytest

from tests.support.engines import BOOT_LIMIT_S, REAL_ENV, real_bin
from tests.support.processes import running

ENV = REAL_ENV | {"TORCHDYNAMO_DISABLE": "1"}  # or the first grammar spends a minute in a C++ compiler


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]


@pytest.mark.vllm
@pytest.mark.extra
@pytest.mark.timeout(3 * BOOT_LIMIT_S)
def test_three_models_run_in_one_script_and_greedy_results_equal_vllms():
    command = [real_bin() / "python", Path(__file__).with_name("parity.py")]
    with running(*command, "dpmesh", env=ENV) as ours, running(*command, "vllm", env=ENV) as theirs:
        assert [run.popen.wait(3 * BOOT_LIMIT_S) for run in (theirs, ours)] == [0, 0]
        assert not ours.family()
        assert ours.output.count("distance: ") == 2
        found, expected = (json.loads((run.folder / "results.json").read_text()) for run in (ours, theirs))
    assert len(expected) == 8
    for result, reference in zip(found, expected, strict=True):
        assert (result["exact"], result["end"]) == (reference["exact"], reference["end"])
        numbers = [flat([each["logprobs"], each["cumulative"]]) for each in (result, reference)]
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-3)
