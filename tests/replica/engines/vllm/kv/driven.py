"""One vLLM engine with no replica around it, so that a test can plan each fetch itself."""

import asyncio
import json
import re
import signal
import sys
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from dpmesh.replica._engines.engine import EngineSpec, Work
from dpmesh.replica._engines.journal import Journal
from dpmesh.replica._engines.vllm.launch import open_engine
from dpmesh.v1 import replica_pb2
from dpmesh.v1.lease_pb2 import KvFetch


class Served:
    """This half runs in vLLM's environment. A POST to /NAME calls that method, or else the engine's."""

    def __init__(self, engine):
        self.engine, self.held, self.adapter = engine, {}, None

    async def call(self, request):
        name = request.match_info["name"]
        method = getattr(self, name, None) or getattr(self.engine, name)
        return web.json_response(await method(**await request.json()))

    async def state(self):
        self.held |= self.engine.take_holdings()
        capacity, load = self.engine.capacity, self.engine.load()
        return {
            **{name: getattr(capacity, name) for name in ("host_kv_tokens", "kv_address", "kv_format")},
            "follows_cache": self.engine.follows_cache,
            "held": list(self.held.items()),
            "used_blocks": capacity.total_blocks - load.free_blocks,
            "sequences": load.running + load.waiting,
        }

    async def route(self, path, body=None, query="", holding_id=0, fetch=None, earlier=()):
        journal = Journal(replica_pb2.Journal(token_ids=earlier, delta_sizes=[len(earlier)] * bool(earlier)))
        work = Work("r", {}, journal=journal, holding_id=holding_id, fetch=fetch and KvFetch(**fetch))
        seen, pieces = {}, []

        def first_token(_prompt_tokens, cached_tokens):
            self.held |= self.engine.take_holdings()
            seen.update(
                cached=cached_tokens, held_at_first=self.held.get(holding_id), **work.fetched._asdict()
            )

        work.on_first_token = first_token
        reply = SimpleNamespace(
            start=lambda status, *_: seen.update(status=status), write=lambda data, last: pieces.append(data)
        )
        request = replica_pb2.HttpRequest(path=path, query=query.encode(), content_type="application/json")
        request.body = json.dumps(body).encode() if body else b""
        await self.engine.http(request, work, reply)
        return seen | {"text": b"".join(pieces).decode()}

    async def subscribe(self, endpoint):
        import zmq

        self.events = zmq.Context.instance().socket(zmq.SUB)
        self.events.subscribe("")
        self.events.connect(endpoint)

    async def published(self):
        """The kinds of KV event that vLLM has sent to a subscriber."""
        import msgspec

        kinds = set()
        while self.events.poll(0):
            batch = msgspec.msgpack.decode(self.events.recv_multipart()[-1])
            kinds |= {f"{event['type']} {event['medium']}" for event in batch[1]}
        return sorted(kinds)

    async def put_adapter(self, source):
        if self.adapter:
            self.adapter.withdraw()
            await self.adapter.unload()
        self.adapter = await self.engine.load_adapter("tuned", source)
        self.adapter.serve()


async def serve(gib, model, *flags):
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stopped.set)
    async with open_engine(EngineSpec("vllm", model, "m", flags, float(gib)), lambda: None) as engine:
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/{name}", Served(engine).call)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(f"driven on port {runner.addresses[0][1]}.", flush=True)
        await stopped.wait()


class Driven:
    """The test's half."""

    def __init__(self, process, limit_s):
        self.process = process
        self.url = f"http://127.0.0.1:{process.expect(r'driven on port ([0-9]+)[.]', limit_s)[1]}"
        self.core, *_ = [each for each in process.family() if "EngineCore" in " ".join(each.cmdline())]

    async def call(self, name, **options):
        async with aiohttp.request("POST", f"{self.url}/{name}", json=options) as response:
            return await response.json()

    async def state(self):
        return SimpleNamespace(**await self.call("state"))

    async def held(self, holding_id):
        return dict((await self.state()).held).get(holding_id)

    async def ask(self, prompt, tokens=4, peer=None, skip_host=False, holding_id=0, earlier=(), **fields):
        body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, **fields}
        fetch = {"peer_address": peer or "", "skip_host": skip_host}
        options = {"holding_id": holding_id, "fetch": fetch, "earlier": earlier}
        seen = SimpleNamespace(**await self.call("route", path="/v1/completions", body=body, **options))
        assert seen.status == 200, seen.text
        seen.tokens = json.loads(seen.text)["choices"][0]["token_ids"]
        return seen

    async def worker(self, method, *args):
        seen = await self.call("route", path="/collective_rpc", body={"method": method, "args": args})
        assert seen["status"] == 200, seen["text"]
        return json.loads(seen["text"])["results"][0]

    async def metric(self, pattern):
        """The sum of those of vLLM's own series that begin so."""
        text = (await self.call("route", path="/metrics"))["text"]
        values = re.findall(rf"^vllm:{pattern}.* (\S+)$", text, re.M)
        assert values, f"vLLM has no metric {pattern}"
        return sum(map(float, values))


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
