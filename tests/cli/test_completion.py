"""Presses Tab in real shells."""

import asyncio
import os
import pty
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.commands import run
from tests.support.engines import require
from tests.support.processes import THIS_BIN, environment
from tests.support.waiting import LIMIT_S, wait_until

WHOLE = {
    "dpctl stat": "dpctl status",
    "dpctl replicas li": "dpctl replicas list",
    "dpctl replicas list --wa": "dpctl replicas list --watch",
    "dpctl status -o j": "dpctl status -o json",
    "dpctl simulate tra": "dpctl simulate trace.jsonl",
    "dpctl replicas logs r": "dpctl replicas logs r0",
    "dpctl generate --model Qw": "dpctl generate --model Qwen/Qwen3-8B",
}
START = {
    "bash": (["--norc", "-i"], "source <(dpctl completion bash)"),
    "zsh": (["-fi"], 'bindkey -e; autoload -U compinit; compinit -uD; eval "$(dpctl completion zsh)"'),
}


def typed_into(shell, name, **options):
    """Types each beginning and a Tab, and then has the shell echo the line as it stands."""
    flags, setup = START[name]
    terminal, side = pty.openpty()
    process = subprocess.Popen(
        [shell, *flags], stdin=side, stdout=side, stderr=side, start_new_session=True, **options
    )
    screen = bytearray()

    def shown(pattern):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 4096))
        return re.search(pattern, screen.decode(errors="replace"), re.S)

    def enter(keys, answer):
        screen.clear()
        os.write(terminal, keys.encode() + b"\n")
        return wait_until(lambda: shown(f"{answer}.*ready 4>"))

    try:  # the sums tell the shell's answers from its echo of the keys
        enter(f'{setup}; PS1="ready $((2+2))>"', "")
        return [enter(f"{start}\t\x01echo got $((1+1)): ", r"got 2: ([^\r]*)\r")[1] for start in WHOLE]
    except AssertionError:
        print(screen.decode(errors="replace"))
        raise
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(side)


def asked_of_fish(shell, name, **options):
    script = "dpctl completion fish | source\n" + "".join(f"complete -C '{start}'\n" for start in WHOLE)
    command = [shell, "--no-config", "-c", script]
    offers = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT_S, **options)
    assert offers.stderr == ""
    words = [line.partition("\t")[0] for line in offers.stdout.splitlines()]
    return [f"{start.rpartition(' ')[0]} {word}" for start, word in zip(WHOLE, words, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bash", "zsh", "fish"])
async def test_tab_completes_commands_flags_files_replicas_and_models(name, mesh, tmp_path):
    shell = require(Path(shutil.which(name) or f"/usr/bin/{name}"))
    await mesh.start(replicas=0)
    await mesh.add_replica(model="Qwen/Qwen3-8B")
    (tmp_path / "trace.jsonl").touch()
    path = f"{THIS_BIN}:{os.environ['PATH']}"
    env = environment(PATH=path, HOME=str(tmp_path), TERM="xterm", DPCTL_SCHEDULER=str(mesh.scheduler))
    complete = asked_of_fish if name == "fish" else typed_into
    assert await asyncio.to_thread(complete, shell, name, cwd=tmp_path, env=env) == list(WHOLE.values())


async def test_names_that_a_shell_would_expand_are_not_offered(mesh, monkeypatch, capsys):
    await mesh.start(replicas=0)
    for model in ("org/plain-1.5B", "$(date)", "two words", "*"):
        await mesh.add_replica(model=model)
    monkeypatch.setenv("DPCTL_SCHEDULER", str(mesh.scheduler))
    await run("completion", "bash", "--names", "models")
    assert capsys.readouterr().out == "org/plain-1.5B\n"

    await mesh.scheduler_part.aclose()
    await run("completion", "bash", "--names", "models")
    assert capsys.readouterr() == ("", "")
