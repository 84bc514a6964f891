"""No caller is refused while the only shim restarts, or is replaced."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest

from dpmesh._tasks import background
from dpmesh.client._shim import listeners
from tests.support.caller import COMPLETIONS
from tests.support.local import FAST
from tests.support.processes import THIS_BIN, running, sim_up
from tests.support.waiting import until

pytestmark = pytest.mark.slow
SHORT = {"prompt": "a", "max_tokens": 1}


@asynccontextmanager
async def knocking(url, connector):
    """Gives the outcome of each request so far, and enters and leaves only once more have been answered."""
    outcomes = []

    async def knock(http):
        while True:
            try:
                async with http.post(url + COMPLETIONS, json=SHORT) as response:
                    outcomes.append(response.status)
            except aiohttp.ClientError as error:
                outcomes.append(type(error))
            await asyncio.sleep(0.01)

    async with aiohttp.ClientSession(connector=connector) as http, background(knock(http)):
        await until(lambda: outcomes)
        yield outcomes
        so_far = len(outcomes)
        await until(lambda: len(outcomes) > so_far + 5)


async def test_callers_wait_while_dpctl_up_restarts_the_shim():
    with sim_up(*FAST) as up:
        for restarts, (way, may_cut) in enumerate({signal.SIGTERM: 0, signal.SIGKILL: 1}.items(), 1):
            async with knocking(up.url, aiohttp.TCPConnector(force_close=True)) as outcomes:
                up.part("shim").send_signal(way)
                await until(lambda count=restarts: up.output.count("shim: ready after") == count)
            assert aiohttp.ClientConnectorError not in outcomes
            assert len(outcomes) - outcomes.count(200) <= may_cut  # the request that it was answering


@pytest.mark.parametrize(("workers", "on_unix_socket"), [((1, 2), False), ((2, 1), True)])
async def test_a_new_shim_takes_over_with_no_failure_and_the_old_one_finishes_its_stream(
    mesh, tmp_path, workers, on_unix_socket
):
    await mesh.start()
    words = [THIS_BIN / "dpctl", "shim", "--scheduler", mesh.scheduler, "--take-over", "--drain-timeout", 600]
    words += ["--grpc-port", 0, *(["--uds", tmp_path / "s"] if on_unix_socket else [])]
    listening = r"listening on (\S+), and for gRPC on (\S+)\n"

    def connector():
        return aiohttp.UnixConnector(str(tmp_path / "s")) if on_unix_socket else aiohttp.TCPConnector()

    with running(*words, "--port", 0, "--workers", workers[0]) as old:
        where, grpc = (await asyncio.to_thread(old.expect, listening)).groups()
        url, port = ("http://localhost", 0) if on_unix_socket else (where, where.rpartition(":")[2])
        async with aiohttp.ClientSession(connector=connector()) as http:
            stream = await http.post(
                url + COMPLETIONS, json={"prompt": "a", "max_tokens": 10**5, "stream": True}
            )
            with running(*words, "--port", port, "--workers", workers[1]) as new:
                async with knocking(url, connector()) as outcomes:
                    assert (await asyncio.to_thread(new.expect, listening)).groups() == (where, grpc)
                    await asyncio.to_thread(old.expect, "another shim has taken over")
                    await asyncio.to_thread(new.expect, f"POST {COMPLETIONS} 200")
                    steps = mesh.replicas[0].engine.load().steps
                    await until(lambda: mesh.replicas[0].engine.load().steps > steps + 50)
                    assert b"event: error" not in await stream.content.readany()
                    assert old.popen.poll() is None
                    stream.close()
                    await until(lambda: old.popen.poll() is not None)
                assert (set(outcomes), old.popen.returncode) == ({200}, 0)


async def test_a_shim_serves_the_socket_that_systemd_holds(mesh):
    await mesh.start(*FAST)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    activate = [
        "systemd-socket-activate",
        "--listen",
        f"127.0.0.1:{port}",
        "-E",
        f"PATH={os.environ['PATH']}",
    ]
    with running(
        *activate, THIS_BIN / "dpctl", "shim", "--scheduler", mesh.scheduler, "--grpc-port", 0
    ) as shim:
        await asyncio.to_thread(shim.expect, "Listening on")
        async with knocking(f"http://127.0.0.1:{port}", aiohttp.TCPConnector()) as outcomes:
            assert outcomes[0] == 200


def test_a_socket_that_another_process_opened_to_the_network_needs_a_token():
    with socket.socket() as held:
        held.bind(("0.0.0.0", 0))  # it never listens
        shim = subprocess.run(
            [
                THIS_BIN / "dpctl",
                "shim",
                "--grpc-port",
                "0",
                "--scheduler",
                f"127.0.0.1:{held.getsockname()[1]}",
            ],
            env=os.environ | listeners.environment([held]),
            pass_fds=[held.fileno()],
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert (shim.returncode, "--insecure" in shim.stderr) == (2, True), shim.stderr
