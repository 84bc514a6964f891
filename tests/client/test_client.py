"""A client's own life: several event loops in turn, and closing at an awkward moment."""

import asyncio
import socket

import pytest

import dpmesh
from dpmesh._net.credentials import Credentials
from dpmesh.client._calls.router import Router
from tests.support.processes import sim_up


@pytest.mark.slow
def test_a_client_that_is_used_in_a_second_asyncio_run_still_goes_through_the_scheduler():
    async def attempts(client):
        responses = [response async for response in client.generate("Once", max_tokens=2)]
        return len(await client.explain(responses[0].request_id))

    with sim_up("--sim-speed", 20) as up:
        client = dpmesh.connect(up.scheduler)
        assert [asyncio.run(attempts(client)) for _ in range(2)] == [1, 1]


@pytest.mark.slow
async def test_closing_a_client_while_it_reports_a_quarantine_cancels_no_task_of_the_callers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.setblocking(False)
        router = Router(f"127.0.0.1:{silent.getsockname()[1]}", Credentials())
        reporting = asyncio.create_task(router.quarantine(5))
        with (await asyncio.get_running_loop().sock_accept(silent))[0]:
            await router.close()
            await asyncio.wait([reporting])
    assert not reporting.cancelled()
