"""The sim engine keeps the contract that every engine must."""

import pytest

from tests.replica.engines.contract import LIMITS, Contract
from tests.support.processes import sim_up


@pytest.fixture(scope="module")
def up():
    with sim_up(*LIMITS, "--sim-speed", 0.15) as up:  # slow enough to watch a prefill
        yield up


class TestContract(Contract):
    has_own_metrics = False
