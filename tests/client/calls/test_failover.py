"""Streams that outlive their replica, and requests that must not outlive too many."""

import asyncio
import json
import random

import grpc
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpmesh
from dpmesh import MeshError
from dpmesh._tasks import cancel_and_wait
from dpmesh.client._calls.retries import Retries, Setback
from dpmesh.scheduler._core import Core
from dpmesh.v1 import error_pb2 as reasons
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1.inference_pb2 import GenerateRequest
from dpmesh.v1.inference_pb2_grpc import InferenceStub
from tests.support.caller import CHAT, COMPLETIONS, HELLO, joined
from tests.support.local import FAST
from tests.support.scripted import ScriptedEngine
from tests.support.waiting import until

GREEDY = {"temperature": 0, "max_tokens": 300}
PACED = ("--sim-speed", 3)


async def replace_the_busy_replica(mesh, *flags):
    busy = await until(lambda: [r for r in mesh.replicas if not r.task.done() and r.engine.load().running])
    await mesh.add_replica(*flags)
    await busy[0].kill()


async def lines_across_a_death(mesh, path, after, **body):
    """The events of a stream whose replica is killed once `after` have been read."""
    async with mesh.caller.post(path, stream=True, **body) as response:
        lines = [await response.content.readuntil(b"\n\n") for _ in range(after)]
        await replace_the_busy_replica(mesh, *FAST)
        lines += (await response.content.read()).split(b"\n\n")[:-1]
    data = [line.strip().rpartition(b"data: ")[2] for line in lines]
    return [json.loads(text) if text != b"[DONE]" else "[DONE]" for text in data]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_an_openai_stream_continues_with_the_same_id_time_text_and_usage(mesh, path, monkeypatch):
    caller = await mesh.start("--sim-speed", 0.5)
    clock = iter(range(10**9, 2 * 10**9, 100))
    monkeypatch.setattr(
        "dpmesh.replica._engines.sim.openai.time", type("Time", (), {"time": lambda: next(clock)})
    )
    body = {"messages": HELLO, "prompt": "Once", "stream_options": {"include_usage": True}, **GREEDY}
    *broken, done = await lines_across_a_death(mesh, path, 5, **body)
    *unbroken, _ = await caller.events(path, **body)
    assert done == "[DONE]"
    assert len({(event["id"], event["created"]) for event in broken}) == 1
    assert [event["choices"] for event in broken] == [event["choices"] for event in unbroken]
    assert broken[-1]["usage"]["total_tokens"] == unbroken[-1]["usage"]["total_tokens"]


@pytest.mark.slow
async def test_a_typed_stream_survives_more_deaths_than_the_budget_while_it_advances(mesh):
    caller = await mesh.start("--sim-speed", 0.2)
    stream, responses = caller.client.generate("Once", **GREEDY), []
    for last in [False] * 7 + [True]:
        sent = mesh.replicas[-1].engine.load().steps
        while mesh.replicas[-1].engine.load().steps < sent + 3:
            responses.append(await anext(stream))
        await replace_the_busy_replica(mesh, *(FAST if last else ("--sim-speed", 0.2)))
    responses += [response async for response in stream]
    assert joined(responses) == await caller.text("Once", **GREEDY)
    assert (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens) == (1, 300)


async def test_a_stop_string_that_spans_the_death_still_stops(mesh):
    caller = await mesh.start(*FAST)
    whole = await caller.text("Once", **GREEDY)
    await mesh.replicas[0].kill()
    await mesh.add_replica("--sim-speed", 0.5)
    stop = whole[30:-30]  # it is withheld for nearly the whole answer
    events = await lines_across_a_death(mesh, COMPLETIONS, 15, model="m", prompt="Once", stop=stop, **GREEDY)
    assert "".join(event["choices"][0]["text"] for event in events[:-1]) == whole[:30]
    assert events[-2]["choices"][0]["finish_reason"] == "stop"


async def test_a_stream_that_cannot_continue_faithfully_makes_the_sdk_raise(mesh):
    async def answer(request, reply):
        reply.journal.begin(faithful=False)
        reply.start(200, "text/event-stream")
        reply.write(b'data: {"choices": []}\n\n', last=False)
        await asyncio.Future()

    caller = await mesh.start(replicas=0)
    first = await mesh.add_replica(open_engine=ScriptedEngine(answer).open)
    chunks = await caller.openai.chat.completions.create(model="m", messages=HELLO, stream=True)
    await anext(chunks)
    await mesh.add_replica(open_engine=ScriptedEngine(answer).open)
    await first.kill()
    with pytest.raises(openai.APIError, match="cannot be continued"):
        [chunk async for chunk in chunks]


