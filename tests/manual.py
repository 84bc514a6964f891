"""Reads the manual's examples, and runs those of one page. docs/contributing.md states the rule."""

import io
import json
import re
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from typing import NamedTuple

_FENCE = re.compile(r"^(?: *<!-- ([^\n]*?) -->\n+)?( *)```(\w*)\n(.*?)^\2```$", re.M | re.S)


class Block(NamedTuple):
    where: str
    language: str
    text: str
    note: str

    @property
    def file(self):
        return self.note.removeprefix("file: ") if self.note.startswith("file: ") else None

    @property
    def runs(self):
        return self.language in ("sh", "python") and not self.file and not re.match(r"not run: \S", self.note)

    @property
    def lines(self):
        """A shell's: one that ends with a backslash goes on."""
        return self.text.replace("\\\n", " ").splitlines()


def blocks(page):
    text = page.read_text()
    for match in _FENCE.finditer(text):
        line = text.count("\n", 0, match.start(4))
        yield Block(f"{page.name}, line {line}", match[3], textwrap.dedent(match[4]), match[1] or "")


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def _run(page_blocks):
    namespace = {"__name__": "__main__"}
    for block in page_blocks:
        print(f"--- {block.where}", flush=True)
        if block.language == "sh":
            subprocess.run(["bash", "-euxo", "pipefail", "-c", block.text], check=True)
            continue
        if "LLM" in block.text:
            from dpmesh import LLM

            LLM.__init__.__kwdefaults__["engine"] = "sim"
        with redirect_stdout(io.StringIO()) as output:
            exec(compile(block.text, block.where, "exec"), namespace)
        assert output.getvalue().strip() or "print(" not in block.text, "it printed nothing"


if __name__ == "__main__":
    _run(Block(*fields) for fields in json.loads(sys.argv[1]))
