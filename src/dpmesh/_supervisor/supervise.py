"""Runs a whole mesh: a scheduler, a shim and the replicas, each in a process of its own."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import replace
from itertools import count

from dpmesh._config.flags import last_flag, without_flags
from dpmesh._config.mesh import MeshConfig
from dpmesh._config.model import ModelConfig
from dpmesh._config.serve_flags import warnings_about
from dpmesh._config.slo import to_proto
from dpmesh._config.state import SavedModel, StateFolder, command_digest, holding_state, lasting
from dpmesh._errors import UsageError
from dpmesh._lifecycle import FAILED, READY
from dpmesh._net.connection import SchedulerConnection
from dpmesh._net.keys import KEY_VARIABLES
from dpmesh._process.slot import Slot
from dpmesh._supervisor.launcher import Launcher
from dpmesh._supervisor.local import launcher as local
from dpmesh._supervisor.local.allotment import inspect, most_replicas
from dpmesh._supervisor.local.placement import Machine
from dpmesh._supervisor.processes import MeshProcesses, failure
from dpmesh._supervisor.progress import Progress
from dpmesh._supervisor.ray.cluster import hosting
from dpmesh._supervisor.reconciler import Reconciler, Unit
from dpmesh._supervisor.report import Reporter
from dpmesh._tasks import background, cancel_and_wait, vital
from dpmesh.client._control import Control
from dpmesh.client._shim.saturation import workers_for
from dpmesh.client._weights import HEARD_WITHIN_S, mixed_weights_warning
from dpmesh.replica._control.adapters import AdapterMemory
from dpmesh.replica._engines.engine import new_replica_id
from dpmesh.v1.operations_pb2 import ModelPlan


async def supervise(config: MeshConfig, progress: Progress) -> None:
    """Runs until it is cancelled. Raises StartError if the mesh cannot start."""
    config = replace(config, models=_without_hub_token(config.models))
    for name in KEY_VARIABLES:
        os.environ.pop(name, None)  # the config has them, and engines have no use for them
    for model in config.models:  # so that a plain mistake starts nothing
        with model.located():
            model.counts(1)
            for warning in filter(None, [*warnings_about(model.spec.flags), model.role_notice]):
                progress.say(f"{warning}.")
        if not config.ray_address:
            inspect(model)
    async with AsyncExitStack() as stack:
        state = stack.enter_context(holding_state(config.state_dir)) if config.state_dir else None
        if config.ray_address:
            config, own_ip = await stack.enter_async_context(hosting(config))
        processes = MeshProcesses(replace(config, shim_workers=_shim_workers(config)), stack, progress)
        await processes.start_servers()
        launchers: Sequence[Launcher]
        if config.ray_address:
            from dpmesh._supervisor.ray.launcher import RayLauncher  # Ray is an extra

            launchers = [RayLauncher(model, processes, own_ip) for model in config.models]
        else:
            if any(model.spec.engine == "vllm" for model in config.models):
                progress.tell("Checking the flags with vLLM")
            launchers = here = await stack.enter_async_context(local.launching(processes))
        resumed = _resume(state, config.models, launchers, progress) if state else {}
        if not config.ray_address and (unused := local.unused_gpus(here)):
            progress.tell(f"Left unused: GPU {', '.join(unused)}")
        progress.starting(launchers, processes.log_dir)
        if config.ray_address and progress.endpoints:  # nodes may take minutes to come, or never all come
            progress.tell("Requests wait for the first replica. Ctrl-C or `dpctl ray down` stops it all.\n")
            progress.show_usage()
        elif not any(launcher.replicas for launcher in launchers):
            progress.show_usage()
        try:
            await _Replicas(launchers, processes, progress, state, resumed).run(stack)
        finally:
            progress.stopping()


def _shim_workers(config: MeshConfig) -> int:
    if config.shim_workers or not config.shim:
        return config.shim_workers or 1
    if config.ray_address:  # this host's GPUs say nothing of the cluster's
        replicas = sum(model.max_replicas or model.replicas or 1 for model in config.models)
    else:
        replicas = sum(map(most_replicas, config.models))
    return workers_for(replicas, Machine.inspect(None).cores)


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


def _resume(
    state: StateFolder, models: Sequence[ModelConfig], launchers: Sequence[Launcher], progress: Progress
) -> dict[str, SavedModel]:
    """Returns what was saved for the models whose command lines are unchanged, and says what it drops."""
    now = {each.spec.name: (command_digest(m), each) for m, each in zip(models, launchers, strict=True)}
    resumed = {}
    for name, saved in state.models.items():
        command, launcher = now.get(name, ("", None))
        if launcher and command == saved.command:
            spec, resumed[name] = saved.plan.spec, saved
            if spec.HasField("scaling") or spec.revision.id:
                launcher.start_afresh(saved.plan.replicas if spec.HasField("scaling") else launcher.replicas)
            what = f"resuming from {state.path}"
        else:
            what = "its command line has changed" if launcher else "it is no longer on the command line"
            what += ", so these saved changes are dropped"
        if changes := saved.changes():
            progress.say(f"{name}: {what}: {changes}")
    return resumed


class _Replicas:
    """The replicas of all of a supervisor's models, with its connection to the scheduler."""

    def __init__(
        self,
        launchers: Sequence[Launcher],
        processes: MeshProcesses,
        progress: Progress,
        state: StateFolder | None,
        resumed: Mapping[str, SavedModel],
    ) -> None:
        prefix, silence_limit_s = new_replica_id(), processes.config.stall_timeout_s
        names = (f"{prefix}-{number}" for number in count())
        self._models = [Reconciler(launcher, names, self, silence_limit_s) for launcher in launchers]
        self._scheduler = SchedulerConnection(str(processes.scheduler), processes.credentials)
        self._reporter = Reporter(self._scheduler, self._models, self._save)
        self._adapters = [AdapterMemory(launcher.spec.name or launcher.spec.model) for launcher in launchers]
        self._processes = processes
        self._progress = progress
        self._has_served = False
        self._became_ready = asyncio.Event()
        self._state, self._save_error = state, ""
        self._commands = list(map(command_digest, processes.config.models))
        for model, memory, given in zip(self._models, self._adapters, processes.config.models, strict=True):
            model.own_slo = to_proto(given.slo.stated)
            if saved := resumed.get(model.name):
                model.resume(saved.plan)
                memory.held.CopyFrom(saved.adapters)
                memory.slo.MergeFrom(saved.slo)
                memory.weights.MergeFrom(saved.weights)
        if state and not self._save():
            raise UsageError(self._save_error)
        for memory in self._adapters:
            memory.keep_with(self._save)

    def _save(self) -> bool:
        """A full disk must not stop a mesh that serves. Each report tries again."""
        if not self._state:
            return False
        models = {}
        for model, memory, command in zip(self._models, self._adapters, self._commands, strict=True):
            plan = ModelPlan(spec=model.plan.spec, replicas=model.plan.replicas, aliases=model.plan.aliases)
            models[model.name] = SavedModel(
                command, plan, copy(memory.held), copy(memory.slo), lasting(memory.weights)
            )
        said, self._save_error = self._save_error, ""
        try:
            self._state.save(models)
        except OSError as error:
            self._save_error = f"cannot write {self._state.path}: {error.strerror}"
            if self._save_error != said and self._has_served:
                self._progress.say(f"Changes will last only until this restarts: {self._save_error}")
        return not self._save_error

    async def run(self, stack: AsyncExitStack) -> None:
        """Ends, with an error, if every replica fails before any has served. `stack` stops them."""
        stack.push_async_callback(self._stop)
        for model in self._models:
            await self._processes.keep(model.run())
        stack.push_async_callback(self._scheduler.aclose)
        for memory in self._adapters:
            await self._processes.keep(memory.run(self._scheduler))
        async with (
            vital(self._reporter.run()),
            background(self._progress.show_loading(self._slots)),
            background(self._warn_of_mixed_weights()),
        ):
            await self._processes.until(self._is_hopeless)
        raise failure(self._slots()[0])

    async def _warn_of_mixed_weights(self) -> None:
        """Another host may serve other weights under the same name."""
        warned = None
        async with Control(str(self._processes.scheduler), self._processes.credentials) as control:
            while await self._became_ready.wait():
                self._became_ready.clear()
                await asyncio.sleep(HEARD_WITHIN_S)
                own = [name for model in self._models for unit in model.units for name in unit.job.logs]
                if (warning := await mixed_weights_warning(control, own)) and warning != warned:
                    self._progress.say(f"Warning: {(warned := warning)}")

    async def _stop(self) -> None:
        await cancel_and_wait(*(task for model in self._models for task in model.stop()))

    def _slots(self) -> list[Slot]:
        return [unit.slot for model in self._models for unit in model.units if not unit.leaving.is_set()]

    def _is_hopeless(self) -> bool:
        rolling = any(model.plan.spec.HasField("previous") for model in self._models)
        return {slot.state for slot in self._slots()} == {FAILED} and not (self._has_served or rolling)

    def unit_changed(self, model: Reconciler, unit: Unit) -> None:
        if unit.slot.state == READY:
            self._has_served = True
            self._became_ready.set()
        self._progress.unit_changed(model, unit, self._slots())
        self._reporter.changed.set()
        self._processes.changed.set()

    def model_changed(self, model: Reconciler, message: str) -> None:
        if message:
            self._progress.tell(f"{model.name}: {message}")
        self._reporter.changed.set()