@pytest.mark.slow
async def test_a_frozen_engine_is_given_up_while_its_heartbeats_and_new_requests_continue(mesh):
    caller = await mesh.start(replicas=0)
    frozen = await mesh.add_replica("--sim-freeze-on", "ice", "--sim-speed", 0.05, stall_timeout_s=1)
    stream = caller.client.generate("Once", **GREEDY)
    responses = [await anext(stream) for _ in range(3)]
    await mesh.add_replica(*FAST)
    async with grpc.aio.insecure_channel(frozen.address) as channel:
        ice, others = InferenceStub(channel).Generate(GenerateRequest(text="ice")), []
        await until(lambda: frozen.engine._frozen)
        ice.cancel()
    while not frozen.task.done():
        others.append(asyncio.create_task(caller.text("more", max_tokens=2)))
        await asyncio.wait([frozen.task], timeout=0.1)
    assert "froze" in frozen.task.result()
    assert joined(responses + [r async for r in stream]) == await caller.text("Once", **GREEDY)
    assert all(await asyncio.gather(*others))


@pytest.mark.slow
async def test_a_poison_request_costs_three_engines_and_then_none(mesh):
    caller = await mesh.start("--sim-crash-on", "boom", *PACED, replicas=4)
    innocents = [asyncio.create_task(caller.text(f"fine {i}", **GREEDY)) for i in range(50)]
    await caller.until_sequences(50)
    with pytest.raises(openai.BadRequestError, match="crashed or froze") as failure:
        await caller.openai.completions.create(model="m", prompt="boom")
    assert failure.value.request_id in failure.value.message
    assert all(await asyncio.gather(*innocents))
    for _ in range(3):
        with pytest.raises(openai.BadRequestError):
            await caller.openai.completions.create(model="m", prompt="boom")
    assert sum(replica.admission.suspects is not None for replica in mesh.replicas) <= 3


async def test_where_the_blame_is_clear_it_costs_two_and_other_clients_are_told(mesh):
    await mesh.start("--sim-crash-on", "boom", replicas=3)
    for _ in range(2):
        async with dpmesh.connect(str(mesh.scheduler)) as client:
            with pytest.raises(MeshError) as failure:
                await anext(client.generate("boom"))
        assert (failure.value.reason, failure.value.retryable) == (reasons.QUARANTINED, False)
        assert sum(replica.admission.suspects is not None for replica in mesh.replicas) == 2


async def test_a_health_check_that_meets_dying_engines_is_not_quarantined(mesh):
    async def dies(request, reply):
        raise MeshError(reasons.REPLICA_LOST, "the engine died")

    async def answers(request, reply):
        reply.start(200, "")
        reply.write(b"", last=True)

    caller = await mesh.start(replicas=0)
    for _ in range(3):
        await mesh.add_replica(open_engine=ScriptedEngine(dies).open)
    asking = asyncio.ensure_future(caller.http.get(f"{caller.url}/health_generate"))
    await until(lambda: asking.done() or all(replica.admission.suspects for replica in mesh.replicas))
    await mesh.add_replica(open_engine=ScriptedEngine(answers).open)
    assert (await asking).status == 200


@pytest.mark.slow
async def test_bystanders_of_two_crashes_are_cleared_and_then_run_side_by_side(mesh):
    caller = await mesh.start("--sim-crash-on", "boom")
    streams = [caller.client.generate(f"fine {i}", max_tokens=100_000) for i in range(6)]
    for stream in streams:
        await anext(stream)
    readers = [asyncio.create_task(read_for_ever(stream)) for stream in streams]
    for poison in ("boom", "boom again"):
        await caller.until_sequences(6)
        doomed, spare = mesh.replicas[-1], await mesh.add_replica("--sim-crash-on", "boom")
        async with grpc.aio.insecure_channel(doomed.address) as channel:
            await InferenceStub(channel).Generate(GenerateRequest(text=poison)).code()
        await doomed.task
    await until(lambda: spare.engine.load().running == 6)
    assert not any(reader.done() for reader in readers)
    await cancel_and_wait(*readers)


async def read_for_ever(stream):
    async for _ in stream:
        pass


