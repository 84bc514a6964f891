"""Requests for the scenarios in virtual time."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from dpmesh import MeshError
from dpmesh.client._calls.call import calling
from dpmesh.client._calls.starts import generate_start
from dpmesh.v1.fleet_pb2 import REPLICA_STATE_READY
from dpmesh.v1.inference_pb2 import GenerateRequest


@dataclass
class Answer:
    sent_at: float
    ended_at: float = 0.0
    error: MeshError | None = None
    leased: bool = False  # by a scheduler

    @property
    def took_s(self):
        return self.ended_at - self.sent_at


def now():
    return asyncio.get_running_loop().time()


def ask(world, host, *, tokens=2, model="m", prompt="Once", **options):
    async def call(client):
        answer = Answer(now())
        start = generate_start(GenerateRequest(text=prompt, model=model, sampling={"max_tokens": tokens}), {})
        try:
            async with calling(client._router, model, start, 600, **options) as parts:
                assert len([part async for part in parts]) == tokens
        except MeshError as error:
            answer.error = error
        answer.ended_at, answer.leased = now(), bool(start.lease.id)
        return answer

    return world.run_on(host, call)


@asynccontextmanager
async def steady(world, *hosts):
    """Ten requests a second from each host, for the block. The list is filled when all have ended."""
    tasks, answers = [], []

    async def send():
        while True:
            tasks.extend(ask(world, host) for host in hosts)
            await asyncio.sleep(0.1)

    sending = asyncio.create_task(send())
    yield answers
    sending.cancel()
    answers += await asyncio.gather(*tasks)


def errors(answers):
    return {str(answer.error) for answer in answers if answer.error}


async def serving(world, replicas):
    """Adds a client, and returns its host once the mesh has settled with so many ready replicas."""
    host = world.add_client()
    await world.run_on(host, lambda client: client._router.open())
    async with asyncio.timeout(60):
        while await ready(world, host) != replicas:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    await asyncio.sleep(4)
    return host


async def ready(world, host):
    with suppress(MeshError):
        found = await world.run_on(host, lambda client: client.replicas())
        return sum(replica.state == REPLICA_STATE_READY for replica in found)
    return None
