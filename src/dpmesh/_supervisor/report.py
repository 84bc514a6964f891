"""The supervisor's stream to the scheduler: it reports what heartbeats cannot, and takes orders."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import grpc

from dpmesh._errors import MeshError
from dpmesh._lifecycle import CRASH_LOOP, DRAINING, FAILED, READY, STARTING, State
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.outbox import Outbox
from dpmesh._process.slot import CRASH_LOOP_EXITS, ORDERED_CAUSE
from dpmesh._requests import new_id
from dpmesh._supervisor.reconciler import Reconciler, Unit
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.v1 import fleet_pb2 as fleet
from dpmesh.v1 import operations_pb2 as pb
from dpmesh.v1.operations_pb2_grpc import OperationsStub

_INTERVAL_S = 1.0
_GATHER_S = 0.01
_FIRST_PLAN_LIMIT_S = 3.0
_Call: TypeAlias = "grpc.aio.StreamStreamCall[pb.SupervisorMessage, pb.SupervisorOrder]"


class Reporter:
    """The sender of a supervisor's reports, which also carries out the scheduler's orders."""

    def __init__(
        self, scheduler: SchedulerConnection, models: Sequence[Reconciler], save: Callable[[], bool] = bool
    ) -> None:
        """`save` writes the plans down, and returns whether it could. A report acknowledges them."""
        self._scheduler, self._save = scheduler, save
        self._id = new_id()
        self._models = {model.name: model for model in models}
        self.changed = asyncio.Event()

    async def run(self) -> None:
        timer = asyncio.get_running_loop().call_later(_FIRST_PLAN_LIMIT_S, self._go_ahead)
        try:
            await self._scheduler.keep_calling(
                lambda channel: OperationsStub(channel).Supervise(), self._use, lambda _: self._go_ahead()
            )
        finally:
            timer.cancel()
            # Failures stay, for whoever waits on them. The rest must stop holding requests in the queue.
            failed = [each for each in self._replicas() if each.state == FAILED]
            last = pb.SupervisorMessage(report=pb.SupervisorReport(supervisor_id=self._id, replicas=failed))
            with suppress(MeshError), self._scheduler.calling() as channel:
                async for _ in OperationsStub(channel).Supervise(iter([last]), timeout=_INTERVAL_S):
                    pass

    async def _use(self, call: _Call) -> None:
        outbox = Outbox(pb.SupervisorMessage)
        with suppress(OSError):  # from a log or a lock file, which may be there at the next try
            await first_of(_send(call, outbox), self._report(outbox), self._obey(call, outbox))

    def _go_ahead(self) -> None:
        """With no word from a scheduler, each model starts as it was given."""
        for model in self._models.values():
            model.may_start.set()

    async def _report(self, outbox: Outbox[pb.SupervisorMessage]) -> None:
        while True:
            await asyncio.sleep(_GATHER_S)  # in which a new unit finds out whether it has a place
            self.changed.clear()
            spares = {model: await model.launcher.spare() for model in self._models.values()}
            saved = self._save()
            models = [_model_report(model, spare, saved=saved) for model, spare in spares.items()]
            report = pb.SupervisorReport(supervisor_id=self._id, replicas=self._replicas(), models=models)
            outbox.alone().report.CopyFrom(report)
            await wait_up_to(self.changed, _INTERVAL_S)

    async def _obey(self, call: _Call, outbox: Outbox[pb.SupervisorMessage]) -> None:
        async for order in call:
            if model := self._models.get(order.plan.spec.name):
                model.follow(order.plan)
                self.changed.set()
                continue
            answer = outbox.alone().answer
            answer.id = order.id
            for unit in (unit for model in self._models.values() for unit in model.units):
                if order.restart.replica_id in unit.job.logs:
                    unit.slot.restart()
                elif log := unit.job.logs.get(order.read_log.replica_id):
                    offset = order.read_log.offset if order.read_log.HasField("offset") else None
                    answer.log.text, answer.log.next_offset = log.read(offset)

    def _replicas(self) -> list[fleet.ReplicaStatus]:
        return [
            fleet.ReplicaStatus(
                info=fleet.ReplicaInfo(
                    id=replica_id, host=unit.job.host, models=[name], engine=model.launcher.spec.engine
                ),
                state=_state(unit),
                restarts=unit.slot.restarts,
                has_started=unit.slot.state == READY,
                last_launch_loaded=unit.slot.last_launch_came_up,
                restart_ordered=unit.slot.cause == ORDERED_CAUSE,
                last_error=f"{unit.slot.cause}\n{unit.slot.last_lines}".strip(),
                waiting_for=unit.slot.waiting_for,
            )
            for name, model in self._models.items()
            for unit in model.units
            for replica_id in unit.job.logs
        ]


def _state(unit: Unit) -> State:
    if unit.leaving.is_set():
        return DRAINING
    looping = unit.slot.state == STARTING and unit.slot.exits_in_a_row >= CRASH_LOOP_EXITS
    # Only its own heartbeats may say that a replica is ready, and this shows while they are missing.
    return CRASH_LOOP if looping else STARTING if unit.slot.state == READY else unit.slot.state


def _model_report(model: Reconciler, spare: int, *, saved: bool = False) -> pb.ModelReport:
    report = pb.ModelReport(
        plan=model.plan,
        own=model.launcher.scaling,
        own_slo=model.own_slo,
        spare=0 if model.revision_error else spare,
        revision=model.revision,
        revision_error=model.revision_error,
        saved=saved,
    )
    for unit in model.units:
        report.units.add(
            id=unit.slot.name,
            replica_ids=unit.job.logs,
            revision=unit.revision,
            state=_state(unit),
            leaving=unit.leaving.is_set(),
            failure=unit.slot.cause if unit.slot.exits_in_a_row else "",
            waiting_for=unit.slot.waiting_for,
        )
    return report


async def _send(call: _Call, outbox: Outbox[pb.SupervisorMessage]) -> None:
    async for message in outbox:
        await call.write(message)