async def test_bad_requests_blame_no_replica_and_a_failing_one_is_ejected_until_it_works(mesh):
    async def answer(request, reply):
        status = 400 if b"bad" in request.body else 500 if flaky.broken else 200
        failures.extend([request] * (status == 500))
        reply.start(status, "application/json")
        reply.write(b"{}", last=True)

    caller = await mesh.start(*FAST, policy="round-robin")  # which never learns to avoid it
    flaky, failures, rng = ScriptedEngine(answer), [], random.Random(0)
    await mesh.add_replica(open_engine=flaky.open)

    async def ask(prompt, **fields):
        async with caller.post(COMPLETIONS, prompt=prompt, **fields) as response:
            return response.status

    assert set(await asyncio.gather(*(ask("bad", top_p=0) for _ in range(200)))) == {400}
    assert len(await caller.ready()) == 2
    flaky.broken = True
    while not mesh.replicas[1].admission.failing.is_set():
        assert await ask("bad", top_p=0) == 400
        assert set(await asyncio.gather(*(ask(f"good {rng.random()}") for _ in range(2)))) == {200}
    assert len(failures) <= 5
    await caller.until_ready(1)
    flaky.broken = False
    await caller.until_ready(2)


async def test_one_request_that_fails_again_and_again_does_not_eject_a_replica(mesh):
    async def answer(request, reply):
        reply.start(500, "application/json")
        reply.write(b'{"error": "odd"}', last=True)

    caller, engine = await mesh.start(replicas=0), ScriptedEngine(answer)
    await mesh.add_replica(open_engine=engine.open)
    for _ in range(5):
        async with caller.post(COMPLETIONS, prompt="odd") as response:
            assert response.status == 500
            assert "odd" in await response.text()
    assert (len(engine.requests), mesh.replicas[0].admission.ejections) == (10, 0)


async def test_a_replica_that_passes_its_probe_but_fails_every_stream_is_given_up(mesh, monkeypatch):
    async def answer(request, reply):
        reply.start(200, "text/event-stream")
        reply.write(b'data: {"error": {"message": "", "code": 500}}\n\n', last=False)
        reply.write(b"data: [DONE]\n\n", last=True)

    monkeypatch.setattr("dpmesh.replica._control.health._RETRY_PROBE_INTERVAL_S", 0.001)
    caller = await mesh.start(*FAST, policy="round-robin")
    failing = await mesh.add_replica(open_engine=ScriptedEngine(answer).open)
    while not failing.task.done():
        asks = (caller.events(COMPLETIONS, prompt=str(random.random()), max_tokens=1) for _ in range(2))
        assert all("choices" in events[0] for events in await asyncio.gather(*asks))
    assert "keeps failing requests" in failing.task.result()


@pytest.mark.slow
async def test_calls_on_a_replica_whose_python_hangs_end_when_it_is_evicted(mesh, monkeypatch):
    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.SILENCE_LIMIT_S", 2)
    monkeypatch.setattr("dpmesh.scheduler._rpc.operations.EVICTION_S", 0)
    caller = await mesh.start("--sim-freeze-on", "Once")
    answer = asyncio.create_task(caller.text("Once", max_tokens=3))
    await caller.until_sequences(1)
    await mesh.add_replica(*FAST)
    hear = Core.heartbeat
    monkeypatch.setattr(
        Core, "heartbeat", lambda core, name, *args: [] if name == "r0" else hear(core, name, *args)
    )
    assert await answer


async def test_a_replica_that_cannot_be_dialled_is_unreachable_and_gets_nothing(mesh, unused_tcp_port):
    caller = await mesh.start(*FAST)
    wrong = mesh.scheduler._replace(port=unused_tcp_port)
    await mesh.add_replica(advertise=wrong, ready=False)

    async def shown():
        return [
            r.info.address
            for r in await caller.client.replicas()
            if r.state == fleet.REPLICA_STATE_UNREACHABLE
        ]

    assert await until(shown) == [str(wrong)]
    assert all(await asyncio.gather(*(caller.text("Once", max_tokens=1) for _ in range(10))))
    assert mesh.replicas[0].admission.heartbeat().load.served == 10


@given(st.lists(st.sampled_from([*Setback, None]), max_size=40))
def test_no_order_of_setbacks_lets_a_request_kill_more_than_three_engines(events):
    retries, deaths = Retries(), 0
    for event in events:
        if event is None:
            retries.progressed()
            continue
        deaths += event in (Setback.DEATH_ALONE, Setback.DEATH_AMONG_OTHERS)
        if retries.pause_after(event) is None:
            break
    assert deaths <= 3
    assert not retries.convicted or (deaths >= 2 and event is Setback.DEATH_ALONE)
