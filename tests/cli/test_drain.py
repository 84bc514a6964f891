"""`dpctl replicas drain --wait` returns only once the replica can have no request left."""

import pytest

from dpmesh._cli.commands import following
from dpmesh._lifecycle import DRAINED, DRAINING, RESTARTING, STARTING, UNRESPONSIVE
from dpmesh.client._control import Control
from dpmesh.v1.fleet_pb2 import ReplicaStatus
from tests.cli.commands import run

INFO = {"id": "r0", "models": ["m"]}


@pytest.fixture
def drain(monkeypatch, capsys):
    """Runs the command while the scheduler lists these states in turn. None is a list without the replica."""

    async def through(*states):
        lists = ([ReplicaStatus(info=INFO, state=state)] if state else [] for state in states)

        async def confirm(*_, **__):
            return ReplicaStatus(info=INFO, state=DRAINING)

        async def replicas(_):
            return next(lists, [])

        monkeypatch.setattr(Control, "drain", confirm)
        monkeypatch.setattr(Control, "replicas", replicas)
        monkeypatch.setattr(following, "POLL_INTERVAL_S", 0.001)
        monkeypatch.setattr(following, "MISSING_LIMIT_S", 0.01)
        await run("replicas", "drain", "r0", "--wait", "--scheduler", "127.0.0.1:1")
        return capsys.readouterr()

    return through


@pytest.mark.parametrize("unheard", [None, STARTING, UNRESPONSIVE])
async def test_it_waits_for_a_replica_that_the_scheduler_cannot_hear(drain, unheard):
    assert await drain(DRAINING, unheard, DRAINING, DRAINED) == ("r0 is drained\n", "")


async def test_it_ends_when_the_replica_has_exited(drain):
    assert (await drain(DRAINING, UNRESPONSIVE, RESTARTING)).out == "r0 is restarting\n"


async def test_it_warns_of_a_replica_that_left_before_it_was_seen_empty(drain):
    assert "r0 left the mesh" in (await drain(DRAINING)).err
