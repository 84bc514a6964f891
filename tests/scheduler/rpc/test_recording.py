"""`--record-trace` writes what `dpctl simulate` reads, and no text."""

import json

import pytest

from dpmesh._errors import UsageError
from dpmesh._simulator.trace import read_trace
from dpmesh.scheduler._core import Core
from dpmesh.scheduler._rpc.recording import recording
from tests.support.caller import CHAT, COMPLETIONS
from tests.support.waiting import until

SYSTEM = {"role": "system", "content": "Keep this secret. " * 100}


def rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


async def chat(caller, question, **fields):
    messages = [SYSTEM, {"role": "user", "content": question}]
    return (await caller.json(CHAT, messages=messages, ignore_eos=True, **fields))["usage"]


@pytest.mark.slow
async def test_a_trace_has_the_true_sizes_and_the_shared_prefixes(mesh, tmp_path):
    caller = await mesh.start(record_trace=str(path := tmp_path / "trace"))
    await caller.http.post(
        caller.url + COMPLETIONS, json={"prompt": "a"}, headers={"x-dpmesh-priority": "batch"}
    )
    first = await chat(caller, "Why? " * 300, max_tokens=37)
    second = await chat(caller, "How?", max_tokens=5, n=2)
    await until(lambda: len(rows(path)) == 2)
    assert "secret" not in path.read_text()
    one, two, twin = read_trace(path, 10**6).requests
    assert (one.prompt_tokens, one.output_tokens) == (first["prompt_tokens"], 37)
    assert (two.prompt_tokens, two.output_tokens, twin) == (second["prompt_tokens"], 5, two)
    shared = sum(tokens for _, tokens in set(one.pieces) & set(two.pieces))
    assert shared == pytest.approx(second["prompt_tokens_details"]["cached_tokens"], rel=0.2)

    await mesh.scheduler_part.aclose()
    path.write_text(path.read_text() + '{"timestamp":17')  # as a crash of the host may leave it
    await mesh.start_scheduler()
    await caller.until_ready(1)
    await chat(caller, "How?", max_tokens=5)
    await until(lambda: len(rows(path)) == 3)
    assert not rows(path)[1]["prefixes"].keys() & rows(path)[2]["prefixes"].keys()  # it has a new key


async def test_a_recording_stops_at_its_limit_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.recording.MAX_TRACE_BYTES", 30)
    core, warnings, line = Core(), [], '{"timestamp":1,"model":"m"}\n'
    for _ in range(2):
        async with recording(core, str(tmp_path / "trace"), warnings.append):
            core.outcomes.trace.lines.append(line)
    assert ((tmp_path / "trace").read_text(), core.outcomes.trace) == (line, None)
    assert ["at its limit" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("name", "complaint"), [("notes", "something other"), ("", "plain file"), ("a/b", "write")]
)
async def test_a_file_that_is_no_trace_is_left_alone(tmp_path, name, complaint):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(UsageError, match=complaint):
        async with recording(Core(), str(tmp_path / name), print):
            pass
    assert (tmp_path / "notes").read_text() == "mine"
