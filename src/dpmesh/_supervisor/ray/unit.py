"""The command for each bundle of a unit, once Ray has said where the bundles are."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dpmesh._config.engine import EngineSpec
from dpmesh._config.flags import without_flags
from dpmesh._net.address import Address, is_loopback
from dpmesh._process.child import Command
from dpmesh._supervisor.launcher import Setup
from dpmesh._supervisor.local.gpus import VISIBLE
from dpmesh._supervisor.ray.shape import Shape
from dpmesh.replica._engines.ranks import GROUP_FLAG

_PASSED_ON = ("HF_TOKEN", "VLLM_", "OTEL_", "DPCTL_LOG_FORMAT", "DPMESH_ADAPTER_PATHS")
_OF_ONE_HOST = ("VLLM_HOST_IP", "VLLM_PORT", "VLLM_API_KEY", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT")
_VLLM = "vllm.entrypoints.cli.main"


@dataclass(frozen=True)
class Site:
    node_id: str
    host: str
    gpus: str  # as CUDA_VISIBLE_DEVICES names them
    free: Address  # a port that the other nodes can reach


@dataclass(frozen=True)
class RayUnit:
    name: str
    index: int
    spec: EngineSpec
    shape: Shape
    setup: Setup
    scheduler: Address  # as the other nodes reach it
    own_ip: str

    @property
    def replica_ids(self) -> list[str]:
        return [f"{self.name}.{rank}" for rank in self.shape.ranks] or [self.name]

    def out_of_reach(self, sites: Sequence[Site]) -> str:
        """Why a replica there would never find the scheduler, or nothing."""
        others = [site.host for site in sites if site.free.host != self.own_ip]
        if others and is_loopback(self.scheduler):
            return f"its node, {others[0]}, cannot reach a scheduler at {self.scheduler}; see --listen"
        return ""

    def commands(self, sites: Sequence[Site]) -> list[Command | None]:
        """None is for a bundle whose GPUs the first bundle's process uses, or that the sim leaves idle."""
        shape = self.shape
        seed = [] if shape.seed is None else [f"--seed={shape.seed + self.index}"]
        if shape.ranks:
            shared = [*seed, f"{GROUP_FLAG}={self.name}"]
            return [
                self._replica(replica_id, [*shared, f"--data-parallel-rank={rank}"], {})
                for rank, replica_id in zip(shape.ranks, self.replica_ids, strict=True)
            ]
        local = [site for site in sites if site.node_id == sites[0].node_id]
        if len(local) == len(sites) or self.spec.engine == "sim":
            gpus = ",".join(site.gpus for site in local if site.gpus)
            only = self._replica(self.name, seed, {VISIBLE: gpus} if gpus else {})
            return [only, *[None] * (len(sites) - 1)]
        # The last stage samples, and with vLLM's default seed it would do so alike in every replica.
        return self._pipeline(sites, seed or [f"--seed={secrets.randbits(31)}"])

    def _pipeline(self, sites: Sequence[Site], seed: list[str]) -> list[Command | None]:
        """vLLM's own way to span nodes: the first stage serves, and the others run headless."""
        host, port = sites[0].free
        flags = [*seed, f"--nnodes={len(sites)}", f"--master-addr={host}", f"--master-port={port}"]
        commands: list[Command | None] = [self._replica(self.name, flags, {"VLLM_HOST_IP": host})]
        for rank, site in enumerate(sites[1:], 1):
            words = ["serve", self.spec.model, *self.spec.flags, *flags, f"--node-rank={rank}", "--headless"]
            commands.append(Command(_VLLM, words, {**_passed_on(), "VLLM_HOST_IP": site.free.host}))
        return commands

    def _replica(self, replica_id: str, flags: Sequence[str], env: Mapping[str, str]) -> Command:
        unknown = ["gpu-memory-utilization"] if self.spec.engine == "sim" else []
        spec = replace(self.spec, flags=[*without_flags(self.spec.flags, *unknown), *flags])
        command = self.setup.replica_command(spec, replica_id, {**_passed_on(), **env})
        return replace(command, args=[*command.args, f"--scheduler={self.scheduler}"])


def _passed_on() -> dict[str, str]:
    """What a replica gets from this process's environment. The rest comes from its node's."""
    return {k: value for k, value in os.environ.items() if k.startswith(_PASSED_ON) and k not in _OF_ONE_HOST}
