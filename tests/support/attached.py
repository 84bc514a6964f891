"""Servers to attach, and meshes that have them attached."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from aiohttp import web

from dpmesh._config.engine import EngineSpec, ServerLimits
from dpmesh._errors import MeshError
from dpmesh._tasks import background
from dpmesh.replica._attachment import Attachment
from dpmesh.replica._engines.engine import Work
from dpmesh.replica._engines.sim.launch import open_engine
from dpmesh.replica._server import ReplicaSettings
from dpmesh.v1.replica_pb2 import HttpRequest
from tests.support.local import ANY_PORT, FAST, NO_TRACER
from tests.support.processes import THIS_BIN, Up, running
from tests.support.waiting import until


def metrics_page(values, blocks=1001, block_size=16):
    lines = [f'vllm:{name}{{engine="0",model_name="m"}} {value}' for name, value in values.items()]
    cache = f'vllm:cache_config_info{{block_size="{block_size}",num_gpu_blocks="{blocks}"}} 1.0'
    return "\n".join([*lines, cache, ""])


class MockServer:
    """The sim engine behind the routes of `vllm serve`. `answer`, if it is set, takes the POSTs instead."""

    def __init__(self, *flags, key=None, source="weights"):
        self.spec, self.key = EngineSpec("sim", source, "m", list(map(str, flags or FAST))), key
        self.port, self.answer, self.pages, self.requests = 0, None, {}, []
        self.readings = 0
        self.thawed = asyncio.Event()
        self.thawed.set()
        self._stack = AsyncExitStack()

    async def start(self):
        """On the same port, if it ran before."""
        self.engine = await self._stack.enter_async_context(open_engine(self.spec, lambda: None))
        self._counts = Counter()
        server = web.Server(self._handle, handler_cancellation=True)
        listening = await asyncio.get_running_loop().create_server(server, "127.0.0.1", self.port)
        self.port = listening.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

        async def cut():
            listening.close()
            for connection in server.connections:
                if connection.transport:
                    connection.transport.abort()
            await server.shutdown(1)

        self._stack.push_async_callback(cut)
        return self

    async def kill(self):
        await self._stack.aclose()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.kill()

    async def _handle(self, request):
        await self.thawed.wait()
        guarded = self.key and request.path.startswith("/v1")
        if guarded and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path in self.pages:
            return web.Response(**self.pages[request.path])
        if request.path == "/health":
            return web.Response()
        if request.path == "/v1/models":
            return web.json_response(
                {"data": [{"id": "m", "root": self.spec.model, "max_model_len": 131_072}]}
            )
        if request.path == "/metrics":
            return web.Response(text=self._metrics())
        body = await request.content.read()
        self.requests.append(request)
        return await (self.answer or self._generate)(request, body)

    def _metrics(self):
        self.readings += 1
        load, capacity = self.engine.load(), self.engine.capacity
        values = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            "kv_cache_usage_perc": 1 - load.free_blocks / capacity.total_blocks,
            "iteration_tokens_total_count": load.steps,
            "generation_tokens_total": load.decoded_tokens,
            **self._counts,
        }
        return metrics_page(values, capacity.total_blocks + 1, capacity.kv_tokens // capacity.total_blocks)

    async def _generate(self, request, body):
        def first_token(prompt_tokens, cached_tokens):
            self._counts["time_to_first_token_seconds_count"] += 1
            self._counts.update(prompt_tokens_total=prompt_tokens, prompt_tokens_cached_total=cached_tokens)

        response, parts = web.StreamResponse(), asyncio.Queue()

        class Reply:
            def start(self, status, content_type, headers=()):
                response.headers["content-type"] = content_type

            def write(self, body, *, last):
                parts.put_nowait(body)

        work = Work(request.headers.get("x-request-id", ""), {}, on_first_token=first_token)
        async with background(
            self.engine.http(HttpRequest(path=request.path, body=body), work, Reply())
        ) as task:
            task.add_done_callback(lambda _: parts.put_nowait(None))
            while part := await parts.get():
                await response.prepare(request)
                await response.write(part)
            if isinstance(error := task.exception(), MeshError):
                return web.json_response({"error": {"message": error.message, "code": 400}}, status=400)
        return response


@asynccontextmanager
async def attaching(mesh, server, replica_id="a", *, key=None, ready=True, **limits):
    """Attaches the server to a LocalMesh, and gives the task that keeps it there."""
    settings = ReplicaSettings(
        EngineSpec("attached", server.url), mesh.scheduler, ANY_PORT, None, replica_id, mesh.credentials
    )

    async def joined():
        return task.done() or replica_id in [replica.info.id for replica in await mesh.caller.ready()]

    async with background(
        Attachment(server.url, key, ServerLimits(**limits), settings).run(NO_TRACER)
    ) as task:
        if ready:
            await until(joined)
        yield task


@contextmanager
def attached_mesh(urls, *flags, env=None):
    """A scheduler, a shim and `dpctl attach`, as processes. It gives the last, with the addresses of all."""
    dpctl, any_ports = THIS_BIN / "dpctl", ("--port", 0, "--grpc-port", 0)
    with running(dpctl, "scheduler", "--listen", "127.0.0.1:0") as scheduler:
        address = scheduler.expect(r"listening on (\S+)")[1]
        with (
            running(dpctl, "shim", "--scheduler", address, *any_ports) as shim,
            running(dpctl, "attach", *urls, "--scheduler", address, *flags, env=env, kind=Up) as up,
        ):
            up.scheduler = address
            up.url, up.grpc = shim.expect(r"listening on (\S+), and for gRPC on (\S+)").groups()
            waited = up.dpctl("wait", "--ready", len(urls))
            assert waited.returncode == 0, waited.stderr
            yield up
