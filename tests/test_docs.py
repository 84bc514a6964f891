"""The manual's examples run, and its links, commands and flags exist. docs/contributing.md has the rule."""

import json
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from docs import generate
from dpmesh._errors import UsageError
from dpmesh.v1.error_pb2 import ErrorReason
from dpmesh.v1.fleet_pb2 import ReplicaState
from tests import manual
from tests.cli.commands import calls, check, parsers
from tests.support.processes import ROOT, THIS_BIN, running, starting_up
from tests.support.waiting import LIMIT_S

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = parsers()
MODEL = "Qwen/Qwen3-8B"
CHANGES_THE_MESH = re.compile(r"\b(drain|restart|scale|rollout|lora|add_adapter)\b")
HOST = re.compile(r"(?:\b\d{1,3}(?:\.\d{1,3}){3}|\blocalhost|(?<=://)[\w.-]+)(?::\d+)?")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=name_of)


def shell_lines(page):
    return [line for block in manual.blocks(page) if block.language == "sh" for line in block.lines]


def parsed(line):
    return [args for words in calls(line) if (args := check(words))] if "dpctl" in line else []


@each([*PAGES, *sorted((ROOT / "deploy").rglob("*.md"))])
def test_links_lead_to_files_and_headings(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in manual.anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", manual.prose(page))
    assert [link for link in links if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if f"]({name})" not in PAGES[0].read_text()] == []


def test_the_generated_tables_are_current():
    stale = [name_of(page) for page, text in generate.pages() if page.read_text() != text]
    assert not stale, f"run `make docs`, and commit {' and '.join(stale)}"


def test_every_error_and_replica_state_is_listed():
    errors = (ROOT / "docs/reference/http.md").read_text()
    assert [name for name in ErrorReason.keys()[1:] if f"`{name.lower()}`" not in errors] == []
    concepts = (ROOT / "docs/concepts.md").read_text()
    states = [name.removeprefix("REPLICA_STATE_").lower() for name in ReplicaState.keys()[1:]]
    assert [state for state in states if f"`{state}`" not in concepts] == []


@each(PAGES)
def test_examples_parse(page):
    for block in manual.blocks(page):
        assert block.language not in ("bash", "shell", "console", "py"), f"{block.where}: write sh or python"
        if block.language == "python":
            compile(block.text, block.where, "exec")
    for line in shell_lines(page):
        try:
            parsed(line)
        except UsageError as error:
            pytest.fail(f"{line}\n{error}")


@each(PAGES)
def test_the_commands_flags_and_make_targets_that_it_names_exist(page):
    mentions = [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", manual.prose(page))]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for mention in mentions + shell_lines(page):
        if make := re.match(r"make ([a-z-]+)(?: |$)", mention):
            assert make[1] in targets, mention
    for mention in (mention for mention in mentions if mention.startswith("dpctl ")):
        name = max((name for name in COMMANDS if f"{mention} ".startswith(f"{name} ")), key=len)
        parser, rest = COMMANDS[name], mention.removeprefix(name)
        if not parser.get_default("run"):
            verbs = re.match(r" *([a-z|-]*)", rest)[1].split("|")
            unknown = [verb for verb in verbs if verb[:1].isalpha() and f"{name} {verb}" not in COMMANDS]
            assert unknown in ([], ["help"]), mention
        elif "--engine" not in parser._option_string_actions or name == "dpctl doctor":  # or it may be vLLM's
            assert set(re.findall(r"--[\w-]+", rest)) <= parser._option_string_actions.keys(), mention


class SharedMesh(ExitStack):
    up = None

    def get(self):
        if self.up is None:
            flags = ["--engine", "sim", "--replicas", 2, "--sim-speed", 20]
            self.up = self.enter_context(starting_up(MODEL, *flags)).wait_ready()
        return self.up

    def discard(self):
        self.up = None
        self.close()


@pytest.fixture(scope="module")
def shared():
    with SharedMesh() as mesh:
        yield mesh


def never_ends(args):
    watches = any(getattr(args, flag, False) for flag in ("watch", "follow"))
    return watches or args.serves or args.parser.prog in ("dpctl top", "dpctl ray up")


def for_the_mesh(block, up):
    """The block as it is run: on the test's own ports, and on the sim engine."""
    lines = []
    for line in block.lines if block.language == "sh" else ():
        commands = parsed(line)
        if any(args.parser.prog == "dpctl batch" and args.model for args in commands):
            line = line.replace("dpctl batch", "dpctl batch --engine sim")
        lines.append("" if any(map(never_ends, commands)) else line)
    text = "\n".join(lines) if lines else block.text
    ours = {"8000": up.url.removeprefix("http://"), "7070": up.scheduler, "7071": up.grpc}
    text = re.sub(r"(?:127\.0\.0\.1|localhost):(8000|7070|7071)\b", lambda match: ours[match[1]], text)
    assert set(HOST.findall(text)) <= set(ours.values()), f"{block.where} names another host or port"
    if "REPLICA_ID" in text:
        text = text.replace("REPLICA_ID", up.replicas()[0]["id"])
    if "REQUEST_ID" in text:
        answer = json.loads(up.dpctl("generate", "Hello", "-o", "json").stdout)
        text = text.replace("REQUEST_ID", answer["request_id"])
    return block._replace(text=text)


def changes_the_mesh(page):
    return any(block.runs and CHANGES_THE_MESH.search(block.text) for block in manual.blocks(page))


WITH_EXAMPLES = [page for page in PAGES if any(block.runs for block in manual.blocks(page))]


@pytest.mark.slow
@each(sorted(WITH_EXAMPLES, key=changes_the_mesh))  # those go last, so that fewer meshes are started
def test_examples_run(page, shared, tmp_path):
    up, blocks = shared.get(), list(manual.blocks(page))
    for block in blocks:
        if block.file:
            (tmp_path / block.file).write_text(block.text)
    runnable = [for_the_mesh(block, up) for block in blocks if block.runs]
    for block in runnable:
        assert not re.search(r"^(make|pip|sudo|docker|helm|kubectl|ray) ", block.text, re.M), block.where
    (tmp_path / ".curlrc").write_text("fail-with-body\nno-progress-meter\n")
    path = os.pathsep.join(map(str, [THIS_BIN, ROOT / ".venv/grpcurl/bin", os.environ["PATH"]]))
    env = {"DPCTL_SCHEDULER": up.scheduler, "PATH": path, "HOME": str(tmp_path)}
    command = ["env", "-C", tmp_path, sys.executable, "-P", Path(manual.__file__), json.dumps(runnable)]
    try:
        with running(*command, env=env) as process:
            assert process.popen.wait(5 * LIMIT_S) == 0
    finally:
        if changes_the_mesh(page):
            shared.discard()
