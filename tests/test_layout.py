"""The source keeps the shape that docs/architecture.md and docs/contributing.md describe."""

import ast
import re
from collections import Counter

import pytest

from tests.support.processes import ROOT

MAX_MODULES = 14  # in one folder; past about a dozen, group some of them
TOPS = [ROOT / name for name in ("scheduler", "replica", "client", "src/dpmesh")]
# The links in src/dpmesh lead to the other folders.
FILES = sorted({path.resolve() for top in TOPS for path in top.rglob("*.py")})
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in FILES}
CLASSES = [(name, n) for name, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
PAGES = [(ROOT / "docs" / name).read_text() for name in ("architecture.md", "contributing.md")]


def names_in(tree):
    """What a module defines, with the members of its classes as `Class.member`."""
    found = set()
    for node in tree.body:
        for name in [node.name] if hasattr(node, "name") else map(ast.unparse, targets(node)):
            found.add(name)
        if isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{member}" for member in names_in(node)}
    return found


def targets(node):
    return getattr(node, "targets", None) or ([node.target] if isinstance(node, ast.AnnAssign) else [])


def test_each_module_and_class_begins_with_a_sentence():
    def says_what_it_is(node):
        first_line = (ast.get_docstring(node) or "").partition("\n")[0]
        return first_line.endswith(".") and len(first_line.split()) > 3

    nodes = [*TREES.items(), *((f"{name}: {node.name}", node) for name, node in CLASSES)]
    assert [name for name, node in nodes if not says_what_it_is(node)] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name.lstrip("_") for _, node in CLASSES)
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in FILES if not path.name.startswith("__"))
    assert [folder for folder, count in counts.items() if count > MAX_MODULES] == []


@pytest.mark.parametrize("page", PAGES, ids=["architecture", "contributing"])
def test_the_files_and_methods_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:scheduler|replica|client|src|tests|protos)/[\w./]*)`", page)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
    defined = set().union(*map(names_in, TREES.values()))
    assert set(re.findall(r"`(_?[A-Z][a-z]\w*\.\w+)`", page)) - defined == set()


def test_each_step_of_a_request_is_in_the_file_that_the_page_gives():
    steps = re.findall(r"^\| `([\w/]+\.py)` \| `([\w.]+)` \|", PAGES[0], re.M)
    assert len(steps) > 10
    assert [(path, name) for path, name in steps if name not in names_in(TREES[path])] == []
