"""`dpctl up`: supervises a scheduler, a shim and the replicas, each in a process of its own."""

import os
from argparse import Namespace
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from dpmesh._cli.parts import Parts, failure
from dpmesh._cli.progress import Progress
from dpmesh._config.flags import last_flag, without_flags
from dpmesh._errors import UsageError
from dpmesh._lifecycle import FAILED, READY
from dpmesh._net.connection import SchedulerConnection
from dpmesh._process.slot import Slot
from dpmesh._supervisor.launcher import Launcher, Launching, ModelConfig, Setup
from dpmesh._supervisor.local import launcher as local
from dpmesh._supervisor.local.allotment import inspect
from dpmesh._supervisor.reconciler import Reconciler, Unit
from dpmesh._supervisor.report import Reporter
from dpmesh._tasks import background, cancel_and_wait, vital
from dpmesh.replica._control.adapters import AdapterMemory
from dpmesh.replica._engines.engine import EngineSpec, new_replica_id


async def up(args: Namespace) -> None:
    await supervise(args, Progress(), with_shim=True)


async def supervise(
    args: Namespace,
    progress: Progress,
    *,
    with_shim: bool,
    launching: Launching | None = None,
    needs_token: bool = False,
) -> None:
    """Runs replicas on this host, unless `launching` says otherwise. `needs_token` makes one if need be."""
    models = wanted_models(args)
    for model in models:  # so that a plain mistake starts nothing
        with model.located():
            model.counts(1)
        if not launching:
            inspect(model)
    async with AsyncExitStack() as stack:
        parts = Parts(args, stack, progress)
        await (parts.join() if args.join else parts.start_scheduler(needs_token=needs_token))
        progress.scheduler = parts.scheduler
        if with_shim and not args.join:
            await parts.start_shim()
        launching = launching or partial(_on_this_host, progress)
        launchers = await stack.enter_async_context(launching(models, parts))
        progress.starting(launchers, parts.log_dir)
        try:
            await _Replicas(launchers, parts, progress, args.stall_timeout).run(stack)
        finally:
            progress.stopping()


def wanted_models(args: Namespace) -> list[ModelConfig]:
    if args.file:
        return _without_hub_token(args.models)
    spec = EngineSpec(args.engine, args.model, args.name, args.engine_flags)
    bounds = args.min_replicas, args.max_replicas, args.scale_down_after
    return _without_hub_token([ModelConfig(spec, args.replicas, args.gpus, str, *bounds)])


def _without_hub_token(models: Sequence[ModelConfig]) -> list[ModelConfig]:
    """Moves --hf-token to the environment, since a command line shows to every user of its machine."""
    tokens, cleaned = set[str](), []
    for model in models:
        if (flag := last_flag(model.spec.flags, "hf-token")) and flag.values:
            tokens.add(flag.values[0])
            spec = replace(model.spec, flags=without_flags(model.spec.flags, "hf-token"))
            model = replace(model, spec=spec)
        cleaned.append(model)
    if len(tokens) > 1:
        raise UsageError("the models of one `dpctl up` cannot have different values of hf-token")
    if tokens:
        os.environ["HF_TOKEN"] = tokens.pop()
    return cleaned


@asynccontextmanager
async def _on_this_host(
    progress: Progress, models: Sequence[ModelConfig], setup: Setup
) -> AsyncIterator[Sequence[Launcher]]:
    progress.checking([model.spec for model in models])
    async with local.launching(models, setup) as launchers:
        fixed = all(each.replicas == each.scaling.max_replicas for each in launchers)
        if fixed and (unused := local.unused_gpus(launchers)):
            progress.tell(f"Left unused: GPU {', '.join(unused)}")
        yield launchers


class _Replicas:
    def __init__(
        self, launchers: Sequence[Launcher], parts: Parts, progress: Progress, silence_limit_s: float
    ) -> None:
        prefix = new_replica_id()
        names = (f"{prefix}-{number}" for number in count())
        self._models = [Reconciler(launcher, names, self, silence_limit_s) for launcher in launchers]
        self._scheduler = SchedulerConnection(str(parts.scheduler), parts.credentials)
        self._reporter = Reporter(self._scheduler, self._models)
        self._adapters = [AdapterMemory(launcher.spec.name or launcher.spec.model) for launcher in launchers]
        self._parts = parts
        self._progress = progress
        self._has_served = False

    async def run(self, stack: AsyncExitStack) -> None:
        """Ends, with an error, if every replica fails before any has served. `stack` stops them."""
        stack.push_async_callback(self._stop)
        for model in self._models:
            await self._parts.keep(model.run())
        stack.push_async_callback(self._scheduler.aclose)
        for memory in self._adapters:
            await self._parts.keep(memory.run(self._scheduler))
        async with vital(self._reporter.run()), background(self._progress.show_loading(self._slots)):
            await self._parts.until(self._is_hopeless)
        raise failure(self._slots()[0])

    async def _stop(self) -> None:
        await cancel_and_wait(*(task for model in self._models for task in model.stop()))

    def _slots(self) -> list[Slot]:
        return [unit.slot for model in self._models for unit in model.units if not unit.leaving.is_set()]

    def _is_hopeless(self) -> bool:
        rolling = any(model.plan.spec.HasField("previous") for model in self._models)
        return {slot.state for slot in self._slots()} == {FAILED} and not (self._has_served or rolling)

    def unit_changed(self, model: Reconciler, unit: Unit) -> None:
        self._has_served |= unit.slot.state == READY
        self._progress.unit_changed(model, unit, self._slots())
        self._reporter.changed.set()
        self._parts.changed.set()

    def model_changed(self, model: Reconciler, news: str) -> None:
        if news:
            self._progress.model_changed(model, news)
        self._reporter.changed.set()
