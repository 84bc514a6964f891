"""What stays the same for the whole of a request: its id, and the weights that answer it."""

import pytest

from dpmesh import MeshError
from dpmesh.client._streams.leases import LeaseStream
from dpmesh.v1.error_pb2 import NO_REPLICA
from dpmesh.v1.inference_pb2 import GenerateRequest
from tests.support.caller import COMPLETIONS, joined
from tests.support.local import FAST
from tests.support.waiting import until

GREEDY = {"temperature": 0, "max_tokens": 300}


@pytest.fixture
def asks(monkeypatch):
    """The id and the weights of each request for a lease."""
    seen, take = [], LeaseStream.take

    def noting(self, request, *args):
        seen.append((request.request_id, request.weights))
        return take(self, request, *args)

    monkeypatch.setattr(LeaseStream, "take", noting)
    return seen


async def with_weights(mesh, weights, *flags):
    replica = await mesh.add_replica(*flags)
    replica.admission.info.weights = weights
    replica.admission.changed.set()

    async def reported():
        return (replica.id, weights) in [(r.info.id, r.info.weights) for r in await mesh.caller.ready()]

    await until(reported)
    return replica


async def test_the_scheduler_gets_the_id_that_the_caller_sees(mesh, asks):
    caller, shown = await mesh.start(*FAST), []
    for headers in ({}, {"x-request-id": "mine"}):
        async with caller.http.post(caller.url + COMPLETIONS, json={"prompt": "a"}, headers=headers) as reply:
            shown.append(reply.headers["x-request-id"])
            minted = (await reply.json())["id"].removeprefix("cmpl-")
    first, *_ = [response async for response in caller.stub.Generate(GenerateRequest(text="a"))]
    shown.append(first.request_id)
    assert [request_id for request_id, _ in asks] == [shown[0], f"{minted} mine", shown[2]]
    assert shown[1] == "mine"


@pytest.mark.slow
async def test_a_stream_continues_only_on_the_same_weights(mesh, asks):
    caller = await mesh.start(replicas=0)
    first = await with_weights(mesh, 7, "--sim-speed", 0.01)
    stream = caller.client.generate("Once", **GREEDY)
    responses = [await anext(stream)]
    other, same = await with_weights(mesh, 8, *FAST), await with_weights(mesh, 7, *FAST)
    await first.kill()
    responses += [response async for response in stream]
    assert [replica.admission.heartbeat().load.served for replica in (other, same)] == [0, 1]
    assert (asks[0][1], asks[-1][1]) == (0, 7)
    assert joined(responses) == await caller.text("Once", **GREEDY)


@pytest.mark.slow
async def test_a_stream_fails_clearly_when_only_other_weights_are_left(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.client._calls.retries.PATIENCE_S", 0.1)
    caller = await mesh.start(replicas=0)
    first = await with_weights(mesh, 7, "--sim-speed", 0.01)
    stream = caller.client.generate("Once", **GREEDY)
    await anext(stream)
    await with_weights(mesh, 8, *FAST)
    await first.kill()
    with pytest.raises(MeshError, match="weights") as failure:
        [response async for response in stream]
    assert failure.value.reason == NO_REPLICA
