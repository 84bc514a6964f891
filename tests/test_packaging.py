"""What users install: the wheel, the git URL, and the stubs."""

import re
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise

import pytest

from tests.support.engines import require
from tests.support.processes import ROOT, sim_up

PROTOS = ROOT / "protos" / "dpmesh" / "v1"


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, **options
    ).stdout


@pytest.mark.parametrize("proto", sorted(PROTOS.glob("*.proto")), ids=lambda path: path.name)
def test_every_part_of_a_proto_has_a_comment(proto):
    lines = [line.strip() for line in proto.read_text().splitlines()]
    declares = re.compile(r"(service|rpc|message|enum|oneof) |[^/]* = \d+;")
    declarations = [(above, line) for above, line in pairwise(lines) if declares.match(line)]
    assert declarations
    assert [line for above, line in declarations if not above.startswith("//")] == []


@pytest.mark.slow
def test_the_committed_stubs_match_the_protos(tmp_path):
    require(ROOT / ".venv" / "oldest" / "installed")
    run("make", "stubs", f"STUBS_OUT={tmp_path}", cwd=ROOT)
    fresh, committed = (
        {p.name: p.read_text() for p in d.glob("*_pb2*")} for d in (tmp_path / "dpmesh/v1", PROTOS)
    )
    assert fresh == committed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_and_adds_one_package(source, tmp_path):
    uv, venv = require(ROOT / ".venv" / "tools" / "bin" / "uv"), tmp_path / "venv"
    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path, ROOT)  # by way of the sdist
        (target,) = tmp_path.glob("*.whl")
        assert {"dpmesh/py.typed", "dpmesh/v1/inference.proto"} <= set(zipfile.ZipFile(target).namelist())
    else:
        target = f"git+file://{repository_of_the_working_tree(tmp_path / 'repository')}"
    run(uv, "venv", "--python", sys.executable, venv)
    run(
        uv,
        "pip",
        "install",
        "--python",
        venv,
        "--compile-bytecode",
        "-c",
        ROOT / "requirements/dev.txt",
        target,
    )

    (site,) = venv.glob("lib/*/site-packages")
    (record,) = site.glob("dpmesh-*.dist-info/RECORD")
    top_level = {line.partition("/")[0] for line in record.read_text().splitlines()}
    assert top_level == {"dpmesh", record.parent.name, ".."}  # the last is bin/dpctl
    assert not (site / "torch").exists()
    with sim_up(bin=venv / "bin") as up:
        assert len(up.dpctl("generate", "Once", "--max-tokens", 3, bin=venv / "bin").stdout.split()) == 3


def repository_of_the_working_tree(folder):
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "all",
        cwd=folder,
    )
    return folder
