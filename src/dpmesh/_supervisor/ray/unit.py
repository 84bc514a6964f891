"""The command for each bundle of a unit, once Ray has said where the bundles are."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dpmesh._config.engine import EngineSpec
from dpmesh._config.flags import without_flags
from dpmesh._config.model import ModelConfig
from dpmesh._net.address import Schedulers, addresses_of, is_loopback
from dpmesh._process.child import Command
from dpmesh._supervisor.local.gpus import VISIBLE
from dpmesh._supervisor.processes import MeshProcesses
from dpmesh._supervisor.ray.requirements import Location, Requirements
from dpmesh.replica._engines.ranks import GROUP_FLAG

_PASSED_ON = ("HF_TOKEN", "VLLM_", "OTEL_", "DPCTL_LOG_FORMAT", "DPMESH_ADAPTER_PATHS")
_OF_ONE_HOST = ("VLLM_HOST_IP", "VLLM_PORT", "VLLM_API_KEY", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT")
_VLLM = "vllm.entrypoints.cli.main"


@dataclass(frozen=True)
class RayUnit:
    """One replica or expert-parallel group on Ray, which writes the commands of its processes."""

    name: str
    index: int
    spec: EngineSpec
    needs: Requirements
    mesh: MeshProcesses
    scheduler: Schedulers  # as the other nodes reach it
    own_ip: str
    model: ModelConfig  # for the settings that no rollout changes

    @property
    def replica_ids(self) -> list[str]:
        return [f"{self.name}.{rank}" for rank in self.needs.ranks] or [self.name]

    def out_of_reach(self, locations: Sequence[Location]) -> str:
        """Why a replica there would never find the scheduler, or nothing."""
        others = [location.host for location in locations if location.free.host != self.own_ip]
        if others and all(map(is_loopback, addresses_of(self.scheduler))):
            return f"its node, {others[0]}, cannot reach a scheduler at {self.scheduler}; see --listen"
        return ""

    def commands(self, locations: Sequence[Location]) -> list[Command | None]:
        """A command for each bundle, or None if the first one's process uses its GPUs or it stays idle."""
        needs = self.needs
        seed = [] if needs.seed is None else [f"--seed={needs.seed + self.index}"]
        if needs.ranks:
            shared = [*seed, f"{GROUP_FLAG}={self.name}"]
            return [
                self._replica(replica_id, [*shared, f"--data-parallel-rank={rank}"], {})
                for rank, replica_id in zip(needs.ranks, self.replica_ids, strict=True)
            ]
        local = [location for location in locations if location.node_id == locations[0].node_id]
        if len(local) == len(locations) or self.spec.engine == "sim":
            gpus = ",".join(location.gpus for location in local if location.gpus)
            only = self._replica(self.name, seed, {VISIBLE: gpus} if gpus else {})
            return [only, *[None] * (len(locations) - 1)]
        # The last stage samples, and with vLLM's default seed it would do so alike in every replica.
        return self._pipeline(locations, seed or [f"--seed={secrets.randbits(31)}"])

    def _pipeline(self, locations: Sequence[Location], seed: list[str]) -> list[Command | None]:
        """vLLM's own way to span nodes: the first stage serves, and the others run headless."""
        host, port = locations[0].free
        flags = [*seed, f"--nnodes={len(locations)}", f"--master-addr={host}", f"--master-port={port}"]
        commands: list[Command | None] = [self._replica(self.name, flags, {"VLLM_HOST_IP": host})]
        for rank, location in enumerate(locations[1:], 1):
            words = ["serve", self.spec.model, *self.spec.flags, *flags, f"--node-rank={rank}", "--headless"]
            commands.append(Command(_VLLM, words, {**_passed_on(), "VLLM_HOST_IP": location.free.host}))
        return commands

    def _replica(self, replica_id: str, flags: Sequence[str], env: Mapping[str, str]) -> Command:
        unknown = ["gpu-memory-utilization"] if self.spec.engine == "sim" else []
        spec = replace(self.spec, flags=[*without_flags(self.spec.flags, *unknown), *flags])
        command = self.mesh.replica_command(spec, replica_id, {**_passed_on(), **env}, self.model)
        return replace(command, args=[*command.args, f"--scheduler={self.scheduler}"])


def _passed_on() -> dict[str, str]:
    """What a replica gets from this process's environment. The rest comes from its node's."""
    return {k: value for k, value in os.environ.items() if k.startswith(_PASSED_ON) and k not in _OF_ONE_HOST}
