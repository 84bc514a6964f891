"""`dpctl shim --workers`: several processes that behave as one shim."""

import asyncio
import re
import signal
from contextlib import asynccontextmanager, suppress

import aiohttp
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh._net.transport import channel
from dpmesh.client._shim.counters import OPEN_REQUESTS, Counters, SharedCounters, cell_files, cell_of
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from dpmesh.v1.operations_pb2 import ShimDrainRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.support.caller import COMPLETIONS
from tests.support.processes import THIS_BIN, dpctl, error_line, running
from tests.support.waiting import until

TOKEN = "the-mesh-token"
ENDLESS = {"prompt": "a", "max_tokens": 100_000, "stream": True}


class Shim:
    def __init__(self, process, url, grpc):
        self.process, self.url, self.grpc = process, url, grpc
        self.sessions = []
        self._pipes = [c for c in psutil.Process(process.popen.pid).children() if c.name() == "bash"]

    def workers(self):
        children = psutil.Process(self.process.popen.pid).children()
        return [child for child in children if child not in self._pipes]

    async def session_with(self, worker):
        """One that keeps its one connection, which the kernel gave to that worker."""

        async def attempt():
            http = aiohttp.ClientSession(self.url, headers={"authorization": "Bearer key"})
            self.sessions.append(http)
            with suppress(aiohttp.ClientError):
                before = {c.raddr for c in worker.net_connections()}
                await (await http.get("/v1/models")).read()
                port = int(self.url.rpartition(":")[2])
                if any(
                    c.laddr.port == port and c.raddr and c.raddr not in before
                    for c in worker.net_connections()
                ):
                    return http
            await http.close()

        return await until(attempt)

    async def status_at(self, worker, path=COMPLETIONS, **body):
        http = await self.session_with(worker)
        async with http.post(path, json=body) if body else http.get(path) as response:
            await response.read()
            return response.status


@asynccontextmanager
async def two_workers(mesh):
    await mesh.start(gate=Gate(Credentials(TOKEN)))
    words = ["shim", "--workers", 2, "--port", 0, "--grpc-port", 0, "--scheduler", mesh.scheduler]
    piped = f'exec "$@" --token-file <(echo {TOKEN}) --api-key-file <(echo key,max-requests=2)'
    with running("bash", "-c", piped, "bash", THIS_BIN / "dpctl", *words, "--drain-timeout", 600) as process:
        found = await asyncio.to_thread(process.expect, r"listening on (\S+), and for gRPC on (\S+)\n")
        shim = Shim(process, *found.groups())
        try:
            yield shim
        finally:
            for http in shim.sessions:
                await http.close()


@pytest.mark.slow
async def test_limits_drains_and_metrics_cover_all_workers_and_survive_a_death(mesh):
    async with two_workers(mesh) as shim, channel(shim.grpc, Credentials(TOKEN)) as admin:
        workers, drain = shim.workers(), ShimStub(admin).Drain
        assert [r async for r in InferenceStub(admin).Generate(GenerateRequest(text="a"))]
        assert [await shim.status_at(worker, prompt="a") for worker in workers] == [200, 200]
        for worker in workers:
            text = await (await (await shim.session_with(worker)).get("/metrics")).text()
            counts = re.findall(rf'dpmesh_request_duration_seconds_count{{.*"{COMPLETIONS}".*}} (\S+)', text)
            assert counts == ["2.0"]
            (resident,) = re.findall(r"\nprocess_resident_memory_bytes (\S+)", text)
            assert float(resident) == pytest.approx(sum(w.memory_info().rss for w in workers), rel=0.1)

        streams = [await (await shim.session_with(w)).post(COMPLETIONS, json=ENDLESS) for w in workers]
        assert [stream.status for stream in streams] == [200, 200]
        assert [await shim.status_at(worker, prompt="a") for worker in workers] == [429, 429]

        assert (await drain(ShimDrainRequest())).open_requests == 2
        assert [await shim.status_at(worker, "/health") for worker in workers] == [503, 503]

        workers[0].kill()
        with pytest.raises(aiohttp.ClientError):
            await streams[0].read()
        await mesh.caller.until_sequences(1)
        (successor,) = await until(lambda: set(shim.workers()) - set(workers))
        assert await shim.status_at(successor, prompt="a") == 503  # it has learned of the drain

        async with channel(shim.grpc, Credentials(TOKEN)) as fresh:
            health = await health_pb2_grpc.HealthStub(fresh).Check(health_pb2.HealthCheckRequest())
            assert health.status == health_pb2.HealthCheckResponse.NOT_SERVING
            assert (await ShimStub(fresh).Drain(ShimDrainRequest(undo=True))).open_requests == 1
        assert await shim.status_at(successor, prompt="a") == 200  # the dead worker's request counts no more

        shim.process.popen.terminate()
        await until(lambda: shim.workers() == [workers[1]])  # only the one with a stream is still draining
        workers[1].terminate()
        steps = mesh.replicas[0].engine.load().steps
        await until(lambda: mesh.replicas[0].engine.load().steps > steps + 50)
        assert workers[1].is_running()
        streams[1].close()
        await until(lambda: shim.process.popen.poll() is not None)
        assert shim.process.popen.returncode == 0
        assert not list(shim.process.folder.glob("dpmesh-shim-*"))


@pytest.mark.slow
async def test_a_used_port_or_a_wrong_token_is_one_error_and_workers_die_with_their_parent(mesh):
    async with two_workers(mesh) as shim:
        words = ["shim", "--workers", 2, "--grpc-port", 0, "--scheduler", mesh.scheduler, "--port"]
        used = await asyncio.to_thread(dpctl, *words, shim.url.rpartition(":")[2])
        assert "already in use" in error_line(used)
        wrong = await asyncio.to_thread(dpctl, *words, 0, env={"DPCTL_TOKEN": "another-token"})
        assert (wrong.returncode, "refuses this shim" in error_line(wrong)) == (2, True)

        shim.process.popen.send_signal(signal.SIGKILL)
        await until(lambda: not shim.process.family())
        assert not list(shim.process.folder.glob("dpmesh-shim-*"))


CELLS = st.sampled_from([OPEN_REQUESTS, cell_of(bytes(32)), cell_of(b"\xff" * 32), cell_of(digest("key"))])


@given(st.lists(st.tuples(st.integers(0, 2), CELLS, st.integers(1, 2**40)), max_size=10))
def test_shared_totals_are_those_of_a_lone_shim(changes):
    with cell_files(3) as files:
        lone, workers = Counters(), [SharedCounters(files, index) for index in range(3)]
        for sign in (1, -1):
            for index, cell, amount in changes:
                workers[index].add(cell, sign * amount)
                lone.add(cell, sign * amount)
                assert [counters.total(cell) for counters in workers] == 3 * [lone.total(cell)]
