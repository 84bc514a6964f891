"""What holds for every command: examples, JSON, exit codes, plain text in a pipe, and a quick start."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from contextlib import redirect_stdout
from io import StringIO

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from dpmesh._cli import tables
from dpmesh._cli.arguments import build, parse
from dpmesh._errors import UsageError
from dpmesh.client._health import Diagnosis
from dpmesh.v1.fleet_pb2 import ModelStatus, ReplicaStatus
from tests.cli.commands import calls, check, parsers, run
from tests.support.local import FAST
from tests.support.processes import ROOT, THIS_BIN, dpctl, environment, error_line

COMMANDS = {name: parser for name, parser in parsers().items() if parser.get_default("run")}
# These serve, draw, or print what is not data. `batch` has -o for its file of JSON lines.
WITHOUT_JSON = ("up", "scheduler", "shim", "replica", "replicas logs", "completion", "batch")
WITHOUT_JSON += ("attach", "ray up", "ray down")
HEAVY = ("aiohttp", "opentelemetry", "psutil", "pynvml", "ray", "shtab", "vllm", "yaml", "rich.console")
HEAVY += (
    "importlib.metadata",
    "dpmesh.scheduler",
    "dpmesh.replica",
    "dpmesh._supervisor",
    "dpmesh.client._calls.router",
)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples_that_the_parser_accepts(name):
    parser = COMMANDS[name]
    found = [check(words) for example in parser.examples for words in calls(example)]
    assert name in [args.parser.prog for args in found]
    assert all(example in parser.format_help() for example in parser.examples)


def test_each_command_that_prints_data_has_json():
    def has_json(parser):
        output = parser._option_string_actions.get("-o")
        return output and "json" in (output.choices or ())

    lacking = {name.removeprefix("dpctl ") for name, parser in COMMANDS.items() if not has_json(parser)}
    assert lacking - set(WITHOUT_JSON) == set()


def test_the_root_help_lists_each_command_once(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["help"])
    listed = re.findall(r"^  (?!dpctl )(\S+)  +\w", capsys.readouterr().out, re.M)
    assert sorted(listed) == sorted(build().commands.choices)
    assert all(check(words) for example in build().examples for words in calls(example))


@pytest.mark.parametrize("word", ["--version", "version"])
def test_the_version_is_the_projects(word, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([word])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"dpctl {version}\n"


@pytest.mark.parametrize(
    ("words", "hint"), [("statsu", "status"), ("replicas lsit", "list"), ("status --wtach", "--watch")]
)
def test_a_slip_gets_a_suggestion(words, hint):
    with pytest.raises(UsageError, match=rf"did you mean {hint}\?"):
        parse(words.split())


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("-o json status", "the command first, and -o after"),
        ("replicas", "list,drain"),
        ("", "give a COMMAND"),
    ],
)
def test_a_missing_word_is_named(words, hint):
    with pytest.raises(UsageError, match=hint):
        parse(words.split())


async def test_actions_print_one_json_document(mesh, capsys):
    await mesh.start(*FAST)

    async def printed(*words):
        await run(
            *words, "-o", "json", *([] if words[0] == "drain-shim" else ["--scheduler", mesh.scheduler])
        )
        return json.loads(capsys.readouterr().out)

    answer = await printed("generate", "Hello", "--max-tokens", 5, "--temperature", 0)
    await run("generate", "Hello", "--max-tokens", 5, "--temperature", 0, "--scheduler", mesh.scheduler)
    assert capsys.readouterr().out == answer["text"] + "\n"
    assert (answer["replica"], answer["finish_reason"]) == ("r0", "length")
    assert answer["request_id"]
    assert answer["usage"]["completion_tokens"] == 5
    assert [row["state"] for row in await printed("wait")] == ["ready"]
    assert [row["state"] for row in await printed("replicas", "drain", "r0", "--wait")] == ["drained"]
    assert await printed("drain-shim", mesh.shim.grpc) == {"state": "draining", "open_requests": 0}


def test_values_from_a_newer_scheduler_show_as_numbers(capsys):
    tables.show_replicas([ReplicaStatus(info={"models": ["m"]}, state=98)], "table")
    tables.show_status([ModelStatus(limiting_resource=99)], Diagnosis([], True), "table")
    assert {"98", "99"} <= set(capsys.readouterr().out.split())


@given(st.lists(st.text(max_size=20) | st.sampled_from(["[red]x", "\x1b[2J", "日本語", "{a}"]), max_size=4))
def test_a_table_is_plain_and_aligned_whatever_its_cells_hold(names):
    with redirect_stdout(StringIO()) as out:
        tables.show([{"a": name, "b": "|"} for name in names], {"A": "{a}", "B": "{b}"}, "table")
    lines = out.getvalue().splitlines()
    assert len(lines) == len(names) + 1
    assert all(line.isprintable() for line in lines)
    assert len(set(map(cell_len, lines))) == 1


@pytest.mark.slow
def test_exit_codes_and_no_escapes_in_a_pipe(nobody):
    colourful = {"TERM": "xterm-256color"}
    failed = dpctl("status", "--scheduler", nobody, env=colourful)
    misused = dpctl("status", "--scheduler", "nonsense", env=colourful)
    helped = dpctl("status", "--help", env=colourful)
    assert (helped.returncode, failed.returncode, misused.returncode) == (0, 1, 2)
    assert "no scheduler answers" in error_line(failed)
    assert "is not HOST:PORT" in error_line(misused)
    assert failed.stdout == misused.stdout == ""
    assert "\x1b" not in helped.stdout + failed.stderr + misused.stderr


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [THIS_BIN / "dpctl", "completion", "bash"]
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=environment())
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.slow
async def test_listing_replicas_imports_nothing_heavy(mesh):
    """bench/start_time.py measures what this protects."""
    await mesh.start()
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    code += "from dpmesh._cli.main import main; main()"
    command = [sys.executable, "-c", code, "replicas", "list", "--scheduler", str(mesh.scheduler)]
    result = await asyncio.to_thread(
        subprocess.run, command, capture_output=True, text=True, env=environment()
    )
    assert re.search(r"^r0 +m +sim +ready", result.stdout, re.M)
    assert set(result.stderr.split()) & {"grpc", *HEAVY} == {"grpc"}
