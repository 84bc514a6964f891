"""Which columns make the prompt, which are settings, and what the user is told of that."""

import ast
import json

import pytest

from dpmesh._cli.arguments import parse
from dpmesh._cli.commands import batch as command
from dpmesh._errors import UsageError
from dpmesh.client._batch.reading.recipe import SETTINGS
from tests.client.batch.files import jsonl
from tests.support.processes import ROOT

USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief"}
FACTOR = {"prompt": "Factor n", "n": 91, "max_tokens": 5, "answer": "7 x 13"}


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The body that the command makes of a row."""

    async def sent(row, *flags):
        found = []

        async def keep(args, source, *_):
            found.extend(row.body for _, row in source.read())

        monkeypatch.setattr(command, "_complete", keep)
        (tmp_path / "in").write_bytes(jsonl([row]))
        await command.batch(parse(["batch", str(tmp_path / "in"), "-o", "out", *flags]))
        return found[0]

    return sent


@pytest.mark.parametrize(
    ("row", "flags", "body"),
    [
        ({"prompt": [USER], "id": 1}, [], {"messages": [USER]}),
        ({"prompt": [1, 2]}, [], {"prompt": [1, 2]}),
        ({"prompt": "Hi", "body": "Dear Ann", "url": "/mail"}, [], {"prompt": "Hi"}),
        ({"prompt": "Hi"}, ["--chat"], {"messages": [USER]}),
        ({"prompt": "Hi"}, ["--system", "Be brief"], {"messages": [SYSTEM, USER]}),
        ({"messages": [SYSTEM, USER]}, ["--system", "Other"], {"messages": [SYSTEM, USER]}),
        ({"prompt": "a", "messages": [USER]}, ["--prompt-column", "messages"], {"messages": [USER]}),
        ({"body": "Hi", "model": "gpt-4"}, ["--prompt-column", "body"], {"prompt": "Hi"}),
        (
            {"a.b": "{n}", "n": 91, "c": ["é"]},
            ["--prompt-template", r"{a.b} {n} {c} \boxed{{}}"],
            {"prompt": r'{n} 91 ["é"] \boxed{}'},
        ),
    ],
)
async def test_the_prompt_comes_from_a_column_or_a_template(sent, row, flags, body):
    assert await sent(row, *flags) == body


@pytest.mark.parametrize(
    ("flags", "settings", "notice"),
    [
        ([], {"n": 91, "max_tokens": 5}, "as settings of each request: 'n', 'max_tokens'. If any is data"),
        (["--setting-columns", "max_tokens"], {"max_tokens": 5}, "as data: 'n', 'answer'.\n"),
        (["--setting-columns", "none"], {}, "as data: 'n', 'max_tokens', 'answer'.\n"),
        (["--setting-columns", "answer"], {"answer": "7 x 13"}, "as data: 'n', 'max_tokens'.\n"),
        (["--prompt-column", "prompt"], {}, "'answer'. To use one as a setting, give --setting-columns n."),
    ],
)
async def test_no_column_is_a_setting_or_fails_to_be_one_unnoticed(sent, capsys, flags, settings, notice):
    assert await sent(FACTOR, *flags) == {"prompt": "Factor n", **settings}
    assert notice in capsys.readouterr().err


async def test_sampling_flags_fill_what_a_row_leaves_out(sent):
    flags = "--top-p 0.5 --top-k 4 --n 2 --stop a --stop b --request-seed 0 --presence-penalty -1"
    body = await sent(
        {"prompt": "a", "top_k": 9}, *flags.split(), "--extra-body", json.dumps({"logprobs": 1})
    )
    given = {"top_p": 0.5, "n": 2, "stop": ["a", "b"], "seed": 0, "presence_penalty": -1, "logprobs": 1}
    assert body == {"prompt": "a", "top_k": 9, **given}


async def test_flags_that_a_row_cannot_take_are_warned_of(sent, capsys):
    assert await sent({"url": "/v1/embeddings", "body": {"input": "a"}}, "--chat", "--n", "2") == {
        "input": "a"
    }
    said = capsys.readouterr().err
    assert "--chat and --system do not change" in said
    assert "1 row(s) are neither" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-template", "{question}"], "line 1: the row has no 'question'; it has 'prompt', 'n'"),
        (["--prompt-template", r"{prompt} \boxed{}"], "for a brace itself, write {{"),
        (["--prompt-template", '{prompt} {"a": 1}'], "for a brace itself"),
        (["--prompt-template", "{prompt"], "for a brace itself"),
        (["--prompt-template", "Hello"], "names no column"),
        (["--setting-columns", "max_token"], "has no column 'max_token'"),
        (["--extra-body", "[]"], "must be a JSON object"),
    ],
)
async def test_a_mistake_in_the_flags_is_named(sent, flags, message):
    with pytest.raises(UsageError, match=message):
        await sent(FACTOR, *flags)


@pytest.mark.vllm
def test_every_field_of_vllms_requests_is_known_as_a_setting():
    paths = ROOT.glob(".venv/vllm*/lib/*/site-packages/vllm/entrypoints/openai/*completion/protocol.py")
    classes = (node for path in paths for node in ast.parse(path.read_text()).body)
    requests = [
        n for n in classes if getattr(n, "name", "") in ("ChatCompletionRequest", "CompletionRequest")
    ]
    fields = {each.target.id for node in requests for each in node.body if isinstance(each, ast.AnnAssign)}
    others = {name for name in fields - SETTINGS if not name.startswith("_")}
    assert others == {"prompt", "messages", "stream", "stream_options", "stream_interval"}
