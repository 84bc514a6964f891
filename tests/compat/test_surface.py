"""Everything public in the release is still here and means the same. Additions pass."""

import pytest

from tests.compat import declared, facts
from tests.compat.observed import observe
from tests.support.processes import THIS_BIN


def test_the_python_names_and_signatures():
    facts.check("python", declared.python())


def test_the_commands_and_flags():
    facts.check("dpctl", declared.dpctl())


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return observe(THIS_BIN, tmp_path_factory.mktemp("surface"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["json", "http", "metrics"])
def test_what_a_running_mesh_shows(kind, observed):
    facts.check(kind, observed[kind])


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ({"f": ["sync", "needs a", "takes *args"], "g": ["needs b"]}, []),
        ({"f": ["sync"]}, []),
        ({"g": ["sync", "needs a"]}, ["f is gone"]),
        ({"f": ["async"]}, ["f has lost 'sync', and now has ['async']"]),
        ({"f": ["sync", "needs a", "needs b"]}, ["f now needs b"]),
    ],
)
def test_only_a_loss_or_a_new_demand_is_a_break(current, expected):
    assert facts.breaks({"f": ["sync", "needs a"]}, current) == expected
