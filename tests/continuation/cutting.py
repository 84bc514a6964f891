"""Cuts answers at chosen points, in the client that carries them, and compares them with unbroken ones."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from contextvars import ContextVar
from unittest.mock import patch

import pytest
from opentelemetry import metrics

from dpmesh import MeshError
from dpmesh._net.address import Address
from dpmesh._net.gate import Gate
from dpmesh.client._shim.server import Addresses, serve_shim
from dpmesh.client._streams.link import Attempt
from dpmesh.v1.error_pb2 import REPLICA_LOST
from dpmesh.v1.lease_pb2 import MOVE_REASON_DRAIN
from tests.continuation.shapes import LONG_SHAPES, SHAPES, answer, check_schema
from tests.support.caller import calling
from tests.support.local import ANY_PORT, NO_TRACER

# For the engines that `make test` starts anyway.
FEW_SHAPES = ["json_schema", "seed and frequency penalty", "prompt list, n=2", "responses with a tool"]
_HEADER = b"x-cuts"
_typed_plan = ContextVar("plan", default=None)


class Plan:
    """Cuts a request after so many events of each attempt. For an unstreamed one, events are checkpoints."""

    def __init__(self, how, *after):
        self.how, self.after = how, after
        self.continued = 0  # attempts that began with an earlier one's tokens
        self.attempts = Counter()  # for each slice of the request


class Cutter:
    def __init__(self, scheduler, shim):
        self._where = scheduler, f"http://{shim.http}", str(shim.grpc)
        self.plans = {}

    def calling(self):
        return calling(*self._where)

    async def answer(self, caller, shape, plan):
        self.plans[key := str(id(plan))] = plan
        _typed_plan.set(plan)
        return await answer(caller.with_headers({_HEADER.decode(): key}), shape)

    def begin(self, attempt, start):
        keys = [header.value.decode() for header in start.http.headers if header.name == _HEADER]
        attempt.events_left = None
        if plan := self.plans[keys[0]] if keys else _typed_plan.get() if start.HasField("generate") else None:
            plan.continued += bool(start.journal.token_ids)
            if (number := plan.attempts[id(start)]) < len(plan.after):
                attempt.events_left, attempt.how = plan.after[number], plan.how
            plan.attempts[id(start)] += 1

    @staticmethod
    def after_event(attempt):
        if attempt.events_left is not None:
            attempt.events_left -= 1
            if attempt.events_left == 0 and attempt.how == "move":
                attempt.on_advice(MOVE_REASON_DRAIN)
            elif attempt.events_left == 0:
                attempt.abort(MeshError(REPLICA_LOST, "the test cut it"))


@asynccontextmanager
async def cutting(scheduler):
    """Runs a shim in this process, in front of a mesh that runs anywhere."""
    begin, receive = Attempt.__init__, Attempt.receive

    def begin_with_plan(attempt, link, start):
        begin(attempt, link, start)
        cutter.begin(attempt, start)

    def receive_and_cut(attempt, event):
        if not (is_last := receive(attempt, event)):
            cutter.after_event(attempt)
        return is_last

    host, _, port = str(scheduler).rpartition(":")
    ports, meter = Addresses(ANY_PORT, ANY_PORT), metrics.NoOpMeter("tests")
    async with serve_shim(
        ports, Address(host, int(port)), Gate(), NO_TRACER, meter, drain_limit_s=0.1
    ) as shim:
        cutter = Cutter(str(scheduler), shim)
        with patch.multiple(Attempt, __init__=begin_with_plan, receive=receive_and_cut):
            yield cutter


def approximately(value):
    """Log-probabilities differ in their last digits with the batch that they were computed in."""
    if isinstance(value, dict):
        return {name: approximately(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


async def check_cuts(scheduler, shape, points, hows=("kill", "move")):
    """Each point is the events before a first cut, and then those before a second. A shape may be a name."""
    shape = (SHAPES | LONG_SHAPES)[shape] if isinstance(shape, str) else shape
    plans = [Plan(how, *after) for how in hows for after in (points if shape.streams else [(1,), (1, 1)])]
    async with cutting(scheduler) as cutter, cutter.calling() as caller:
        unbroken = await answer(caller, shape)
        broken = await asyncio.gather(*(cutter.answer(caller, shape, plan) for plan in plans))
    for plan, final in zip(plans, broken, strict=True):
        assert final == approximately(unbroken), f"{plan.how} after {plan.after} events"
    for how in hows:
        assert max(plan.continued for plan in plans if plan.how == how) >= 1 + shape.streams, how
    return not shape.schema or check_schema(shape, unbroken)
