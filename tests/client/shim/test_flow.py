"""Many streams at once through one shim, and readers that fall behind."""

import asyncio
import gc
import resource
import socket

import psutil
import pytest

from bench.overhead import wire
from dpmesh._net.credentials import Credentials
from dpmesh._net.gate import Gate, digest
from dpmesh.client._calls.call import Call
from dpmesh.client._streams import link
from dpmesh.v1.operations_pb2 import ApiKey, ShimDrainRequest
from dpmesh.v1.operations_pb2_grpc import ShimStub
from tests.support.caller import COMPLETIONS
from tests.support.processes import THIS_BIN, dpctl, running
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

EVENT = b"data: {}\n\n"


def held_at(barrier):
    async def answer(request, reply):
        reply.start(200, "text/event-stream")
        reply.write(EVENT, last=False)
        await barrier.wait()
        reply.write(EVENT, last=True)

    engine = ScriptedEngine(answer)
    engine.capacity.max_num_seqs, engine.capacity.max_num_batched_tokens = 4096, 1 << 20
    return engine


@pytest.fixture
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
@pytest.mark.usefixtures("many_files")
async def test_3000_streams_fit_in_250_mb_despite_a_soft_limit_of_1024_files(mesh):
    barrier, counts = asyncio.Event(), wire.Counts()
    await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=held_at(barrier).open, stall_timeout_s=900)
    words = ["shim", "--port", 0, "--grpc-port", 0, "--scheduler", mesh.scheduler]
    limited = ["sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh", THIS_BIN / "dpctl"]
    with running(*limited, *words, env={"PROMETHEUS_MULTIPROC_DIR": "/set/for/vllm"}) as shim:
        url = (await asyncio.to_thread(shim.expect, r"listening on (\S+),"))[1]
        connections = [await wire.Connection.open(url, counts) for _ in range(3000)]
        try:
            answers = asyncio.gather(
                *(c.ask(wire.chat("none", "Hello", 2, stream=True)) for c in connections)
            )
            await until(lambda: counts.events == 3000 or answers.done(), limit_s=300)
            assert psutil.Process(shim.popen.pid).memory_info().rss < 250e6
            listed = await asyncio.to_thread(dpctl, "replicas", "list", "--scheduler", mesh.scheduler)
            assert "ready" in listed.stdout
            barrier.set()
            await answers
            assert (counts.events, counts.answers) == (6000, 3000)
        finally:
            for connection in connections:
                connection.transport.abort()


async def test_a_keys_limit_holds_on_the_third_wave_of_overload(mesh):
    barrier = asyncio.Event()
    await mesh.start(
        replicas=0, gate=Gate(Credentials("token"), [ApiKey(digest=digest("key"), max_requests=5)])
    )
    await mesh.add_replica(open_engine=held_at(barrier).open)
    async with mesh.calling("key") as caller:
        for _ in range(3):
            barrier.clear()
            wave = await asyncio.gather(*(caller.post(COMPLETIONS, prompt="a") for _ in range(20)))
            assert sorted(response.status for response in wave) == [200] * 5 + [429] * 15
            barrier.set()
            for response in wave:
                await response.read()


class Flood:
    """Answers "flood" with numbered events of 4 kB until it is stopped, and anything else at once."""

    def __init__(self, events):
        self.engine = ScriptedEngine(self._answer)
        self.may_end = asyncio.Event()
        self.events, self.sent, self.ended = events, 0, False

    @staticmethod
    def event(number):
        return b"data: %4096d\n\n" % number

    async def _answer(self, request, reply):
        reply.start(200, "text/event-stream")
        if b"flood" not in request.body:
            return reply.write(EVENT, last=True)
        try:
            for self.sent in range(1, self.events + 1):  # noqa: B020
                if self.sent == self.events:
                    await self.may_end.wait()
                reply.write(self.event(self.sent), last=self.sent == self.events)
                await asyncio.sleep(0.001 if self.sent % 20 == 0 else 0)
        finally:
            self.ended = True


async def ask_and_stall(mesh, version="1.1"):
    """Returns a function that reads the whole body at last."""
    caller, loop = socket.socket(), asyncio.get_running_loop()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    caller.setblocking(False)
    await loop.sock_connect(caller, tuple(mesh.shim.http))
    request = wire.post("none", COMPLETIONS, prompt="flood")
    await loop.sock_sendall(
        caller, request.replace(b"1.1\r\n", b"%b\r\nConnection: close\r\n" % version.encode())
    )

    async def read():
        reader, writer = await asyncio.open_connection(sock=caller)
        try:
            if b"chunked" not in await reader.readuntil(b"\r\n\r\n"):
                return await reader.read()
            chunks = []
            while size := int(await reader.readline(), 16):
                chunks.append((await reader.readexactly(size + 2))[:-2])
            return b"".join(chunks)
        finally:
            writer.close()

    return read


@pytest.mark.parametrize("version", ["1.1", "1.0"])
async def test_a_reader_that_falls_behind_holds_up_nobody_and_gets_every_byte_in_order(mesh, version):
    flood = Flood(3000)  # more than the sockets hold, and less than the limit
    await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=flood.engine.open)
    read = await ask_and_stall(mesh, version)
    await until(lambda: flood.sent == flood.events)
    assert await mesh.caller.events(COMPLETIONS, prompt="another") == [{}]
    flood.may_end.set()
    assert await read() == b"".join(map(flood.event, range(1, 3001)))


@pytest.mark.parametrize("limit", ["UNREAD_LIMIT_BYTES", "ALL_UNREAD_LIMIT_BYTES"])
async def test_a_reader_that_stalls_is_cut_off_at_either_limit(mesh, monkeypatch, limit):
    monkeypatch.setattr(link, "UNREAD_LIMIT_BYTES", 1 << 40)
    monkeypatch.setattr(link, limit, 1 << 20)
    before = link._all_unread.size_bytes
    flood = Flood(50_000)
    await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=flood.engine.open)
    read = await ask_and_stall(mesh)
    await until(lambda: flood.ended)
    assert link._all_unread.size_bytes <= before
    whole, _, error = (await read()).partition(b"event: error")
    assert whole == b"".join(map(flood.event, range(1, whole.count(b"data") + 1)))
    assert b"reader_too_slow" in error


async def test_a_large_unstreamed_answer_counts_as_open_until_it_is_read(mesh):
    async def answer(request, reply):
        reply.start(200, "application/json")
        reply.write(bytes(32 << 20), last=True)

    caller = await mesh.start(replicas=0)
    await mesh.add_replica(open_engine=ScriptedEngine(answer).open)
    async with caller.post(COMPLETIONS, prompt="a") as response:
        assert (await ShimStub(caller.channel).Drain(ShimDrainRequest())).open_requests == 1
        assert len(await response.read()) == 32 << 20


@pytest.mark.slow
async def test_a_failed_request_frees_its_body_without_the_collector(mesh):
    def calls():
        return sum(type(found) is Call for found in gc.get_objects())

    caller = await mesh.start("--max-num-seqs", 1, max_queue=0)
    gc.collect()
    gc.disable()
    try:
        before, endless = calls(), {"prompt": "a", "max_tokens": 100_000, "stream": True}
        async with caller.post(COMPLETIONS, **endless) as lost:
            for body, status in [({"model": "none"}, 404), ({}, 429)]:
                async with caller.post(COMPLETIONS, **endless, **body) as refused:
                    assert refused.status == status
            assert calls() == before + 1
            await mesh.replicas[0].kill()
            assert b"event: error" in await lost.read()
        await until(lambda: calls() == before)
    finally:
        gc.enable()
