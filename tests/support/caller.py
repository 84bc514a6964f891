"""The ways that users reach a mesh, wherever its parts run."""

import json
import ssl
from contextlib import asynccontextmanager
from copy import copy

import aiohttp
import grpc
import openai

import dpmesh
from dpmesh._net.credentials import Credentials
from dpmesh._net.transport import channel
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.waiting import until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
WEATHER_TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


class Caller:
    def __init__(self, url, client, http, sdk, channel):
        self.url, self.client, self.http, self.openai = url, client, http, sdk
        self.channel, self.stub = channel, InferenceStub(channel)
        self.headers = {}

    def with_headers(self, headers):
        other = copy(self)
        other.headers, other.openai = headers, self.openai.with_options(default_headers=headers)
        return other

    def post(self, path, **body):
        return self.http.post(self.url + path, json=body, headers=self.headers)

    async def json(self, path, **body):
        async with self.post(path, **body) as response:
            assert response.status == 200, await response.text()
            return await response.json()

    async def events(self, path, **body):
        """The data of each server-sent event."""
        async with self.post(path, stream=True, **body) as response:
            assert response.status == 200, await response.text()
            lines = (await response.text()).split("\n")
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [text if text == "[DONE]" else json.loads(text) for text in data]

    async def text(self, prompt, **sampling):
        return joined([response async for response in self.client.generate(prompt, **sampling)])

    async def loads(self):
        return [replica.load for replica in await self.client.replicas()]

    async def ready(self):
        return [r for r in await self.client.replicas() if r.state == fleet.REPLICA_STATE_READY]

    async def until_ready(self, count, **limit):
        async def reached():
            return len(await self.ready()) == count

        await until(reached, **limit)

    async def until_sequences(self, count):
        async def reached():
            return sum(load.running + load.waiting for load in await self.loads()) == count

        await until(reached)

    async def until_queued(self, count):
        async def reached():
            return sum(model.queued_requests for model in await self.client.status()) == count

        await until(reached)

    async def until_idle(self):
        async def idle():
            return all(
                (r.load.running, r.load.waiting, r.load.queued_tokens, r.utilization) == (0, 0, 0, 0)
                and r.load.free_blocks == r.info.capacity.total_blocks
                and r.load.seq_headroom == r.info.capacity.max_num_seqs
                for r in await self.client.replicas()
            )

        await until(idle)


@asynccontextmanager
async def calling(scheduler, url, grpc_address, credentials=None):
    credentials = credentials or Credentials()
    token, tls = credentials.token, credentials.tls
    context = ssl.create_default_context(cafile=tls.ca) if tls else True
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    async with (
        dpmesh.connect(scheduler, token=token, tls=tls) as client,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=context), headers=headers) as http,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=token or "none", max_retries=0) as sdk,
        channel(grpc_address, credentials)
        if token or tls
        else grpc.aio.insecure_channel(grpc_address) as grpc_channel,
    ):
        yield Caller(url, client, http, sdk, grpc_channel)


def joined(responses, index=0):
    return "".join(o.text for response in responses for o in response.outputs if o.index == index)
