"""The manual's links lead somewhere, and its gRPC examples run."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, sim_up

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_link_leads_to_a_file():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_grpc_examples_print_an_answer():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "grpc.md").read_text(), re.S)
    assert len(examples) == 3
    with sim_up() as up:
        for example in examples:
            code = example.replace("127.0.0.1:7070", up.scheduler).replace("127.0.0.1:7071", up.grpc)
            result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
            assert len(result.stdout.split()) >= 20
