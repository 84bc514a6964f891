"""The launcher that gives each unit a placement group, and leaves it to Ray to find or add the nodes."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dpmesh._config.engine import EngineSpec
from dpmesh._config.model import ModelConfig
from dpmesh._limits import MAX_REPLICAS
from dpmesh._net.address import addresses_of
from dpmesh._process.slot import DisplacedError, Process
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.ray.remote import FailedStart, RemoteProcess, explain, is_loss, running_remotely
from dpmesh._supervisor.ray.requirements import Location, read_requirements
from dpmesh._supervisor.ray.runner import Runner
from dpmesh._supervisor.ray.unit import RayUnit

_POLL_INTERVAL_S = 1.0
_ASK_LIMIT_S = 3.0
_RUNNER: Any = ray.remote(Runner)


class RayLauncher:
    """The launcher of one model's replicas on a Ray cluster."""

    def __init__(self, model: ModelConfig, mesh: MeshProcesses, own_ip: str) -> None:
        self._mesh, self._own_ip, config = mesh, own_ip, mesh.config
        self._resources, alone = config.ray_resources or {}, len(config.models) == 1
        self._scheduler, self._model = mesh.scheduler, model
        if config.listen and config.listen.is_wildcard and not config.join:
            self._scheduler = addresses_of(mesh.scheduler)[0]._replace(host=own_ip)
        self._needs = read_requirements(model.spec, self._resources)
        self.spec = self._revised = replace(model.spec, name=self._needs.name)
        self.replicas, self.scaling = model.counts(min(max(1, self._room()), MAX_REPLICAS) if alone else 1)

    def start_afresh(self, replicas: int) -> None:
        self.replicas = replicas

    async def revise(self, spec: EngineSpec) -> None:
        self._needs, self._revised = read_requirements(spec, self._resources), spec

    async def spare(self) -> int:
        """It is 0 while Ray's head is in trouble, which must not stop the reports to the scheduler."""
        try:
            return await asyncio.wait_for(asyncio.to_thread(self._room), _ASK_LIMIT_S)
        except (RayError, OSError):  # OSError includes the timeout
            return 0

    def _room(self) -> int:
        """How many units fit on the nodes that are there now, since a cluster may have no autoscaler."""
        nodes = available_resources_per_node()  # type: ignore[no-untyped-call]
        return self._needs.room(list(nodes.values()))

    def job(self, name: str, index: int) -> "_RayJob":
        spec = self._revised
        if os.path.exists(spec.model):  # each node has a working folder of its own
            spec = replace(spec, model=os.path.abspath(spec.model))
        unit = RayUnit(name, index, spec, self._needs, self._mesh, self._scheduler, self._own_ip, self._model)
        return _RayJob(unit)


class _RayJob:
    """One unit on a Ray cluster, with the placement group that holds its resources."""

    def __init__(self, unit: RayUnit) -> None:
        self._unit, self._needs = unit, unit.needs
        self._group: PlacementGroup | None = None
        self.logs = {replica_id: unit.mesh.log(replica_id) for replica_id in unit.replica_ids}
        self.host = self.label = ""

    @asynccontextmanager
    async def start(self, waiting_for: Callable[[str], None]) -> AsyncIterator[Process]:
        """The group outlasts a start, and Ray places again whatever part of it a lost node held."""
        needs, first_log = self._needs, next(iter(self.logs.values()))
        self.host = self.label = ""
        for log in self.logs.values():
            log.open_for_child().close()
        if not self._group:
            strategy = "STRICT_PACK" if needs.bundles == 1 else "PACK"
            self._group = ray.util.placement_group([dict(needs.bundle)] * needs.bundles, strategy)
        runners, failed = [self._runner(index) for index in range(needs.bundles)], False
        try:
            locations = await self._locate(runners, waiting_for)
            if isinstance(locations, str):
                failed = True
                yield FailedStart(first_log, locations)
                return
            hosts = [location.host for location in locations]
            self.host, self.label = hosts[0], ", ".join(dict.fromkeys(hosts))
            commands, logs = self._unit.commands(locations), list(self.logs.values()) * needs.stages
            sharing = self._unit.spec.engine if needs.bundle.get("GPU", 0) % 1 else ""
            remotes = [
                RemoteProcess(runners[i], host, commands[i], logs[i], bool(needs.ranks) or not i, sharing)
                for i, host in enumerate(hosts)
            ]
            async with running_remotely(remotes, self._unit.mesh.config.stall_timeout_s) as processes:
                yield processes
                failed = processes.failed_to_start
        finally:
            for runner in runners:
                ray.kill(runner)
            if failed:  # it may be given up on, and must not then keep a node running
                await self.release()

    async def release(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)
            self._group = None

    def _state(self) -> str:
        return str(ray.util.placement_group_table(self._group)["state"])

    def _runner(self, index: int) -> Any:
        assert self._group
        strategy = PlacementGroupSchedulingStrategy(self._group, index)
        gpus = self._needs.bundle.get("GPU", 0)
        return _RUNNER.options(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy).remote()

    async def _locate(self, runners: list[Any], waiting_for: Callable[[str], None]) -> list[Location] | str:
        """Where Ray has put the runners, or else why they are of no use."""
        locations = asyncio.gather(*(runner.location.remote() for runner in runners))
        try:
            while not (await asyncio.wait([locations], timeout=_POLL_INTERVAL_S))[0]:
                if self._state() != "CREATED":
                    waiting_for(self._needs.describe())
                    await asyncio.wait([locations])
            return self._unit.out_of_reach(locations.result()) or locations.result()
        except RayError as error:
            if self._state() == "REMOVED":
                self._group = None
                raise DisplacedError("its placement group was removed") from None
            if is_loss(error):
                raise DisplacedError("Ray lost its node, or its actor there, as it started") from None
            return explain(error)
        finally:
            locations.cancel()
