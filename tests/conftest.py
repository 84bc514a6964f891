"""Settings and fixtures that all the tests share."""

import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.replica.engines.contract")

# A shell starts background jobs with SIGINT ignored, which the tests of Ctrl-C would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
async def mesh(monkeypatch):
    from tests.support.local import local_mesh

    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SETTLING_S", 0)  # tests of a restart put it back
    async with local_mesh() as mesh:
        yield mesh
