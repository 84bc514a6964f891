"""Keeps a replica's LoRA adapters as the mesh wants them, and remembers them for the next scheduler."""

import asyncio
import logging
from collections.abc import Callable

from dpmesh._errors import one_line
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.relay import relay
from dpmesh._tasks import first_of, wait_up_to
from dpmesh.replica._engines.engine import AdapterError, Engine, LoadedAdapter
from dpmesh.replica._serving.admission import Admission
from dpmesh.v1 import adapters_pb2 as pb
from dpmesh.v1.adapters_pb2_grpc import AdaptersStub
from dpmesh.v1.spec_pb2 import SloSpec
from dpmesh.v1.weights_pb2 import WeightsProgress, WeightsSpec

_log = logging.getLogger(__name__)
RETRY_INTERVAL_S = 30.0
_SWEEP_INTERVAL_S = 1.0


class AdapterMemory:
    """Remembers a model's adapters, weights and changes to its SLO. Each supervisor and replica runs one."""

    def __init__(self, model: str, replica_id: str = "") -> None:
        self._report = pb.AdapterReport(held=pb.AdapterSet(model=model), replica_id=replica_id)
        self._report.slo.model = self._report.weights.model = model
        self.on_order: Callable[[pb.AdapterOrder], None] = lambda order: None
        self._reportable = asyncio.Event()
        self._save: Callable[[], bool] | None = None

    @property
    def held(self) -> pb.AdapterSet:
        return self._report.held

    @property
    def slo(self) -> SloSpec:
        return self._report.slo

    @property
    def weights(self) -> WeightsSpec:
        return self._report.weights

    def report(self, progress: WeightsProgress) -> None:
        self._report.progress.CopyFrom(progress)
        self._reportable.set()

    def keep_with(self, save: Callable[[], bool]) -> None:
        """`save` writes each new set down, and returns whether it could."""
        self._save, self._report.saved = save, save()

    async def run(self, scheduler: SchedulerConnection) -> None:
        await relay(
            scheduler,
            lambda channel: AdaptersStub(channel).FollowAdapters(),
            lambda: self._report,
            lambda order: self._hear(order) if order else None,
            self._reportable,
        )

    def _hear(self, order: pb.AdapterOrder) -> None:
        if new_adapters := order.wanted.serial > self.held.serial:
            self.held.CopyFrom(order.wanted)
        if new_slo := order.slo.version > self.slo.version:
            self.slo.CopyFrom(order.slo)
        if new_weights := order.weights.serial > self.weights.serial:
            self.weights.CopyFrom(order.weights)
        if new_slo or ((new_adapters or new_weights) and self._save):
            self._report.saved = bool(self._save and self._save())
            self._reportable.set()
        self.on_order(order)


class AdapterReconciler(AdapterMemory):
    """Loads and unloads one engine's adapters until they match the set that it remembers."""

    def __init__(self, admission: Admission, engine: Engine) -> None:
        super().__init__(engine.models[0], admission.info.id)
        self._admission, self._engine = admission, engine
        self._served: dict[str, LoadedAdapter] = {}
        self._retired: list[tuple[LoadedAdapter, Callable[[], bool]]] = []  # with whether it is still in use
        self._trial = pb.AdapterTrial()
        self._ordered = asyncio.Event()

    async def run(self, scheduler: SchedulerConnection) -> None:
        await first_of(super().run(scheduler), self._keep())

    def _hear(self, order: pb.AdapterOrder) -> None:
        self._trial = order.trial
        is_new = order.wanted.serial > self._report.held.serial
        super()._hear(order)
        if is_new:
            self._report.errors.clear()
            for name in self._served.keys() - {adapter.name for adapter in order.wanted.adapters}:
                self._serve(name, None)
        self._ordered.set()

    async def _keep(self) -> None:
        """Loads one adapter at a time, since each load holds up the engine's steps."""
        report, loop = self._report, asyncio.get_running_loop()
        retry_at, failed = 0.0, set[tuple[int, str]]()
        while True:
            self._ordered.clear()
            if loop.time() > retry_at:
                retry_at, failed = loop.time() + RETRY_INTERVAL_S, set()
            serial = report.held.serial
            due = (a for a in report.held.adapters if self._lacks(a) and (serial, a.name) not in failed)
            if self._trial.id not in (0, report.trial.id):
                await self._try(self._trial)
            elif adapter := next(due, None):
                if not await self._load(adapter.name, adapter.source, adapter.version):
                    failed.add((serial, adapter.name))
                    retry_at = loop.time() + RETRY_INTERVAL_S
            else:
                report.settled = True
                self._reportable.set()
                await self._sweep()
                await wait_up_to(self._ordered, _SWEEP_INTERVAL_S if self._retired else RETRY_INTERVAL_S)

    def _lacks(self, adapter: pb.Adapter) -> bool:
        return adapter.name not in self._served or self._served[adapter.name].version != adapter.version

    async def _open(self, name: str, source: str) -> LoadedAdapter:
        self._report.settled = False
        self._reportable.set()
        if self._admission.is_asleep:
            raise AdapterError("it is asleep")
        if not self._engine.capacity.max_loras:
            raise AdapterError("it was started without --enable-lora")
        if name in self._engine.models and name not in self._served:
            raise AdapterError("its flags already give that name to a model or an adapter")
        try:
            return await self._engine.load_adapter(name, source)
        except OSError as error:
            raise AdapterError(str(error)) from error

    async def _try(self, trial: pb.AdapterTrial) -> None:
        try:
            loaded = await self._open(trial.adapter.name, trial.adapter.source)
            trial.adapter.version = loaded.version
            await loaded.unload()
        except AdapterError as error:
            trial.error = one_line(str(error))
        self._report.trial.CopyFrom(trial)

    async def _load(self, name: str, source: str, version: int) -> bool:
        report, loaded, problem = self._report, None, ""
        try:
            loaded = await self._open(name, source)
            if loaded.version != version:
                problem = f"the files at {source} are not those that were added; to use them, add it again"
        except AdapterError as error:
            problem = str(error)
        wanted = any((a.name, a.version) == (name, version) for a in report.held.adapters)  # still
        if wanted and problem:
            if report.errors.get(name) != one_line(problem):
                report.errors[name] = one_line(problem)
                _log.warning("adapter %r does not load: %s", name, report.errors[name])
            self._serve(name, None)  # an older version must not answer in its place
        elif wanted:
            report.errors.pop(name, None)
            self._serve(name, loaded)
            _log.info("serving adapter %r from %r", name, source)
            return True
        if loaded:
            await loaded.unload()
        return False

    def _serve(self, name: str, adapter: LoadedAdapter | None) -> None:
        if old := self._served.pop(name, None):
            old.withdraw()
            self._retired.append((old, self._admission.watch_open()))
        if adapter:
            adapter.serve()
            self._served[name] = adapter
        self._report.serving[:] = [each.version for each in self._served.values()]
        self._reportable.set()
        self._admission.loaded(self._engine)

    async def _sweep(self) -> None:
        for retired in [(adapter, in_use) for adapter, in_use in self._retired if not in_use()]:
            if self._admission.is_asleep:
                return
            self._retired.remove(retired)
            await retired[0].unload()
