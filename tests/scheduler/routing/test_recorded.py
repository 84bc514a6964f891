"""The scheduler gives seeded traffic the assignments that are on record. recorded.py says how to renew it."""

import json

import pytest

from tests.scheduler.routing.recorded import RECORD, SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_assignments_are_those_on_record(name):
    assert SCENARIOS[name]() == json.loads(RECORD.read_text())[name]
